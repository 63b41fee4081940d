"""Ascend's fused attention: one operation for everything on the A2 and later, and one for the 310P's decodes."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlm.core.plan import Span
from vlm.devices.batched import BatchedAttention
from vlm.devices.npu.operations import ops
from vlm.devices.paged import Indices, joined_tables
from vlm.devices.transfer import overwrite, upload

HEAD_SIZES = (64, 128, 192, 256)  # older CANN refuses the last, which the start-up check then finds
BLOCK_SIZES = (128, 256, 384, 512)
_MOST_SEQUENCES, _MOST_SEQUENCES_310P = 4096, 256
_UNMASKED, _CAUSAL, _BAND = 0, 3, 4  # sparse modes; the last two align at the bottom right, as a cached prefix needs


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """One fixed mask serves every length. True means hidden."""
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    attend = ops().npu_fused_infer_attention_score
    return attend(q.contiguous(), k, v, input_layout="TND", num_heads=q.shape[1], **options)[0]  # type: ignore[no-any-return]


def _block_table(spans: Sequence[Span]) -> Indices:
    (joined, starts), lengths = joined_tables(spans), np.array([len(span.blocks) for span in spans])
    table = np.zeros((len(starts), lengths.max()), np.int32)
    table[np.arange(table.shape[1]) < lengths[:, None]] = joined
    return table


def _calls(spans: Sequence[Span], block_size: int, pool: int, most: int) -> Iterator[slice]:
    """Groups the sequences. A call's tables must not add up to more than the pool, even where they share blocks."""
    first = blocks = 0
    for index, span in enumerate(spans):
        own = -(-span.end // block_size)
        if index > first and (blocks + own > pool or index - first == most):
            yield slice(first, index)
            first, blocks = index, 0
        blocks += own
    yield slice(first, len(spans))


class FusedAttention:
    """Paged attention for one step, on the fused operation of the A2 and later."""

    counts_shared_blocks = True

    def __init__(self, spans: Sequence[Span], block_size: int, device: torch.device) -> None:
        # Its one fixed mask cannot let an image's tokens see each other.
        self._both_ways = BatchedAttention(spans, block_size, device) if any(span.ahead for span in spans) else None
        self._spans, self._block_size, self._table = spans, block_size, upload(_block_table(spans), device)
        self._rows = list(accumulate(map(len, spans), initial=0))
        self._is_masked = self._rows[-1] > len(spans)
        self._calls: list[tuple[slice, dict[str, Any]]] = []

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        if self._both_ways:
            return self._both_ways(q, keys, values, scale, window)
        options: dict[str, Any] = {"num_key_value_heads": keys.shape[2], "scale": scale, "sparse_mode": _UNMASKED}
        if window or self._is_masked:
            options |= {"sparse_mode": _CAUSAL, "atten_mask": _causal_mask(q.device)}
        if window:
            options |= {"sparse_mode": _BAND, "pre_tokens": window - 1, "next_tokens": 0}
        if not self._calls:
            self._calls = list(map(self._call, _calls(self._spans, self._block_size, len(keys), _MOST_SEQUENCES)))
        # A 4-D cache would be read as [blocks, heads, block size, size].
        k, v = keys.flatten(2), values.flatten(2)
        outputs = [_fused_attention(q[rows], k, v, **own, **options) for rows, own in self._calls]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def make_room(self, context: int) -> None:
        """Widens the table to hold any later step's, before a graph records this decode step."""
        self._table = functional.pad(self._table, (0, -(-context // self._block_size) - self._table.shape[1]))
        self._is_masked = True  # the form of call that is known to survive recording

    def refill(self, spans: Sequence[Span]) -> None:
        """The lengths are host values, which the graph's replay changes."""
        table = _block_table(spans)
        overwrite(self._table[:, : table.shape[1]], table)

    def _call(self, some: slice) -> tuple[slice, dict[str, Any]]:
        first, *ends = self._rows[some.start : some.stop + 1]
        return slice(first, ends[-1]), {
            "block_table": self._table[some],
            "block_size": self._block_size,
            "actual_seq_lengths": [end - first for end in ends],
            "actual_seq_lengths_kv": [span.end for span in self._spans[some]],  # each its own, unlike the line above
        }


class IncrementalAttention(BatchedAttention):
    """Paged attention for one step on the 310P: decodes on its own operation, and prompts through SDPA."""

    def __init__(self, spans: Sequence[Span], block_size: int, device: torch.device) -> None:
        super().__init__(spans, block_size, device)
        self._spans = [span for _, span in self._decodes]
        self._calls_by_kernel: list[tuple[slice, list[int]]] = []
        if self._spans:
            self._table = upload(_block_table(self._spans), device)
            self._rows = upload([row for row, _ in self._decodes], device)

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        if window or not self._spans:  # the operation has no window
            return super().__call__(q, keys, values, scale, window)
        if not self._prompts:
            return self._decode(q, keys, values, scale)
        out = q.new_empty(q.shape)
        self._by_sdpa(self._prompts, q, keys, values, scale, window, out)
        return out.index_copy_(0, self._rows, self._decode(q.index_select(0, self._rows), keys, values, scale))

    def _decode(self, q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        if not self._calls_by_kernel:
            groups = _calls(self._spans, self._block_size, len(keys), _MOST_SEQUENCES_310P)
            self._calls_by_kernel = [(some, [span.end for span in self._spans[some]]) for some in groups]
        queries, k, v = q.contiguous().flatten(1)[:, None], keys.flatten(2), values.flatten(2)
        options = {"num_heads": q.shape[1], "num_key_value_heads": keys.shape[2], "block_size": self._block_size}
        outputs = [
            ops().npu_incre_flash_attention(
                queries[some],
                k,
                v,
                block_table=self._table[some],
                actual_seq_lengths=lengths,
                scale_value=scale,
                **options,
            )
            for some, lengths in self._calls_by_kernel
        ]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).view(q.shape)


def attend_within(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float) -> Tensor:
    size = q.shape[2]
    # Zeros change neither the scores nor the values.
    padding = next(known for known in HEAD_SIZES if known >= size) - size
    q, k, v = ((functional.pad(x, (0, padding)) if padding else x).contiguous() for x in (q, k, v))
    outputs, start = [], 0
    for first in range(0, len(lengths), _MOST_SEQUENCES):
        ends = list(accumulate(lengths[first : first + _MOST_SEQUENCES]))
        options = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": ends, "num_key_value_heads": k.shape[1]}
        rows, start = slice(start, start + ends[-1]), start + ends[-1]
        outputs.append(_fused_attention(q[rows], k[rows], v[rows], scale=scale, sparse_mode=_UNMASKED, **options))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[..., :size]
