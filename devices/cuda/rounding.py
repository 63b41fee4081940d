"""Rounds to 8 bits in Triton, in one launch with the activation before it. FP8 is made of bits, for any card."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.devices.layers import Activation
from vlm.devices.scaled import FP8, LARGEST, LEAST_SCALE, ROTATED, ScaledRows, Scaling

RUNS = (32, 16, 64)  # of 64 values, in one step along a row
_FP8_LARGEST, _INT8_LARGEST = tl.constexpr(float(LARGEST["float8"])), tl.constexpr(float(LARGEST["int8"]))
_LEAST_SCALE, _RUN = tl.constexpr(LEAST_SCALE), tl.constexpr(ROTATED)


@triton.jit
def from_fp8(codes):
    """Reads e4m3 bytes as float16. With its bits in a float16's places, such a number is a 256th of its value."""
    bits = codes.to(tl.int32)
    return (((bits & 127) << 7) | ((bits & 128) << 8)).to(tl.uint16).to(tl.float16, bitcast=True) * 256


@triton.jit
def to_fp8(x):
    """Rounds to the nearest e4m3 number, or to the even one of two."""
    wide = x.to(tl.float32)
    size = tl.minimum(tl.abs(wide), _FP8_LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last place is worth 2**-9
    return tl.where(size < 0.015625, subnormal, normal) | ((wide.to(tl.int32, bitcast=True) >> 24) & 128)


@triton.jit
def _to_integer(x):
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000  # the sum's last place is worth 1


@triton.jit
def scale_for(largest, IS_FP8: tl.constexpr):
    return tl.maximum(largest / (_FP8_LARGEST if IS_FP8 else _INT8_LARGEST), _LEAST_SCALE)


@triton.jit
def _activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def _part(row, columns, inputs, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ROTATES: tl.constexpr):
    values = _activated(tl.load(row + columns, mask=columns < inputs, other=0.0).to(tl.float32), ACTIVATION)
    if GATED:
        values *= tl.load(row + inputs + columns, mask=columns < inputs, other=0.0).to(tl.float32)
    if ROTATES:
        # An entry of Hadamard's matrix is negative where its row and column share an odd number of bits.
        shared = tl.arange(0, _RUN)[:, None] & tl.arange(0, _RUN)[None, :]
        shared ^= shared >> 3
        is_odd = (shared ^ (shared >> 1) ^ (shared >> 2)) & 1
        values = tl.dot(values, 0.125 - 0.25 * is_odd.to(tl.float32), input_precision="tf32")
    return values


@triton.jit
def _scale_rows(
    y, codes, scales, inputs, width,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ROTATES: tl.constexpr, IS_FP8: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """Finds a row's largest value, then makes the row again from the cache, and rounds it."""
    number = tl.program_id(0).to(tl.int64)
    row = y + number * inputs * (2 if GATED else 1)
    columns = tl.arange(0, RUNS)[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
    largest = tl.zeros([RUNS, _RUN], tl.float32)
    for first in range(0, width, RUNS * _RUN):
        largest = tl.maximum(largest, tl.abs(_part(row, first + columns, inputs, ACTIVATION, GATED, ROTATES)))
    scale = scale_for(tl.max(largest), IS_FP8)
    tl.store(scales + number, scale)
    for first in range(0, width, RUNS * _RUN):
        values = _part(row, first + columns, inputs, ACTIVATION, GATED, ROTATES) / scale
        rounded = to_fp8(values) if IS_FP8 else _to_integer(values)
        tl.store(codes + number * width + first + columns, rounded, mask=first + columns < width)


def activate_and_scale(
    y: Tensor, scaling: Scaling, activation: Activation | None, gated: bool, runs: int = RUNS[0]
) -> ScaledRows:
    is_fp8 = scaling.format == "float8"
    codes = y.new_empty(len(y), scaling.width, dtype=FP8 if is_fp8 else torch.int8)
    scales = y.new_empty(len(y), 1, dtype=torch.float32)
    _scale_rows[(len(y),)](
        y.contiguous(), codes, scales, y.shape[1] // (1 + gated), scaling.width,
        activation or "none", gated, scaling.rotates, is_fp8, runs, num_warps=runs // 4,
    )  # fmt: skip
    return ScaledRows(codes, scales, y.dtype)
