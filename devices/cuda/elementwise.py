"""Triton kernels that each save a few passes over memory. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.devices.layers import Norm
from vlm.devices.paged import FP8, FP8_LARGEST

_GATE_COLUMNS = 1024
_FP8_LARGEST = tl.constexpr(FP8_LARGEST)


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


def add_and_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    x, width = x.contiguous(), x.shape[-1]
    normed, summed = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    added, padded = x if residual is None else residual.contiguous(), triton.next_power_of_2(width)
    _norm[(x.numel() // width,)](
        x, added, norm.weight, normed, summed, norm.eps, width, padded, residual is not None, num_warps=_warps(padded)
    )
    return normed, summed


def _warps(elements: int) -> int:
    return min(8, max(1, elements // 256))


@triton.jit
def _rotary(
    x, cos, sin, out, stride, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    in_half = columns < HALF
    inside, offsets = (heads < HEADS) & in_half, heads * 2 * HALF + columns
    first = tl.load(x + token * stride + offsets, mask=inside).to(tl.float32)
    second = tl.load(x + token * stride + offsets + HALF, mask=inside).to(tl.float32)
    angles = token * 2 * HALF + columns
    first_cos = tl.load(cos + angles, mask=in_half).to(tl.float32)
    first_sin = tl.load(sin + angles, mask=in_half).to(tl.float32)
    second_cos = tl.load(cos + angles + HALF, mask=in_half).to(tl.float32)
    second_sin = tl.load(sin + angles + HALF, mask=in_half).to(tl.float32)
    target = out + token * HEADS * 2 * HALF + offsets
    tl.store(target, first * first_cos - second * first_sin, mask=inside)
    tl.store(target + HALF, second * second_cos + first * second_sin, mask=inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x, out = dense_heads(x), x.new_empty(x.shape)
    tokens, heads, half = len(x), x.shape[1], x.shape[2] // 2
    padded = map(triton.next_power_of_2, (heads, half))
    _rotary[(tokens,)](x, cos.contiguous(), sin.contiguous(), out, x.stride(0), heads, half, *padded)
    return out


@triton.jit
def _swiglu(x, out, width, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    gate = tl.load(x + row * 2 * width + columns, mask=inside).to(tl.float32)
    up = tl.load(x + (row * 2 + 1) * width + columns, mask=inside).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, mask=inside)


def swiglu(x: Tensor) -> Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width)
    _swiglu[(out.numel() // width, triton.cdiv(width, _GATE_COLUMNS))](x.contiguous(), out, width, _GATE_COLUMNS)
    return out


@triton.jit
def from_fp8(codes):
    """Reads e4m3 bytes as float16. With its bits in a float16's places, such a number is a 256th of its value."""
    bits = codes.to(tl.int32)
    return (((bits & 127) << 7) | ((bits & 128) << 8)).to(tl.uint16).to(tl.float16, bitcast=True) * 256


@triton.jit
def _to_fp8(x):
    """Rounds to the nearest e4m3 number, or to the even one of two."""
    wide = x.to(tl.float32)
    size = tl.minimum(tl.abs(wide), _FP8_LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last place is worth 2**-9
    return tl.where(size < 0.015625, subnormal, normal) | ((wide.to(tl.int32, bitcast=True) >> 24) & 128)


@triton.jit
def _write_kv(
    k, v, keys, values, slots, k_stride, v_stride, WIDTH: tl.constexpr, PADDED: tl.constexpr, IS_FP8: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside, target = columns < WIDTH, tl.load(slots + token) * WIDTH + columns
    key = tl.load(k + token * k_stride + columns, mask=inside, other=0.0)
    value = tl.load(v + token * v_stride + columns, mask=inside, other=0.0)
    if IS_FP8:
        key, value = _to_fp8(key), _to_fp8(value)
    tl.store(keys + target, key, mask=inside)
    tl.store(values + target, value, mask=inside)


def write_kv(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    k, v, width = dense_heads(k), dense_heads(v), k.shape[1] * k.shape[2]
    _write_kv[(len(k),)](
        k, v, keys, values, slots, k.stride(0), v.stride(0), width, triton.next_power_of_2(width), keys.dtype == FP8
    )
