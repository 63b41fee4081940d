"""A tower's inputs as rows of patches. The host works out where each is, and the device gathers them."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.kernels import Kernels
from vlm.devices.transfer import upload, upload_joined
from vlm.models.prepared import Array, EncoderInput


def patches(
    inputs: Sequence[EncoderInput], kernels: Kernels, size: int, merge: int = 1, frames: int = 1
) -> Callable[[], Tensor]:
    """Uploads 8-bit pixels. The result cuts and normalises them, as [patches, 3 * frames * size * size].

    A patch is `frames` deep, and the last frame repeats to fill it. Patches come square by square, where a square is
    `merge` patches on a side.
    """
    # All the pixels are counted in strips, each of which is one line of one patch.
    parts, places, first, device = [], [], 0, kernels.device
    for one in inputs:
        count, height, width, _ = (pixels := one.arrays["pixels"]).shape
        down, across = height // (size * merge), width // (size * merge)
        parts.append(pixels[:, : down * merge * size, : across * merge * size])
        line = across * merge
        time, y, x, row, column = np.indices((-(-count // frames), down, across, merge, merge)).reshape(5, -1, 1)
        frame = np.minimum(time * frames + np.arange(frames), count - 1)
        corners = first + ((frame * down + y) * merge + row) * size * line + x * merge + column
        places.append(np.column_stack((corners, np.full(len(corners), line))))
        first += count * down * merge * size * line
    counts, depth = list(map(len, places)), frames if any(len(part) > 1 for part in parts) else 1
    strips, where = (
        upload_joined(parts, sum(counts) * depth * size * size * 3, device),
        upload(np.concatenate(places), device),
    )
    factors = upload(
        np.stack([one.arrays["normalisation"] for one in inputs]).repeat(counts, axis=0)[..., None], device
    )

    def cut() -> Tensor:
        lines = where[:, :-1, None] + where[:, -1:, None] * torch.arange(size, device=device)
        pixels = strips.view(-1, size * 3).index_select(0, lines.flatten()).view(len(where), -1, 3)
        values = pixels.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        return values.mul_(factors[:, 0]).add_(factors[:, 1]).to(kernels.dtype).flatten(1)

    return cut


def patch_positions(inputs: Sequence[EncoderInput], merge: int) -> Array:
    """Returns [2, patches]: each patch's row and column in its image, in the order that `patches` gives them."""
    positions = []
    for one in inputs:
        assert one.grid
        _, down, across, row, column = np.indices((*one.grid, merge, merge)).reshape(5, -1)
        positions.append(np.stack((down * merge + row, across * merge + column)))
    return np.concatenate(positions, axis=1)


def frame_lengths(inputs: Sequence[EncoderInput], merge: int) -> list[int]:
    """Returns the number of patches at each time step of each input."""
    grids = (one.grid for one in inputs if one.grid)
    return [rows * columns * merge**2 for times, rows, columns in grids for _ in range(times)]


def stretched_positions(
    table: Tensor, inputs: Sequence[EncoderInput], merge: int, mode: str, align_corners: bool = False
) -> Callable[[], Tensor]:
    """The result stretches a square table of learnt positions over each image, in the order of `patches`."""
    side, taps, weights = math.isqrt(len(table)), [], []
    for one in inputs:
        assert one.grid
        axes = [_taps(side, tokens * merge, mode, align_corners) for tokens in one.grid[1:]]
        picked = list(zip(axes, patch_positions([one], merge), strict=True))
        taps.append([own[places] for (own, _), places in picked])
        weights.append([own[places] for (_, own), places in picked])
    (rows, columns), (down, across) = (upload(np.concatenate(each, axis=1), table.device) for each in (taps, weights))

    def stretch() -> Tensor:
        wide, total = table.float(), torch.zeros(len(rows), table.shape[1], device=table.device)
        entries, shares = (
            (rows[:, :, None] * side + columns[:, None]).flatten(1),
            (down[:, :, None] * across[:, None]).flatten(1),
        )
        for entry, share in zip(entries.unbind(1), shares.split(1, dim=1), strict=True):
            total += wide.index_select(0, entry).mul_(share)
        return total.to(table.dtype)

    return stretch


@lru_cache(maxsize=1024)
def _taps(side: int, length: int, mode: str, align_corners: bool) -> tuple[Array, Array]:
    """Returns which of an axis's entries torch's interpolation mixes at each place, and their weights."""
    each = functional.interpolate(
        torch.eye(side)[None, :, :, None], (length, 1), mode=mode, align_corners=align_corners
    )
    weights = each[0, :, :, 0].T.numpy()
    taps = np.argsort(-abs(weights), axis=1, kind="stable")[:, : 4 if mode == "bicubic" else 2]
    return taps, np.take_along_axis(weights, taps, axis=1)
