"""Matrices on a device, plain or quantised and one or many, and the ways that torch itself can multiply by them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.layers import ByteFormat
from vlm.devices.quantised import Format, Quantised, Weight, expanded
from vlm.devices.scaled import ScaledRows, Scaling

_FEW_ROWS = 16  # torch's packed kernels are made for decoding. Past this, expanding the weights is faster
_PACKED_GROUPS = (32, 64, 128, 256)
_GATHERED_WEIGHTS = 2**27  # the most that the reference copies at once

Multiply = Callable[[Tensor], Tensor]
MultiplyScaled = Callable[[ScaledRows], Tensor]


@dataclass(frozen=True)
class Matrices:
    """Matrices of one shape and format, stacked in one tensor on a device."""

    values: Tensor  # [matrices, outputs, inputs]. If quantised: bytes, with two codes plus 8 in each, low bits first
    format: Format | None = None
    scales: Tensor | None = None  # [matrices, outputs, groups]
    zeros: Tensor | None = None
    order: Tensor | None = None  # [matrices, padded inputs]
    scaling: Scaling | None = None  # of their inputs, if the arithmetic is in 8 bits

    @classmethod
    def place(
        cls, weights: Sequence[Weight], dtype: torch.dtype, device: torch.device, arithmetic: ByteFormat | None = None
    ) -> Self:
        """Matrices whose formats differ are expanded."""
        parts = [weight for weight in weights if isinstance(weight, Quantised)]
        if len(parts) < len(weights) or len({part.layout for part in parts}) > 1:
            return cls(_stacked([expanded(weight).to(dtype) for weight in weights], device))
        first, zeros, order = parts[0], None, None
        if any(part.zeros is not None for part in parts):
            zeros = _stacked([part.zero_points()[..., 0] for part in parts], device)
        if any(part.order is not None for part in parts):
            usual = torch.arange(first.codes[0].numel()).clamp(max=first.inputs)
            order = _stacked([usual if part.order is None else part.order for part in parts], device)
        scales = _stacked([part.scales[..., 0] for part in parts], device)
        scaling = first.scaling(arithmetic) if zeros is None and order is None else None
        return cls(_stacked(list(map(_packed, parts)), device), first.format, scales, zeros, order, scaling)

    @property
    def outputs(self) -> int:
        return self.values.shape[1]

    @property
    def padded_inputs(self) -> int:
        return self.values.shape[2] * (2 if self.format == "int4" else 1)

    def __len__(self) -> int:
        return len(self.values)

    def multiply(self, x: Tensor, indices: Tensor | None = None) -> Tensor:
        """Multiplies each batch of x, [batches, rows, inputs], by the matrix that `indices` names, or by its own."""

        def own(tensor: Tensor) -> Tensor:
            return tensor if indices is None else tensor.index_select(0, indices)

        weights = own(self.values)
        if self.scales is not None:
            weights = _codes(weights, self.format, x.dtype).unflatten(2, (self.scales.shape[2], -1))
            if self.zeros is not None:
                weights = weights - own(self.zeros).to(x.dtype)[..., None]
            weights = (weights * own(self.scales).float()[..., None]).to(x.dtype).flatten(2)
        if self.order is not None:
            x = functional.pad(x, (0, 1)).gather(2, own(self.order)[:, None].expand(-1, x.shape[1], -1))
        return x @ weights[..., : x.shape[2]].mT


def _stacked(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    return (parts[0][None].contiguous() if len(parts) == 1 else torch.stack(list(parts))).to(device)


def _packed(weight: Quantised) -> Tensor:
    codes = weight.codes.flatten(1)
    if weight.format == "int8":
        return codes
    if weight.format == "float8":
        return codes.view(torch.uint8)
    nibbles = (codes + 8).view(torch.uint8)
    return nibbles[:, ::2] + 16 * nibbles[:, 1::2]


def _codes(values: Tensor, format: Format | None, dtype: torch.dtype) -> Tensor:
    """Unpacks by arithmetic, which is exact even in bfloat16: not every device can shift bytes, or has float8."""
    both = values.to(dtype)
    if format == "int8":
        return both
    if format == "int4":
        upper = (both / 16).floor()
        return torch.stack((both - 16 * upper, upper), dim=-1).flatten(2) - 8
    sign = (both / 128).floor()
    exponent = ((both - 128 * sign) / 8).floor()
    mantissa = both - 128 * sign - 8 * exponent + 8 * exponent.clamp(max=1)
    return (1 - 2 * sign) * mantissa * torch.exp2(exponent.clamp(min=1) - 10)


def expand_each_time(weight: Quantised, dtype: torch.dtype, device: torch.device) -> Multiply:
    """Multiplies by expanding the weights for each matmul. This reference saves memory, and costs time."""
    placed = Matrices.place([weight], dtype, device)
    return lambda x: placed.multiply(x[None])[0]


def expand_both(weight: Quantised, dtype: torch.dtype, device: torch.device) -> MultiplyScaled:
    """Multiplies 8-bit rows by 8-bit weights in `dtype`. This reference has their rounding, and none of their speed."""
    multiply = expand_each_time(weight, dtype, device)
    return lambda x: multiply(x.expanded())


def multiply_packed(weight: Quantised, dtype: torch.dtype, device: torch.device) -> Multiply:
    """Multiplies with torch's packed kernels, on CUDA and MPS, where the weight has a form that they take."""
    (outputs, groups, group), inputs = weight.codes.shape, weight.inputs
    is_regular = outputs % 32 == inputs % 128 == 0 and groups * group == inputs and weight.order is None
    if is_regular and weight.format == "int8" and groups == 1 and weight.zeros is None:
        codes, scales = weight.codes.flatten(1).to(device), weight.scales.flatten().to(dtype).to(device)

        def multiply(x: Tensor) -> Tensor:
            if len(x) > _FEW_ROWS:
                return functional.linear(x, codes.to(dtype) * scales[:, None])
            return torch._weight_int8pack_mm(x.contiguous(), codes, scales)

        return multiply
    if not (is_regular and weight.format == "int4" and group in _PACKED_GROUPS):
        return expand_each_time(weight, dtype, device)
    nibbles = (weight.codes.flatten(1) + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack((16 * nibbles[:, ::2] + nibbles[:, 1::2]).to(device), 8)
    pairs = torch.cat((weight.scales.float(), -weight.zero_points().float() * weight.scales), dim=-1)
    pairs = pairs.transpose(0, 1).contiguous().to(dtype).to(device)
    return lambda x: torch._weight_int4pack_mm(x.contiguous(), packed, group, pairs)


class GroupedMatmul(Protocol):
    """Multiplies each row by a matrix of its own. Making it groups the rows, without waiting for the device."""

    def __init__(self, picks: Tensor, matrices: int) -> None:
        """`picks` has the index of a matrix for each row of the results."""

    def __call__(self, x: Tensor | ScaledRows, matrices: Any) -> Tensor:
        """Returns [picks, outputs]. If x has fewer rows, each serves as many picks in turn."""


def most_tiles(picks: int, matrices: int, size: int) -> int:
    """Returns the most tiles that any picks could fill, so that no shape depends on them."""
    return min(picks, (picks + (size - 1) * matrices) // size)


class TiledMatmul:
    """Sorts the picks into tiles that each have one matrix, and multiplies all the tiles as one batch."""

    def __init__(self, picks: Tensor, matrices: int) -> None:
        count, device = len(picks), picks.device
        self._size = size = -(-count // matrices)
        tiles = most_tiles(count, matrices, size)
        ordered, order = picks.sort()
        starts = torch.searchsorted(ordered, torch.arange(matrices + 1, device=device))
        own_tiles = (starts.diff() + size - 1) // size
        ends = own_tiles.cumsum(0)
        shifts = (ends - own_tiles) * size - starts[:-1]
        places = torch.arange(count, device=device) + shifts.index_select(0, ordered)
        # A spare tile has the number of no matrix, and a spare place that of no pick.
        self._tile_matrices = torch.searchsorted(ends, torch.arange(tiles, device=device), right=True)
        self._picks = picks.new_full([tiles * size], count).scatter_(0, places, order)
        self._places = torch.empty_like(order).scatter_(0, order, places)

    def __call__(self, x: Tensor | ScaledRows, matrices: Matrices) -> Tensor:
        count, x = len(self._places), x.expanded() if isinstance(x, ScaledRows) else x
        tiles = x.index_select(0, self._picks.clamp(max=count - 1) // (count // len(x))).unflatten(0, (-1, self._size))
        at_once = max(1, _GATHERED_WEIGHTS // (matrices.outputs * matrices.padded_inputs))
        parts = zip(tiles.split(at_once), self._tile_matrices.clamp(max=len(matrices) - 1).split(at_once), strict=True)
        return torch.cat([matrices.multiply(*part) for part in parts]).flatten(0, 1).index_select(0, self._places)
