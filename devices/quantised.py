"""Weights in 8 or 4 bits, in the one form that every checkpoint's format becomes, and rounding to that form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.layers import ByteFormat
from vlm.devices.scaled import ROTATED, Scaling, fitted, scaled

Format = Literal["int4", "int8", "float8"]
GROUP = 64  # inputs that share a scale, when weights are quantised as they load
GRANULE = 16  # every group is a multiple of this
_BYTES_A_STEP = 32  # of the inputs, in 8-bit tensor cores
_ROWS_AT_ONCE = 1024
_SHRINKS = (1.0, 0.93, 0.86)  # clipping a few outliers often costs less than the coarser steps that they force


@dataclass(frozen=True)
class Quantised:
    """weight = (codes - zeros) * scales, group by group. The inputs are padded to whole groups."""

    format: Format
    codes: Tensor  # int8 [outputs, groups, inputs in a group]: signed numbers, or the bytes of e4m3 floats
    scales: Tensor  # [outputs, groups, 1], in the floating-point type that they were stored in
    zeros: Tensor | None  # the same
    inputs: int
    order: Tensor | None = None  # the input that each code multiplies, if not its own. `inputs` stands for padding
    is_rotated: bool = False  # as scaled.py rotates its inputs

    @classmethod
    def grouped(cls, format: Format, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor) -> Self:
        """Takes codes as [outputs, inputs], scales and zeros as [outputs, groups], and each input's group.

        The groups may be scattered, as under GPTQ's desc_act, or cut short, as in one rank's share.
        """
        inputs, (ordered, order) = len(groups), groups.sort(stable=True)
        numbers, counts = ordered.unique_consecutive(return_counts=True)
        *full, last = counts.tolist()
        size = math.gcd(*full) if full else last + -last % GRANULE
        size = GRANULE if size % GRANULE else size
        pieces = -(-counts // size)
        # Each group starts at a multiple of the size.
        shifts = (pieces.cumsum(0) - pieces) * size - (counts.cumsum(0) - counts)
        padded = torch.full([int(pieces.sum()) * size], inputs)
        padded[torch.arange(inputs) + shifts.repeat_interleave(counts)] = order
        is_reordered = not torch.equal(padded[:inputs], torch.arange(inputs))
        if is_reordered:
            codes = codes.index_select(1, padded.clamp(max=inputs - 1))
        elif len(padded) > inputs:
            codes = functional.pad(codes, (0, len(padded) - inputs))
        own = numbers.repeat_interleave(pieces)
        return cls(
            format,
            torch.unflatten(codes, 1, (-1, size)),
            scales[:, own, None],
            zeros[:, own, None].to(scales.dtype) if zeros is not None and zeros.any() else None,
            inputs,
            padded if is_reordered else None,
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def layout(self) -> tuple[object, ...]:
        """What matrices must have in common to share a kernel call, apart from their order."""
        return self.format, self.codes.shape[1:], self.inputs, self.scales.dtype

    def scaling(self, format: ByteFormat | None) -> Scaling | None:
        """Returns the form of its inputs, if it can be multiplied in this 8-bit format."""
        _, groups, group = self.codes.shape
        is_regular = self.zeros is None and self.order is None and (groups == 1 or group % _BYTES_A_STEP == 0)
        return Scaling(format, groups * group, self.is_rotated) if format == self.format and is_regular else None

    def zero_points(self) -> Tensor:
        return torch.zeros_like(self.scales) if self.zeros is None else self.zeros

    def weights(self) -> Tensor:
        """Returns the float32 matrix that this stands for."""
        values = (self.codes.view(torch.float8_e4m3fn) if self.format == "float8" else self.codes).float()
        expanded = ((values - self.zero_points().float()) * self.scales.float()).flatten(1)
        if self.order is None:
            return expanded[:, : self.inputs]
        return expanded.new_zeros(len(expanded), self.inputs + 1).index_copy_(1, self.order, expanded)[:, :-1]


Weight = Tensor | Quantised


def joined(parts: Sequence[Weight]) -> Weight | None:
    """Stacks the rows of several matrices, or returns None if their formats differ."""
    first, quantised = parts[0], [part for part in parts if isinstance(part, Quantised)]
    if len(parts) == 1:
        return first
    if not quantised:
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    forms = {(part.layout, None if part.order is None else part.order.numpy().tobytes()) for part in quantised}
    if len(quantised) < len(parts) or len(forms) > 1:
        return None
    has_zeros = any(part.zeros is not None for part in quantised)
    return replace(
        quantised[0],
        codes=torch.cat([part.codes for part in quantised]),
        scales=torch.cat([part.scales for part in quantised]),
        zeros=torch.cat([part.zero_points() for part in quantised]) if has_zeros else None,
    )


def expanded(weight: Weight) -> Tensor:
    return weight.weights() if isinstance(weight, Quantised) else weight


def quantise(weight: Tensor, bits: int, group: int = GROUP, device: torch.device | None = None) -> Quantised:
    """Rounds a matrix, with the arithmetic on `device`. The result is where the matrix is."""
    parts = [_round(rows.to(device), bits, group + -group % GRANULE) for rows in weight.split(_ROWS_AT_ONCE)]
    codes, scales, zeros = (torch.cat(column).to(weight.device) for column in zip(*parts, strict=True))
    if bits == 8:
        return Quantised("int8", codes, scales.bfloat16(), None, weight.shape[1])
    return Quantised("int4", codes, scales.bfloat16(), zeros.bfloat16(), weight.shape[1])


def quantise_by_row(weight: Tensor, format: ByteFormat, device: torch.device | None = None) -> Quantised:
    """Rounds a matrix for 8-bit arithmetic, with one scale for each output."""
    inputs = weight.shape[1]
    scaling = Scaling(format, inputs + -inputs % ROTATED, rotates=format == "int8")
    parts = [scaled(fitted(rows.to(device).float(), scaling), format) for rows in weight.split(_ROWS_AT_ONCE)]
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    inputs = scaling.width if scaling.rotates else inputs
    return Quantised(format, codes.view(torch.int8)[:, None], scales[:, None], None, inputs, is_rotated=scaling.rotates)


def _round(rows: Tensor, bits: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
    values = functional.pad(rows.float(), (0, -rows.shape[1] % group)).unflatten(1, (-1, group))

    def stored(numbers: Tensor) -> Tensor:
        return numbers.bfloat16().float()

    if bits == 8:
        scales = stored(values.abs().amax(-1, keepdim=True) / 127 * (1 + 2**-8)).clamp(min=2**-100)
        return (values / scales).round_().to(torch.int8), scales, scales
    low, high = values.aminmax(dim=-1, keepdim=True)
    # With zero inside the range, the zero point is small enough for 16 bits to hold it well.
    low, high = low.clamp(max=0), high.clamp(min=0)
    best: tuple[Tensor, ...] = ()
    for shrink in _SHRINKS:
        scales = stored((high - low) * shrink / 15).clamp(min=2**-100)
        zeros = stored(-(high + low) / (2 * scales) - 0.5)
        codes = (values / scales + zeros).round_().clamp_(-8, 7)
        attempt = (((codes - zeros) * scales - values).square_().sum(-1, keepdim=True), codes, scales, zeros)
        best = (
            tuple(torch.where(attempt[0] < best[0], new, old) for new, old in zip(attempt, best, strict=True))
            if best
            else attempt
        )
    return best[1].to(torch.int8), best[2], best[3]
