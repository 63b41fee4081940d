"""Weights rounded to 8 or 4 bits, and torch's own ways to multiply by them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 64  # inputs that share a scale
_ROWS_AT_ONCE = 1024
_FEW_ROWS = 16  # torch's packed kernels are made for decoding. Past this, expanding the weights is faster
_SHRINKS = (1.0, 0.93, 0.86)  # clipping a few outliers often costs less than the coarser steps that they force

Multiply = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Quantised:
    """weight = codes * scales + offsets, group by group. The inputs are padded to whole groups."""

    codes: Tensor  # int8 [outputs, groups, inputs in a group]: from -127 to 127, or -8 to 7
    scales: Tensor  # [outputs, groups, 1], in values that bfloat16 holds exactly
    offsets: Tensor | None  # the same, for 4 bits
    inputs: int

    def weights(self) -> Tensor:
        expanded = self.codes * self.scales if self.offsets is None else self.codes * self.scales + self.offsets
        return expanded.flatten(1)[:, : self.inputs]


def quantise(weight: Tensor, bits: int, group: int = GROUP) -> Quantised:
    parts = [_round(rows, bits, group) for rows in weight.split(_ROWS_AT_ONCE)]
    codes, scales, offsets = (torch.cat(column) for column in zip(*parts, strict=True))
    return Quantised(codes, scales, offsets if bits == 4 else None, weight.shape[1])


def _round(rows: Tensor, bits: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
    values = functional.pad(rows.float(), (0, -rows.shape[1] % group)).unflatten(1, (-1, group))

    def stored(numbers: Tensor) -> Tensor:
        return numbers.bfloat16().float()

    if bits == 8:
        scales = stored(values.abs().amax(-1, keepdim=True) / 127 * (1 + 2**-8)).clamp(min=2**-100)
        return (values / scales).round_().to(torch.int8), scales, scales
    low, high = values.aminmax(dim=-1, keepdim=True)
    best: tuple[Tensor, ...] = ()
    for shrink in _SHRINKS:
        scales = stored((high - low) * shrink / 15).clamp(min=2**-100)
        offsets = stored((high + low + scales) / 2)
        codes = ((values - offsets) / scales).round_().clamp_(-8, 7)
        attempt = ((codes * scales + offsets - values).square_().sum(-1, keepdim=True), codes, scales, offsets)
        best = (
            tuple(torch.where(attempt[0] < best[0], new, old) for new, old in zip(attempt, best, strict=True))
            if best
            else attempt
        )
    return best[1].to(torch.int8), best[2], best[3]


def expand_each_time(weight: Quantised, dtype: torch.dtype, device: torch.device) -> Multiply:
    """Multiplies by expanding the weights for each product. This reference saves memory, and costs time."""
    scales, inputs = weight.scales.to(dtype).to(device), weight.inputs
    if weight.offsets is None:
        codes = weight.codes.to(device)
        return lambda x: functional.linear(x, (codes.to(dtype) * scales).flatten(1)[:, :inputs])
    low, high = (weight.codes + 8).to(torch.uint8).chunk(2, dim=-1)
    pairs, offsets = (low + 16 * high).to(device), weight.offsets.to(dtype).to(device)

    def multiply(x: Tensor) -> Tensor:
        both = pairs.to(dtype)  # exact even in bfloat16, and not every device can shift bytes
        upper = (both / 16).floor()
        codes = torch.cat((both - 16 * upper, upper), dim=-1) - 8
        return functional.linear(x, (codes * scales + offsets).flatten(1)[:, :inputs])

    return multiply


def multiply_packed(weight: Quantised, dtype: torch.dtype, device: torch.device) -> Multiply:
    """Multiplies with torch's packed kernels, on CUDA and MPS. 8 bits must have one scale for each output."""
    outputs, inputs = len(weight.codes), weight.inputs
    if outputs % 32 or inputs % 128:
        return expand_each_time(weight, dtype, device)
    if weight.offsets is None:
        codes, scales = weight.codes.flatten(1).to(device), weight.scales.flatten().to(dtype).to(device)

        def multiply(x: Tensor) -> Tensor:
            if len(x) > _FEW_ROWS:
                return functional.linear(x, codes.to(dtype) * scales[:, None])
            return torch._weight_int8pack_mm(x.contiguous(), codes, scales)

        return multiply
    nibbles = (weight.codes.flatten(1) + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack((16 * nibbles[:, ::2] + nibbles[:, 1::2]).to(device), 8)
    pairs = torch.cat((weight.scales, weight.offsets), dim=-1).transpose(0, 1).contiguous().to(dtype).to(device)
    return lambda x: torch._weight_int4pack_mm(x.contiguous(), packed, GROUP, pairs)
