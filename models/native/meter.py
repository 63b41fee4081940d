"""Counts a fused decoder's work, which `vlm bench` sets against the hardware's ceilings."""

import torch

from vlm.devices.kernels import Kernels
from vlm.models.batch import Batch
from vlm.models.native.decoder import Decoder


class Meter:
    """Adds each step's arithmetic and memory traffic to `kernels.work`."""

    def __init__(self, decoder: Decoder, kernels: Kernels, stored: torch.dtype) -> None:
        config, layers = decoder.config, decoder.config.num_hidden_layers
        self._work, self._cached_token_bytes = kernels.work, layers * kernels.block_bytes(config.heads, 16) // 16
        self._layer_weights = decoder.weight_counts().quantisable
        self._head_weights = config.vocab_size * config.hidden_size
        self._pair_operations = 4 * layers * config.heads.query * config.heads.size  # of one query with one key
        sizes = ((self._layer_weights, kernels.bits), (self._head_weights, kernels.head_bits))
        unchanged = kernels.decoder_weight_bytes(stored)
        self._weight_bytes = int(sum(weights * (bits / 8 if bits else unchanged) for weights, bits in sizes))

    def count(self, batch: Batch) -> None:
        work = self._work
        work.bytes_read += self._weight_bytes
        for entry in batch.entries:
            span = entry.span
            scored = max(0, span.end + 1 - len(entry.token_ids))
            work.operations += 2 * (len(span) * self._layer_weights + scored * self._head_weights)
            work.operations += self._pair_operations * len(span) * (span.start + span.end + 1) // 2
            work.bytes_read += self._cached_token_bytes * span.end
