"""One Triton matmul: by plain, 4-bit, 8-bit or FP8 weights, of one matrix or of each row's own.

It reads only the packed weights. Inputs in 16 bits meet tiles that are expanded in registers, and inputs in 8 bits meet
the codes themselves. A step along the inputs stays within one group.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.devices.cuda.rounding import from_fp8
from vlm.devices.matmul import Matrices, Multiply, MultiplyScaled
from vlm.devices.quantised import Quantised
from vlm.devices.scaled import ScaledRows


class Tiles(NamedTuple):
    """One program's share of a matmul. With inputs in 8 bits, its steps are twice as deep."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


FEW_ROWS = (Tiles(16, 64, 64, 4, 3), Tiles(16, 32, 64, 2, 4), Tiles(16, 128, 64, 4, 4))  # tl.dot takes no fewer
SOME_ROWS = (Tiles(64, 64, 64, 4, 3), Tiles(64, 128, 64, 4, 4), Tiles(32, 64, 64, 4, 4))
MANY_ROWS = (Tiles(128, 128, 64, 8, 3), Tiles(128, 64, 64, 4, 4), Tiles(64, 128, 64, 4, 4))
WITHOUT_TENSOR_CORES = Tiles(16, 64, 32, 4, 3)  # a larger one would not fit in the registers
CUBLAS = "cuBLAS"  # in place of tiles
_MOST_FEW, _MOST_SOME, _MOST_SPLIT = 32, 128, 64  # rows
_BUSY_PROGRAMS = 512  # with fewer, too few loads are under way to fill the memory's bandwidth
_MOST_SCALED_SUMS = 1024  # of a warp, where groups' scales make it hold each sum twice
_FEWEST_STEPS = 4  # along the inputs, for each part of a split


