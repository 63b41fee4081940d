"""Turns a quantised module's stored tensors into the one form that the kernels take. No value changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm.devices.quantised import Format, Quantised
from vlm.models.loading.schemes import Scheme

# Gives one of the module's tensors by the last part of its name, or None.
Lookup = Callable[[str], Tensor | None]

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of eight neighbouring outputs in their word
_SCALE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Unpacked:
    """A whole matrix, with a byte for each code."""

    format: Format
    codes: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None
    groups: Tensor  # of each input

    def select(self, rows: Sequence[int] | None, columns: range | None) -> Quantised:
        own = slice(None) if columns is None else slice(columns.start, columns.stop)
        codes, scales = picked(self.codes, rows)[:, own], picked(self.scales, rows)
        zeros = None if self.zeros is None else picked(self.zeros, rows)
        return Quantised.grouped(self.format, codes, scales, zeros, self.groups[own])


def picked(tensor: Tensor, rows: Sequence[int] | None) -> Tensor:
    if rows is None:
        return tensor
    return tensor[rows.start : rows.stop] if isinstance(rows, range) else tensor[list(rows)]


def unpack(scheme: Scheme, lookup: Lookup, outputs: int, inputs: int) -> Unpacked:
    """Raises a ValueError if the tensors are missing, or do not make a matrix of this shape."""

    def need(*names: str) -> Tensor:
        for name in names:
            if (tensor := lookup(name)) is not None:
                return tensor
        raise ValueError(f"it lacks {names[0]}")

    zeros, groups = None, None
    if scheme.method == "awq":
        codes, zeros = (
            _integers(need(name), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES] for name in ("qweight", "qzeros")
        )
        bits, codes, zeros, scales = 4, codes.flatten(1).T, zeros.flatten(1).T, need("scales").T
    elif scheme.method == "gptq":
        words, scales, groups = need("qweight").T, need("scales").T, lookup("g_idx")
        codes = _integers(words, bits := _bits(scheme, words, inputs))[:, :inputs]
        half = 1 << (bits - 1)
        zeros = (_integers(need("qzeros"), bits).T[:outputs].int() + half + scheme.zero_offset) % (2 * half) - half
    else:
        scales, zeros, groups = (
            need("weight_scale", "weight_scale_inv"),
            lookup("weight_zero_point"),
            lookup("weight_g_idx"),
        )
        if (packed := lookup("weight_packed")) is not None:
            codes = _integers(packed, bits := _bits(scheme, packed, inputs))[:, :inputs]
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = _integers(zeros.T, bits).T[:outputs]
        else:
            codes = need("weight")
            bits = 4 if set(scheme.bits) == {4} else 8
    if codes.dtype not in (torch.int8, torch.float8_e4m3fn):
        raise ValueError(f"its weights are {str(codes.dtype).removeprefix('torch.')}")
    if codes.shape != (outputs, inputs):
        raise ValueError(f"it is {list(codes.shape)}, but config.json calls for {[outputs, inputs]}")
    format: Format = "float8" if codes.is_floating_point() else "int4" if bits == 4 else "int8"
    scales = _by_row(scheme, _as_scales(scales), outputs)
    zeros = None if zeros is None or format == "float8" else _by_row(scheme, zeros.float(), outputs)
    if groups is None or groups.min() < 0:  # compressed-tensors fills an unused index with -1
        groups = torch.arange(inputs) // _group_size(scheme.group_sizes, inputs, scales.shape[1])
    if (
        groups.shape != (inputs,)
        or groups.max() >= scales.shape[1]
        or (zeros is not None and zeros.shape != scales.shape)
    ):
        raise ValueError("its groups do not match its scales")
    return Unpacked(format, codes.view(torch.int8), scales, zeros, groups.long())


def _integers(words: Tensor, bits: int) -> Tensor:
    """Unpacks each row's 32-bit words, from the low bits up. A stored 0 is the most negative code."""
    if words.dtype != torch.int32 or words.ndim != 2:
        raise ValueError("its codes are not packed in a matrix of int32")
    data = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return (data ^ 128).view(torch.int8)
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(1).view(torch.int8) - 8


def _bits(scheme: Scheme, words: Tensor, inputs: int) -> int:
    for bits in scheme.bits:
        if -(-inputs * bits // 32) == words.shape[-1]:
            return bits
    raise ValueError(f"its codes do not make the {inputs} inputs that config.json calls for")


def _as_scales(scales: Tensor) -> Tensor:
    if scales.dtype == torch.uint8:  # bare exponents
        return torch.exp2(scales.float() - 127)
    return scales if scales.dtype in _SCALE_DTYPES else scales.float()


def _by_row(scheme: Scheme, numbers: Tensor, outputs: int) -> Tensor:
    """Repeats scales that a tensor, or a block of its rows, shares."""
    numbers = numbers.reshape(len(numbers) if numbers.ndim else 1, -1)
    return numbers.repeat_interleave(_group_size(scheme.block_heights, outputs, len(numbers)), dim=0)[:outputs]


def _group_size(stated: Sequence[int], length: int, groups: int) -> int:
    for size in (*sorted(stated, key=lambda size: length % size), length // groups):
        if size and -(-length // size) == groups:
            return size
    raise ValueError(f"its {groups} scales do not divide {length} weights")
