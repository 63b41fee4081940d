"""The blocks of vision towers. Tokens are packed: one row for each patch, image after image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from vlm.devices.kernels import Kernels
from vlm.devices.layers import Activation, Norm, Rotation
from vlm.devices.linear import PlainLinear, with_padding
from vlm.devices.reference import PackedAttention
from vlm.models.loading.configs import Unsupported
from vlm.models.model import Features
from vlm.models.native.patches import frame_lengths, patch_positions
from vlm.models.native.rotary import RotaryEmbedding
from vlm.models.native.weights import Projection
from vlm.models.prepared import EncoderInput


class Tower(Protocol):
    """A vision tower with its projector. Its constructor only reads weights, so that it can be traced."""

    head_size: int

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        """Uploads what the inputs need, and computes nothing. The result returns their features, one after another.

        No input may affect another's. A graph may hold the result, so that must follow only the uploads' shapes.
        """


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
    qk_norms: tuple[Norm, Norm] | None = None  # as wide as a head, or as all of them
    scales: tuple[Tensor, Tensor] | None = None  # on the results of the attention and of the MLP

    def __call__(self, x: Tensor, runs: PackedAttention, rotation: Rotation | None = None) -> Tensor:
        """Attends within each run of tokens: an image, or a window of one. It may overwrite `x`."""
        kernels = self.qkv.kernels
        q, k, v = self.qkv(x, self.attention_norm).unflatten(-1, (3, self.heads, -1)).unbind(1)
        if self.qk_norms:
            q, k = (normed(kernels, rows, norm) for rows, norm in zip((q, k), self.qk_norms, strict=True))
        attended = attend(kernels, q, k, v, runs, q.shape[-1] ** -0.5, rotation)
        if self.scales:
            x = x.addcmul_(self.out(attended), self.scales[0])
            return x.addcmul_(self.down(self.up(x, self.mlp_norm, self.activation)), self.scales[1])
        x = self.out(attended, residual=x)
        return self.down(self.up(x, self.mlp_norm, self.activation), residual=x)


def aligned(up: Projection, down: Projection) -> tuple[Projection, Projection]:
    """Widens an MLP with zeros, if its width would keep a card's matrix units from their fastest kernels."""
    first, second = up.linear, down.linear
    if up.low_rank or down.low_rank or not (isinstance(first, PlainLinear) and isinstance(second, PlainLinear)):
        return up, down
    first, second = with_padding(first, second)
    return replace(up, linear=first), replace(down, linear=second)


def attend(
    kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, runs: PackedAttention, scale: float, rotation: Rotation | None
) -> Tensor:
    """Takes [tokens, heads, size], and returns [tokens, heads * size]."""
    kernels.work.operations += 4 * q[0].numel() * sum(length**2 for length in runs.lengths)
    return kernels.attend_images(q, k, v, runs, scale, rotation).flatten(1)


def grid_attention(
    inputs: Sequence[EncoderInput], merge: int, rotary: RotaryEmbedding, kernels: Kernels
) -> tuple[PackedAttention, Callable[[], Rotation]]:
    """Uploads the attention within each frame, and the rotation by each patch's row and column."""
    runs = kernels.vision_attention(frame_lengths(inputs, merge), kernels.device)
    return runs, rotary.prepare(patch_positions(inputs, merge))


def normed(kernels: Kernels, x: Tensor, norm: Norm) -> Tensor:
    """Applies a norm to each run of values that is as long as its weight."""
    return kernels.normalise(x.reshape(-1, len(norm.weight)), norm).view(x.shape)


@dataclass(frozen=True)
class PatchMerger:
    """Turns each square of neighbouring patches into one token of the language model."""

    patches: int  # in a square
    norm: Norm  # as wide as a patch, or as a whole square
    up: Projection
    down: Projection
    activation: Activation = "gelu"

    def __call__(self, x: Tensor) -> Tensor:
        squares = x.reshape(len(x) // self.patches, -1)
        return self.down(self.up(normed(self.up.kernels, squares, self.norm), activation=self.activation))


def by_square(x: Tensor, side: int, merge: int) -> Tensor:
    """Regroups the patches of square tiles, `side` to a row, as [squares, patches in a square, width]."""
    rows = x.reshape(-1, merge, side // merge, merge * x.shape[-1])
    return rows.transpose(1, 2).reshape(-1, merge**2, x.shape[-1])


def states_at(
    layers: Sequence[VisionLayer],
    x: Tensor,
    depths: Sequence[int],
    runs: PackedAttention,
    rotation: Rotation | None = None,
) -> Tensor:
    """Runs the layers, and returns the states after each of `depths` many, side by side."""
    kept = {}
    for depth, layer in enumerate(layers):
        if depth in depths:
            kept[depth] = x.clone()
        x = layer(x, runs, rotation)
    return torch.cat([kept.get(depth, x) for depth in depths], dim=1) if kept or len(depths) > 1 else x


def feature_depths(chosen: int | Sequence[int], layers: int) -> list[int]:
    """Reads vision_feature_layer, which indexes the embeddings and then each layer's output."""
    indices = [chosen] if isinstance(chosen, int) else chosen
    if not indices or not all(-layers - 1 <= index <= layers for index in indices):
        raise Unsupported("its vision_feature_layer is out of range")
    return [index % (layers + 1) for index in indices]