@triton.jit
def _as_float(whole):
    """Converts numbers from 0 to 255 through a float's own bits. The conversion instruction is several times slower."""
    return (whole | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit(do_not_specialize=["count", "repeats", "matrices"])
def _multiply(
    x, x_scales, values, scales, zeros, order, picks, tile_matrices, out, count, repeats, matrices,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PADDED: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr,
    HAS_ZEROS: tl.constexpr, HAS_ORDER: tl.constexpr, IS_GROUPED: tl.constexpr, IS_SCALED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SHARE: tl.constexpr,
):  # fmt: skip
    tile, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    pick, matrix = tile * ROWS + tl.arange(0, ROWS), tile * 0
    if IS_GROUPED:
        matrix = tl.load(tile_matrices + tile)
    if matrix >= matrices:
        return
    if IS_GROUPED:
        pick = tl.load(picks + pick)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    # Past the last output it reads the first ones again, so that the weights need no mask.
    is_row, own = (pick < count)[:, None], matrix * OUTPUTS + column % OUTPUTS
    inputs, total = x + (pick // repeats)[:, None] * INPUTS, tl.zeros([ROWS, COLUMNS], tl.float32)
    sums = tl.zeros([ROWS, COLUMNS], tl.int32 if FORMAT == "int8" else tl.float32)  # of codes that share their scales
    for step in range(split * SHARE, tl.minimum((split + 1) * SHARE, tl.cdiv(PADDED, DEPTH))):
        depth = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        source = depth
        if HAS_ORDER:
            source = tl.load(order + matrix * PADDED + depth)
        rows = tl.load(inputs + source, mask=is_row & (source < INPUTS), other=0)
        if IS_SCALED:
            codes = tl.load(values + own[:, None] * PADDED + depth, mask=depth < PADDED, other=0)
            if FORMAT == "float8":
                rows, codes = rows.to(tl.float8e4nv, bitcast=True), codes.to(tl.float8e4nv, bitcast=True)
            if GROUP == PADDED:
                sums = tl.dot(rows, tl.trans(codes), sums, out_dtype=sums.dtype)
            else:
                scale = tl.load(scales + own * (PADDED // GROUP) + step * DEPTH // GROUP).to(tl.float32)
                total += tl.dot(rows, tl.trans(codes), out_dtype=sums.dtype).to(tl.float32) * scale[None, :]
        elif FORMAT == "plain":
            weights = tl.load(values + own[:, None] * PADDED + depth, mask=depth < PADDED, other=0.0)
            total = tl.dot(rows, tl.trans(weights), total, input_precision="ieee")
        else:
            if FORMAT == "int4":
                halves = step * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
                pairs = tl.load(values + own[:, None] * (PADDED // 2) + halves).to(tl.int32)
                codes = _as_float(tl.interleave(pairs & 15, pairs >> 4)) - 8
            elif FORMAT == "int8":
                codes = _as_float(tl.load(values + own[:, None] * PADDED + depth).to(tl.int32) + 128) - 128
            else:
                codes = from_fp8(tl.load(values + own[:, None] * PADDED + depth)).to(tl.float32)
            group = own * (PADDED // GROUP) + step * DEPTH // GROUP
            if HAS_ZEROS:
                codes -= tl.load(zeros + group).to(tl.float32)[:, None]
            weights = (codes * tl.load(scales + group).to(tl.float32)[:, None]).to(rows.dtype)
            total = tl.dot(rows, tl.trans(weights), total, input_precision="ieee")
    if IS_SCALED:
        if GROUP == PADDED:
            total = sums.to(tl.float32) * tl.load(scales + own).to(tl.float32)[None, :]
        total *= tl.load(x_scales + pick // repeats, mask=pick < count, other=0.0)[:, None]
    target = out + (split * count + pick)[:, None] * OUTPUTS + column[None, :]
    tl.store(target, total, mask=is_row & (column < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["splits"])
def _add_splits(parts, out, size, splits, COLUMNS: tl.constexpr):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for split in range(splits):
        total += tl.load(parts + split * size + columns, mask=columns < size, other=0.0)
    tl.store(out + columns, total, mask=columns < size)


def launch(
    x: Tensor | ScaledRows, matrices: Matrices, count: int, tiles: Tiles, plan: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """`plan` has the picks in each tile and each tile's matrix, if there are several."""
    values, scales, zeros, order = matrices.values, matrices.scales, matrices.zeros, matrices.order
    inputs, x_scales = (x.codes, x.scales) if isinstance(x, ScaledRows) else (x, None)
    out, padded = inputs.new_empty(count, matrices.outputs, dtype=x.dtype), matrices.padded_inputs
    group, depth = tiles.depth if scales is None else padded // scales.shape[2], tiles.depth
    if x_scales is not None:
        depth *= 2
        if group < padded and tiles.rows * tiles.columns > _MOST_SCALED_SUMS * tiles.warps:
            tiles = tiles._replace(columns=tiles.columns // 2)
    if x_scales is None or group < padded:
        depth = min(depth, group & -group)
    grid = len(plan[1]) if plan else triton.cdiv(count, tiles.rows), triton.cdiv(matrices.outputs, tiles.columns)
    share = steps = triton.cdiv(padded, depth)
    if not plan and count <= _MOST_SPLIT:  # a decode step has few tiles, so each is split along the inputs
        share = max(_FEWEST_STEPS, triton.cdiv(steps, max(1, _BUSY_PROGRAMS // grid[1])))
    splits = triton.cdiv(steps, share)
    parts = out.new_empty(splits, *out.shape, dtype=torch.float32) if splits > 1 else out
    tensors = (inputs.contiguous(), x_scales, values, scales, zeros, order, *(plan or (None, None)), parts)
    _multiply[(*grid, splits)](
        *(values if one is None else one for one in tensors), count, count // len(x), len(matrices),
        matrices.outputs, inputs.shape[1], padded, group, matrices.format or "plain", zeros is not None,
        order is not None, plan is not None, x_scales is not None, tiles.rows, tiles.columns, depth, share,
        num_warps=tiles.warps, num_stages=tiles.stages if inputs.itemsize <= 2 else 2,
    )  # fmt: skip
    if splits > 1:
        _add_splits[(triton.cdiv(out.numel(), 1024),)](parts, out, out.numel(), splits, 1024)
    return out


def multiply_quantised(
    weight: Quantised, dtype: torch.dtype, device: torch.device, few_rows: Tiles, some_rows: Tiles, many_rows: Tiles
) -> Multiply:
    placed = Matrices.place([weight], dtype, device)
    return lambda x: launch(x, placed, len(x), (few_rows, some_rows, many_rows)[_size_class(len(x))])


def multiply_scaled(
    weight: Quantised, dtype: torch.dtype, device: torch.device,
    few_rows: Tiles, some_rows: Tiles | str, many_rows: Tiles | str,
) -> MultiplyScaled:  # fmt: skip
    """cuBLAS takes only FP8 with one scale for each output. Other forms stay in Triton, whatever was chosen."""
    placed, chosen = Matrices.place([weight], dtype, device), (few_rows, some_rows, many_rows)
    assert placed.scales is not None
    suits_cublas = weight.format == "float8" and placed.scales.shape[2] == 1 and placed.outputs % 16 == 0
    scales = placed.scales[0].float().view(1, -1) if suits_cublas else None

    def multiply(x: ScaledRows) -> Tensor:
        tiles = chosen[size := _size_class(len(x))]
        if isinstance(tiles, str) and scales is not None:
            rows, codes = (one.view(torch.float8_e4m3fn) for one in (x.codes, placed.values[0]))
            return torch._scaled_mm(rows, codes.T, x.scales, scales, out_dtype=dtype, use_fast_accum=True)
        return launch(x, placed, len(x), (FEW_ROWS, SOME_ROWS, MANY_ROWS)[size][0] if isinstance(tiles, str) else tiles)

    return multiply


def _size_class(rows: int) -> int:
    return (rows > _MOST_FEW) + (rows > _MOST_SOME)


def multiply_few_rows(weight: Quantised, dtype: torch.dtype, device: torch.device) -> Multiply:
    """Where Triton has no tensor cores, a prompt is faster with the weights expanded for cuBLAS."""
    placed = Matrices.place([weight], dtype, device)

    def multiply(x: Tensor) -> Tensor:
        return placed.multiply(x[None])[0] if len(x) > _MOST_FEW else launch(x, placed, len(x), WITHOUT_TENSOR_CORES)

    return multiply
