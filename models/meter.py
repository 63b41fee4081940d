"""Counts a fused decoder's work, which `vlm bench` sets against the hardware's ceilings."""

from typing import Any

from vlm.devices.kernels import Kernels
from vlm.devices.layers import Heads
from vlm.models.batch import Batch


class Meter:
    def __init__(self, skeleton: Any, kernels: Kernels, heads: Heads, cached_token_bytes: int) -> None:
        layers = skeleton.get_decoder().layers
        self._work, self._cached_token_bytes = kernels.work, cached_token_bytes
        self._layer_weights = sum(weight.numel() for weight in layers.parameters() if weight.ndim == 2)
        self._head_weights = skeleton.get_output_embeddings().weight.numel()
        self._pair_operations = 4 * len(layers) * heads.query * heads.size  # of one query with one key
        sizes = ((self._layer_weights, kernels.bits), (self._head_weights, kernels.head_bits))
        unchanged = kernels.decoder_weight_bytes(skeleton.dtype)
        self._weight_bytes = int(sum(weights * (bits / 8 if bits else unchanged) for weights, bits in sizes))

    def count(self, batch: Batch) -> None:
        work = self._work
        work.bytes_read += self._weight_bytes
        for member in batch.members:
            span = member.span
            scored = max(0, span.end + 1 - len(member.token_ids))
            work.operations += 2 * (len(span) * self._layer_weights + scored * self._head_weights)
            work.operations += self._pair_operations * len(span) * (span.start + span.end + 1) // 2
            work.bytes_read += self._cached_token_bytes * span.end
