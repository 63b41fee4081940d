"""Triton kernels that each save a few passes over memory. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.devices.layers import Norm

NORM_WARPS, GATE_COLUMNS = (8, 4, 16), (1024, 512, 4096)


def dense_heads(x: Tensor) -> Tensor:
    """Returns x with each token's heads side by side. The kernels take any stride between tokens."""
    return x if x[0].is_contiguous() else x.contiguous()


@triton.jit
def _norm(x, residual, weight, normed, summed, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr, ADDS: tl.constexpr):
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32)
    if ADDS:
        values += tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
        tl.store(summed + offsets, values, mask=inside)
    scale = tl.rsqrt(tl.sum(values * values, axis=0) / WIDTH + eps)
    tl.store(normed + offsets, values * scale * tl.load(weight + columns, mask=inside).to(tl.float32), mask=inside)


def add_and_norm(x: Tensor, residual: Tensor | None, norm: Norm, warps: int = NORM_WARPS[0]) -> tuple[Tensor, Tensor]:
    x, width = x.contiguous(), x.shape[-1]
    normed, summed = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    added, padded = x if residual is None else residual.contiguous(), triton.next_power_of_2(width)
    warps = min(warps, max(1, padded // 128))
    _norm[(x.numel() // width,)](
        x, added, norm.weight, normed, summed, norm.eps, width, padded, residual is not None, num_warps=warps
    )
    return normed, summed


@triton.jit
def _swiglu(x, out, width, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    gate = tl.load(x + row * 2 * width + columns, mask=inside).to(tl.float32)
    up = tl.load(x + (row * 2 + 1) * width + columns, mask=inside).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, mask=inside)


def swiglu(x: Tensor, columns: int = GATE_COLUMNS[0]) -> Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width)
    _swiglu[(out.numel() // width, triton.cdiv(width, columns))](x.contiguous(), out, width, columns)
    return out
