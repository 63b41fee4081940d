"""The fused route: a native decoder, under a native tower or one of transformers'."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm.devices.kernels import Kernels
from vlm.devices.layers import CacheSpec, PoolShape
from vlm.devices.ranks import Ranks
from vlm.devices.stack import LayerStack
from vlm.devices.transfer import upload
from vlm.models.batch import Batch, Features, Model
from vlm.models.native.decoder import Decoder, DecoderEnds
from vlm.models.native.meter import Meter
from vlm.models.native.rotary import RotaryEmbedding, frequencies
from vlm.models.native.weights import Weights
from vlm.models.prepared import EncoderInput

Encoder = Callable[[Sequence[EncoderInput]], list[Features]]


@dataclass(frozen=True)
class _Output:
    hidden: Tensor
    kernels: Kernels
    ends: DecoderEnds

    def logits(self, rows: Sequence[int]) -> Tensor:
        hidden = self.hidden
        wanted = hidden if len(rows) == len(hidden) else hidden.index_select(0, upload(rows, hidden.device))
        return self.kernels.project(self.ends.head, wanted, self.ends.norm).float()

    def states(self, rows: slice) -> Tensor:
        return self.kernels.norm(self.hidden[rows], self.ends.norm)


class NativeModel(Model):
    """Embeds a batch, puts its image features in place, and runs the decoder's layers on it."""

    route = "fused"
    _stack: LayerStack

    def __init__(self, decoder: Decoder, weights: Weights, ranks: Ranks, stored_dtype: str | None) -> None:
        self.kernels = kernels = weights.kernels
        # The largest tensors come first, while there is most room for their passing copies.
        self.ends = decoder.load_ends(weights)
        self._layers = decoder.load_layers(weights, ranks)
        self._rotary = RotaryEmbedding(*frequencies(decoder.config), decoder.config.rope_axes(), kernels)
        self._meter = Meter(decoder, kernels, getattr(torch, stored_dtype or "float32"))
        self._encoder: Encoder | None = None

    def attach_tower(self, encoder: Encoder, inputs_at_once: int = 1, deferred_bytes: int = 0) -> None:
        self._encoder, self.inputs_at_once, self.deferred_bytes = encoder, inputs_at_once, deferred_bytes

    def cache_specs(self, block_size: int) -> list[CacheSpec]:
        return self._layers.cache_specs(block_size)

    def allocate_cache(self, pool: PoolShape) -> None:
        self._stack = self._layers.ranks.lead(self._layers.stack(pool))

    def encode(self, inputs: Sequence[EncoderInput]) -> list[Features]:
        assert self._encoder, "a text model's prompts have no encoder inputs"
        return self._encoder(inputs)

    def forward(self, batch: Batch) -> _Output:
        self._meter.count(batch)
        hidden = self.ends.embedding.rows(upload(batch.token_ids(), self.kernels.device))
        deepstack = batch.place_images(hidden)
        cos, sin = self._rotary(batch.positions(self._rotary.has_axes).reshape(-1, len(hidden)))
        hidden = self._stack(hidden, cos, sin, batch.spans, deepstack)
        return _Output(hidden, self.kernels, self.ends)
