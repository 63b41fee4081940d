"""One Triton product: by plain, 4-bit, 8-bit or FP8 weights, of one matrix or of each row's own.

It reads only the packed weights. A step along the inputs stays within one group, so the codes go into the product as
they are, and the group's scale multiplies its result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.devices.products import Matrices, Multiply, TiledProduct
from vlm.devices.quantised import Quantised

_FEW_ROWS, _MANY_ROWS = 16, 64  # 16 is the least that tl.dot takes
_COLUMNS, _MOST_DEPTH = 64, 64


@triton.jit(do_not_specialize=["count", "repeats", "matrices"])
def _multiply(
    x, values, scales, zeros, order, picks, tile_matrices, out, count, repeats, matrices,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PADDED: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr,
    HAS_ZEROS: tl.constexpr, HAS_ORDER: tl.constexpr, IS_GROUPED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0).to(tl.int64)
    pick, matrix = tile * ROWS + tl.arange(0, ROWS), tile * 0
    if IS_GROUPED:
        pick, matrix = tl.load(picks + pick), tl.load(tile_matrices + tile)
    if matrix >= matrices:
        return
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column, own = (pick < count)[:, None], column < OUTPUTS, matrix * OUTPUTS + column
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, PADDED, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        source = depth
        if HAS_ORDER:
            source = tl.load(order + matrix * PADDED + depth)
        rows = tl.load(x + (pick // repeats)[:, None] * INPUTS + source, mask=is_row & (source < INPUTS), other=0.0)
        wanted = (depth < PADDED)[:, None] & is_column[None, :]
        if FORMAT == "int4":
            pairs = tl.load(values + own[None, :] * (PADDED // 2) + (depth // 2)[:, None], mask=wanted, other=0)
            weights = ((pairs.to(tl.int32) >> (4 * (depth % 2))[:, None]) & 15) - 8
        else:
            weights = tl.load(values + own[None, :] * PADDED + depth[:, None], mask=wanted, other=0)
        if FORMAT == "float8":  # as a float16 of a 256th the size, since cards before Ada have no such type
            bits = weights.to(tl.int32)
            weights = (((bits & 127) << 7) | ((bits & 128) << 8)).to(tl.uint16).to(tl.float16, bitcast=True) * 256
        if FORMAT == "plain":
            total = tl.dot(rows, weights, total, input_precision="ieee")
        else:
            group, codes = own * (PADDED // GROUP) + first // GROUP, weights.to(tl.float32)
            if HAS_ZEROS:
                codes -= tl.load(zeros + group, mask=is_column, other=0.0).to(tl.float32)[None, :]
            scale = tl.load(scales + group, mask=is_column, other=0.0).to(tl.float32)
            total += tl.dot(rows, codes.to(rows.dtype), input_precision="ieee") * scale[None, :]
    tl.store(out + pick[:, None] * OUTPUTS + column[None, :], total, mask=is_row & is_column[None, :])


def _launch(x: Tensor, matrices: Matrices, count: int, rows: int, tiles: TiledProduct | None = None) -> Tensor:
    values, scales, zeros, order = matrices.values, matrices.scales, matrices.zeros, matrices.order
    out, padded = x.new_empty(count, matrices.outputs), matrices.padded_inputs
    group = _MOST_DEPTH if scales is None else padded // scales.shape[2]
    optional = (scales, zeros, order, tiles and tiles.picks, tiles and tiles.tile_matrices)
    tile_count = len(tiles.tile_matrices) if tiles else triton.cdiv(count, rows)
    _multiply[(tile_count, triton.cdiv(matrices.outputs, _COLUMNS))](
        x.contiguous(), values, *(values if one is None else one for one in optional), out, count, count // len(x),
        len(matrices), matrices.outputs, x.shape[1], padded, group, matrices.format or "plain",
        zeros is not None, order is not None, tiles is not None, rows, _COLUMNS, min(_MOST_DEPTH, group & -group),
        num_stages=2,
    )  # fmt: skip
    return out


def multiply_quantised(weight: Quantised, dtype: torch.dtype, device: torch.device) -> Multiply:
    placed = Matrices.place([weight], dtype, device)
    return lambda x: _launch(x, placed, len(x), TritonProduct.tile_size(len(x), 1))


class TritonProduct(TiledProduct):
    """Multiplies every tile by its own matrix in one launch, and copies no weights."""

    @staticmethod
    def tile_size(picks: int, matrices: int) -> int:
        return _MANY_ROWS if picks > 2 * _FEW_ROWS * matrices else _FEW_ROWS

    def __call__(self, x: Tensor, matrices: Matrices) -> Tensor:
        return _launch(x, matrices, len(self._places), self.size, self)
