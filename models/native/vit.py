"""The blocks of vision towers. Tokens are packed: one row for each patch, image after image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.kernels import Kernels
from vlm.devices.layers import Activation, Norm, Rotation
from vlm.devices.transfer import upload
from vlm.models.batch import Features
from vlm.models.native.weights import Projection
from vlm.models.prepared import Array, EncoderInput


class Tower(Protocol):
    """A vision tower with its projector. Its constructor only reads weights, so that it can be surveyed."""

    head_size: int

    def __call__(self, inputs: Sequence[EncoderInput]) -> Features:
        """Returns the features of all the inputs, one after another. No input may affect another's."""


@dataclass(frozen=True)
class VisionLayer:
    """A pre-norm transformer layer whose tokens see each other both ways."""

    heads: int
    attention_norm: Norm
    qkv: Projection
    out: Projection
    mlp_norm: Norm
    up: Projection  # gated or not
    activation: Activation
    down: Projection

    def __call__(self, x: Tensor, lengths: Sequence[int], rotation: Rotation | None = None) -> Tensor:
        """Attends within each run of `lengths` tokens: an image, or a window of one. It may overwrite `x`."""
        kernels = self.qkv.kernels
        q, k, v = self.qkv(x, self.attention_norm).unflatten(-1, (3, self.heads, -1)).unbind(1)
        attended = kernels.vision_attention(q, k, v, lengths, q.shape[-1] ** -0.5, rotation)
        kernels.work.operations += 4 * x.shape[-1] * sum(length**2 for length in lengths)
        x = self.out(attended.flatten(1), residual=x)
        return self.down(self.up(x, self.mlp_norm, self.activation), residual=x)


@dataclass(frozen=True)
class PatchMerger:
    """Turns each square of neighbouring patches into one token of the language model."""

    patches: int  # in a square
    norm: Norm  # as wide as a patch, or as a whole square
    up: Projection
    down: Projection

    def __call__(self, x: Tensor) -> Tensor:
        normed = self.up.kernels.norm(x.reshape(-1, len(self.norm.weight)), self.norm)
        return self.down(functional.gelu(self.up(normed.reshape(len(x) // self.patches, -1))))


def patches(inputs: Sequence[EncoderInput], kernels: Kernels, size: int, merge: int = 1, frames: int = 1) -> Tensor:
    """Uploads 8-bit pixels, cuts them into patches and normalises them. Returns [patches, 3 * frames * size * size].

    A patch is `frames` deep, and the last frame repeats to fill it. Patches come square by square, where a square is
    `merge` patches on a side.
    """
    rows = []
    for one in inputs:
        pixels, (scale, shift) = (upload(one.arrays[name], kernels.device) for name in ("pixels", "normalisation"))
        pixels = torch.cat([pixels, *[pixels[-1:]] * (-len(pixels) % frames)])
        down, across = (length // (size * merge) for length in pixels.shape[1:3])
        pixels = pixels[:, : down * merge * size, : across * merge * size]
        # [time, frame, down, row in square, y, across, column in square, x, channel]
        cut = pixels.reshape(-1, frames, down, merge, size, across, merge, size * 3).permute(0, 2, 5, 3, 6, 1, 4, 7)
        normalised = torch.addcmul(shift, cut.reshape(-1, frames * size * size, 3).float(), scale)
        rows.append(normalised.to(kernels.dtype).transpose(1, 2).flatten(1))
    return torch.cat(rows)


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
