"""transformers' own vision tower, with its matrix products and attention moved onto the device's kernels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from vlm.devices.kernels import Kernels
from vlm.devices.layers import Activation, Linear
from vlm.devices.transfer import upload
from vlm.models.batch import DEEPSTACK, EMBEDDINGS, Features
from vlm.models.checkpoint import Checkpoint
from vlm.models.prepared import ImageUnit
from vlm.models.routes import Vision

_ATTENTION = "vlm_flash_vision"  # by that word, towers hand over all their windows in one call
_FUSABLE: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
}


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: None,
    scaling: float,
    cu_seq_lens_q: Any = None,
    **_: Any,
) -> Any:
    assert attention_mask is None, "units are encoded alone, so nothing is padded"
    images, heads, tokens, size = q.shape
    if cu_seq_lens_q is not None and not hasattr(cu_seq_lens_q, "vlm_lengths"):
        # Every layer gets the same tensor, and reading it waits for the device.
        cu_seq_lens_q.vlm_lengths = tuple(end - start for start, end in pairwise(cu_seq_lens_q.tolist()) if end > start)
    lengths = (tokens,) * images if cu_seq_lens_q is None else cu_seq_lens_q.vlm_lengths
    module.vlm_kernels.work.operations += 4 * heads * size * sum(length**2 for length in lengths)
    packed = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    return module.vlm_kernels.vision_attention(*packed, lengths, scaling).unflatten(0, (images, tokens)), None


AttentionInterface.register(_ATTENTION, _attend)


class Projection(nn.Module):
    def __init__(
        self, linear: Linear, kernels: Kernels, activation: Activation | None = None, weights: int = 0
    ) -> None:
        super().__init__()
        self._linear, self._activation, self._work, self._weights = linear, activation, kernels.work, weights
        self.weight = torch.empty(0, dtype=kernels.dtype).to(kernels.device)  # models read its dtype and device

    def forward(self, x: Tensor) -> Tensor:
        self._work.operations += 2 * self._weights * x.shape[:-1].numel()
        return self._linear(x.to(self.weight.dtype), self._activation)


class PatchProjection(nn.Module):
    """A convolution whose stride is its kernel, as the linear layer that it is. Conv3d is slow or missing on NPUs."""

    def __init__(self, linear: Linear, kernel: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        self._linear, self._kernel = linear, kernel
        self.weight = torch.empty(0, dtype=dtype)  # towers read its dtype

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] == self._kernel:
            return self._linear(x.flatten(1)).view(len(x), -1, *[1] * len(self._kernel))
        for axis, size in enumerate(self._kernel, start=2):
            x = x.unfold(axis, size, size)
        axes = len(self._kernel)
        return self._linear(x.movedim(1, 1 + axes).flatten(1 + axes)).movedim(-1, 1)


def _load(module: Any, checkpoint: Checkpoint, kernels: Kernels) -> nn.Module:
    """Fill an empty module with weights, or return the one to take its place."""

    def projection(*layers: nn.Module, activation: Activation | None = None) -> Projection:
        weight, bias = checkpoint.stacked(*layers)
        return Projection(kernels.linear(weight, bias, gated=len(layers) == 2), kernels, activation, weight.numel())

    if isinstance(module, nn.Linear):
        return projection(module)
    if isinstance(module, nn.Conv2d | nn.Conv3d) and module.stride == module.kernel_size:
        return PatchProjection(kernels.linear(*checkpoint.stacked(module)), module.kernel_size, kernels.dtype)
    children = dict(module.named_children())
    activation = next(
        (_FUSABLE[name] for child in children.values() if (name := type(child).__name__) in _FUSABLE), None
    )
    for *first, last in (("fc1", "fc2"), ("gate_proj", "up_proj", "down_proj")):
        if activation and len(children) == len(first) + 2 and all(name in children for name in (*first, last)):
            inner = projection(*(children[name] for name in first), activation=activation)
            return nn.Sequential(inner, projection(children[last]))
    if hasattr(module, "inv_freq"):
        return type(module)(module.config).to(kernels.device)  # type: ignore[no-any-return]
    for name, _ in list(module.named_parameters(recurse=False)):
        setattr(module, name, nn.Parameter(kernels.place(checkpoint.tensor(module, name)), requires_grad=False))
    for name, child in children.items():
        setattr(module, name, _load(child, checkpoint, kernels))
    module.vlm_kernels = kernels
    return module  # type: ignore[no-any-return]


def _encoder(skeleton: Any, vision: Vision | None) -> Any:
    return skeleton.model.vision_model if vision == "tiles" else skeleton.model.visual


def vision_head_size(skeleton: Any, vision: Vision | None) -> int | None:
    modules = _encoder(skeleton, vision).modules() if vision in ("tiles", "grid") else ()
    return next((int(module.head_dim) for module in modules if hasattr(module, "head_dim")), None)


class Tower:
    def __init__(self, skeleton: Any, vision: Vision, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self._kernels = kernels
        body, encoder = skeleton.model, _encoder(skeleton, vision)
        encoder.config._attn_implementation = _ATTENTION
        self._merge = getattr(encoder, "spatial_merge_size", 1)
        self._encoder = _load(encoder, checkpoint, kernels)
        self._connector = _load(body.connector, checkpoint, kernels) if vision == "tiles" else None

    def encode(self, units: Sequence[ImageUnit]) -> list[Features]:
        """In one pass, whichever requests they belong to. Attention keeps each to itself."""
        deeper: Features = {}
        inputs = np.concatenate([unit.tower_input() for unit in units])
        pixels, tokens = upload(inputs, self._kernels.device).to(self._kernels.dtype), [unit.tokens for unit in units]
        if self._connector:
            features: Tensor = self._connector(self._encoder(pixel_values=pixels).last_hidden_state).flatten(0, 1)
        else:
            grids = [[1, *(size * self._merge for size in unit.grid or ())] for unit in units]
            encoded = self._encoder(pixels.flatten(1), grid_thw=torch.tensor(grids, device=pixels.device))
            features = encoded.pooler_output
            if layers := getattr(encoded, "deepstack_features", None):
                deeper[DEEPSTACK] = torch.stack(layers, dim=1)
        if len(features) != sum(tokens):
            raise ValueError(f"the vision tower gave {len(features)} rows where the processor placed {sum(tokens)}")
        # Copies, so that the cache can free each on its own.
        parts = {name: rows.split(tokens) for name, rows in {EMBEDDINGS: features, **deeper}.items()}
        return [{name: rows[index].clone() for name, rows in parts.items()} for index in range(len(units))]
