"""Counts a fused decoder's work, which `vlm bench` sets against the hardware's ceilings."""

import torch

from vlm.devices.kernels import Kernels
from vlm.devices.layers import DeltaRule, SelfAttention, blocks_of
from vlm.models.batch import Batch
from vlm.models.native.decoder import Decoder


class Meter:
    """Adds each step's arithmetic and memory traffic to `kernels.work`."""

    def __init__(self, decoder: Decoder, kernels: Kernels, stored: torch.dtype, stored_bits: int | None) -> None:
        self._work, blocks = kernels.work, [block for _, block in blocks_of(decoder.outline.layers)]
        self._all_experts, self._chosen_experts = decoder.expert_weights()
        self._dense_weights = decoder.weight_counts().quantisable - self._all_experts
        self._head_weights = decoder.config.vocab_size * decoder.config.hidden_size
        # By window: the operations for one query with one key, and the bytes of one token.
        self._attention: dict[int | None, tuple[int, int]] = {}
        for block in blocks:
            if isinstance(block, SelfAttention):
                (operations, size), heads = self._attention.get(block.window, (0, 0)), block.heads
                token_bytes = kernels.block_bytes(heads, 16) // 16
                self._attention[block.window] = operations + 4 * heads.query * heads.size, size + token_bytes
        self._state_bytes = sum(kernels.state_bytes(block.heads) for block in blocks if isinstance(block, DeltaRule))
        unchanged, bits = kernels.decoder_weight_bytes(stored), stored_bits or kernels.bits
        self._weight_bytes = bits / 8 if bits else unchanged
        self._head_bytes = self._head_weights * (kernels.head_bits / 8 if kernels.head_bits else unchanged)

    def count(self, batch: Batch) -> None:
        work, tokens = self._work, batch.entries[-1].rows.stop
        # As if tokens picked their experts at random.
        experts = self._all_experts and self._all_experts * (
            1 - (1 - self._chosen_experts / self._all_experts) ** tokens
        )
        work.bytes_read += int((self._dense_weights + experts) * self._weight_bytes + self._head_bytes)
        work.bytes_read += self._state_bytes * len(batch.entries)
        work.operations += 2 * tokens * (self._dense_weights + self._chosen_experts + self._state_bytes * 3 // 4)
        bounds = [(entry.span.start, entry.span.end, len(entry.token_ids)) for entry in batch.entries]
        work.operations += 2 * sum([end + 1 - known for _, end, known in bounds if end >= known]) * self._head_weights
        for window, (operations, token_bytes) in self._attention.items():
            if window:
                pairs = sum([(end - start) * min(2 * window, start + end + 1) for start, end, _ in bounds])
                keys = sum([min(end, window + end - start) for start, end, _ in bounds])
            else:
                pairs = sum([(end - start) * (start + end + 1) for start, end, _ in bounds])
                keys = sum([end for _, end, _ in bounds])
            work.operations += operations * pairs // 2
            work.bytes_read += token_bytes * keys
