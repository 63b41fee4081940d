"""Activations in 8 bits with a scale for each row, for cards that multiply in int8 or FP8, and the reference for that.

One scale would drown a row's small values under its outliers. So before int8, runs of 64 inputs get a Hadamard
rotation, which spreads an outlier over its run. The weights get the same rotation, which leaves the matmul as it was.
"""

from dataclasses import dataclass
from functools import cache, reduce

import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices import reference
from vlm.devices.layers import Activation, ByteFormat

FP8 = torch.uint8  # e4m3 floats are held as bytes, since cards before Ada have no such type
LARGEST: dict[ByteFormat, int] = {"int8": 127, "float8": 448}
LEAST_SCALE = 2.0**-100
ROTATED = 64


@dataclass(frozen=True)
class Scaling:
    """The form in which a matrix takes its inputs."""

    format: ByteFormat
    width: int  # with the zeros that pad a row
    rotates: bool = False


@dataclass(frozen=True)
class ScaledRows:
    """rows = codes * scales."""

    codes: Tensor  # int8, or FP8
    scales: Tensor  # float32 [rows, 1]
    dtype: torch.dtype  # that they had

    def __len__(self) -> int:
        return len(self.codes)

    def expanded(self) -> Tensor:
        values = self.codes.view(torch.float8_e4m3fn) if self.codes.dtype == FP8 else self.codes
        return (values.float() * self.scales).to(self.dtype)


def scaled(x: Tensor, format: ByteFormat, dtype: torch.dtype | None = None) -> ScaledRows:
    """Rounds each row, with the scale that takes its largest value to the format's."""
    wide, largest = x.float(), LARGEST[format]
    scales = (wide.abs().amax(-1, keepdim=True) / largest).clamp(min=LEAST_SCALE)
    values = (wide / scales).clamp_(-largest, largest)
    codes = values.round_().to(torch.int8) if format == "int8" else values.to(torch.float8_e4m3fn).view(FP8)
    return ScaledRows(codes, scales, dtype or x.dtype)


@cache
def _hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    signs = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * (ROTATED.bit_length() - 1))
    return torch.mul(signs, ROTATED**-0.5).to(dtype).to(device)


def fitted(x: Tensor, scaling: Scaling) -> Tensor:
    """Pads rows to a matrix's width, and rotates them if its weights are."""
    x = functional.pad(x, (0, more)) if (more := scaling.width - x.shape[1]) else x
    return (x.reshape(-1, ROTATED) @ _hadamard(x.dtype, x.device)).view(x.shape) if scaling.rotates else x


def activate_and_scale(y: Tensor, scaling: Scaling, activation: Activation | None, gated: bool) -> ScaledRows:
    """Makes a matmul's input of the result of the one before."""
    return scaled(fitted(reference.activated(y.float(), activation, gated), scaling), scaling.format, y.dtype)
