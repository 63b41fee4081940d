"""Lays weights out in the panels that the compiled kernels read. native/arguments.h describes the layout."""

import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.cpu import abi
from vlm.devices.cpu.memory import Arena
from vlm.devices.quantised import Quantised

HALF = abi.PANEL_COLUMNS // 2
FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
CODE_FORMATS = {"int8": 3, "int4": 4, "float8": 6}
INTEGER_FORMATS = {8: 7, 4: 8, 6: 9}  # by their bits


def panel_halves(rows: Tensor, gated: bool) -> tuple[Tensor, ...]:
    """[outputs, inputs] as the low and the high half of each panel, both [panels, 16, inputs]."""

    def grouped(part: Tensor, size: int) -> Tensor:
        padding = -len(part) % size
        return torch.unflatten(functional.pad(part, (0, 0, 0, padding)) if padding else part, 0, (-1, size))

    return tuple(grouped(part, HALF) for part in rows.chunk(2)) if gated else grouped(rows, 2 * HALF).chunk(2, dim=1)


def pack_floats(weight: Tensor, gated: bool, arena: Arena) -> Tensor:
    halves, inputs = panel_halves(weight, gated), weight.shape[1]
    panels = arena.zeros(2 * halves[0].numel(), weight.dtype)
    if weight.dtype == torch.bfloat16:
        view = panels.view(-1, inputs, HALF, 2).permute(0, 3, 2, 1)
    else:
        view = panels.view(-1, inputs, 2, HALF).permute(0, 2, 3, 1)
    for index, half in enumerate(halves):
        view[:, index] = half
    return panels


def pack_codes(weight: Quantised, gated: bool, arena: Arena, for_integers: bool = False) -> Tensor:
    """Packs codes that are widened to float32, or else that are multiplied as they are (native/rounding.h)."""

    def paired(rows: Tensor) -> Tensor:
        """[outputs, groups, n] as [panel, group, n, column, half]"""
        halves = torch.stack(panel_halves(rows.flatten(1), gated), dim=-1)
        return torch.unflatten(halves, 2, rows.shape[1:]).permute(0, 2, 3, 1, 4)

    numbers = paired(weight.scales if weight.zeros is None else torch.cat((weight.scales, weight.zeros), dim=-1))
    header = (numbers if numbers.dtype == torch.bfloat16 else numbers.mT).contiguous().view(torch.uint8).flatten(2)
    codes = paired(weight.codes).view(torch.uint8)
    if for_integers:
        fours = torch.unflatten(codes, 2, (-1, 4)).permute(0, 1, 2, 5, 4, 3)
        words = fours + 128 if weight.format == "int8" else (fours[:, :, ::2] + 8) | (fours[:, :, 1::2] + 8) << 4
    else:
        if weight.format == "int4":
            codes = (codes[..., :1] & 15) | (codes[..., 1:] << 4)
        # A column's 32-bit word holds both halves of two inputs, or of four.
        words = torch.unflatten(codes, 2, (-1, 4 // codes.shape[-1])).transpose(3, 4)
    panels = arena.zeros(header.numel() + words.numel(), torch.uint8)
    torch.cat((header, words.flatten(2)), dim=2, out=panels.view(*header.shape[:2], -1))
    return panels
