"""Ascend's fused attention: one operation for everything on the A2 and later, and one for the 310P's decodes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.batch import ForwardBatch, Indices
from vlm.devices.batched import BatchedAttention
from vlm.devices.graphs import bucket
from vlm.devices.npu.operations import ops
from vlm.devices.paged import Attention, LayerCache
from vlm.devices.reference import PackedAttention
from vlm.devices.transfer import frozen, on_host, upload

Lengths = Callable[[], dict[str, Any]]  # the operation takes them from the host, even in a graph
HEAD_SIZES = (64, 128, 192, 256)  # older CANN refuses the last, which the start-up check then finds
BLOCK_SIZES = (128, 256, 384, 512)
_MOST_SEQUENCES, _MOST_SEQUENCES_310P = 4096, 256
_UNMASKED, _CAUSAL, _BAND = 0, 3, 4  # sparse modes; the last two align at the bottom right, as a cached prefix needs


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """One fixed mask serves every length. True means hidden."""
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    attend = ops().npu_fused_infer_attention_score
    return attend(q.contiguous(), k, v, input_layout="TND", num_heads=q.shape[1], **options)[0]  # type: ignore[no-any-return]


def _calls(lengths: Indices, block_size: int, pool: int, most: int) -> Iterator[slice]:
    """Groups the sequences. A call's tables must not add up to more than the pool, even where they share blocks."""
    first, totals = 0, np.append(0, (-(-lengths // block_size)).cumsum())
    while first < len(lengths):
        end = max(first + 1, min(first + most, int(totals.searchsorted(totals[first] + pool, "right")) - 1))
        yield slice(first, end)
        first = end


class FusedAttention(Attention):
    """Paged attention for one step, on the fused operation of the A2 and later."""

    def __init__(self, batch: ForwardBatch, block_size: int, device: torch.device) -> None:
        super().__init__(batch, block_size, device)
        # Its one fixed mask cannot let an image's tokens see each other.
        self._both_ways = None if batch.visible_ends is None else BatchedAttention(batch, block_size, device)
        self._calls: list[tuple[slice, slice, Lengths]] = []
        self._one_call = self._call(slice(0, len(batch.rows)))  # which is all that a graph holds

    def __call__(self, q: Tensor, cache: LayerCache, tables: Tensor, scale: float, window: int | None) -> Tensor:
        if self._both_ways:
            return self._both_ways(q, cache, tables, scale, window)
        keys, values = cache.keys, cache.values
        # A decode needs no mask, but the masked call is the form that is known to survive recording.
        options: dict[str, Any] = {"num_key_value_heads": keys.shape[2], "scale": scale, "sparse_mode": _CAUSAL}
        options |= {"block_size": self._block_size, "atten_mask": _causal_mask(q.device)}
        if window:
            options |= {"sparse_mode": _BAND, "pre_tokens": window - 1, "next_tokens": 0}
        if not self._calls:
            groups = list(_calls(self._batch.ends, self._block_size, len(keys), _MOST_SEQUENCES))
            self._calls = list(map(self._call, groups)) if groups[1:] else [self._one_call]
        # A 4-D cache would be read as [blocks, heads, block size, size].
        k, v = keys.flatten(2), values.flatten(2)
        outputs = [
            _fused_attention(q[tokens], k, v, block_table=tables[sequences], **lengths(), **options)
            for sequences, tokens, lengths in self._calls
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @staticmethod
    def is_one_call(batch: ForwardBatch, block_size: int, blocks: int) -> bool:
        return batch.visible_ends is None and bool((-(-batch.ends // block_size)).sum() <= blocks)

    def _call(self, sequences: slice) -> tuple[slice, slice, Lengths]:
        offsets = self._batch.offsets[sequences.start : sequences.stop + 1]
        lengths = {
            "actual_seq_lengths": (offsets[1:] - offsets[0]).tolist(),
            "actual_seq_lengths_kv": self._batch.ends[sequences].tolist(),  # each its own, unlike the line above
        }
        return sequences, slice(int(offsets[0]), int(offsets[-1])), on_host(lengths)


class IncrementalAttention(BatchedAttention):
    """Paged attention for one step on the 310P: decodes on its own operation, and prompts through SDPA."""

    def __init__(self, batch: ForwardBatch, block_size: int, device: torch.device) -> None:
        super().__init__(batch, block_size, device)
        self._calls_by_kernel: list[tuple[slice, list[int]]] = []
        if len(self._decodes) and len(self._prompts):
            self._sequences, self._tokens = upload(self._decodes, device), upload(batch.offsets[self._decodes], device)

    def __call__(self, q: Tensor, cache: LayerCache, tables: Tensor, scale: float, window: int | None) -> Tensor:
        if window or not len(self._decodes):  # the operation has no window
            return super().__call__(q, cache, tables, scale, window)
        if not len(self._prompts):
            return self._decode(q, cache, tables, scale)
        out = q.new_empty(q.shape)
        self._by_sdpa(self._prompts, q, cache, scale, window, out)
        q, tables = q.index_select(0, self._tokens), tables.index_select(0, self._sequences)
        return out.index_copy_(0, self._tokens, self._decode(q, cache, tables, scale))

    def _decode(self, q: Tensor, cache: LayerCache, tables: Tensor, scale: float) -> Tensor:
        keys, values = cache.keys, cache.values
        if not self._calls_by_kernel:
            lengths = self._batch.ends[self._decodes]
            groups = _calls(lengths, self._block_size, len(keys), _MOST_SEQUENCES_310P)
            self._calls_by_kernel = [(some, lengths[some].tolist()) for some in groups]
        queries, k, v = q.contiguous().flatten(1)[:, None], keys.flatten(2), values.flatten(2)
        options = {"num_heads": q.shape[1], "num_key_value_heads": keys.shape[2], "block_size": self._block_size}
        attend = partial(ops().npu_incre_flash_attention, scale_value=scale, **options)
        outputs = [
            attend(queries[some], k, v, block_table=tables[some], actual_seq_lengths=lengths)
            for some, lengths in self._calls_by_kernel
        ]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).view(q.shape)


class FusedWithin(PackedAttention):
    """A tower's attention on the fused operation."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        super().__init__(lengths, device)
        self._calls: list[tuple[slice, Lengths]] = []
        for first in range(0, len(lengths), _MOST_SEQUENCES):
            own = list(lengths[first : first + _MOST_SEQUENCES])
            # A graph keeps the number of runs, so empty ones round it up.
            ends = list(accumulate(own + [0] * (frozen(max(8, bucket(len(own), 1))) - len(own))))
            start = self._calls[-1][0].stop if self._calls else 0
            rows = slice(start, start + frozen(ends[-1]))
            self._calls.append((rows, on_host({"actual_seq_lengths": ends, "actual_seq_lengths_kv": ends})))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        size, options = q.shape[2], {"num_key_value_heads": k.shape[1], "scale": scale, "sparse_mode": _UNMASKED}
        # Zeros change neither the scores nor the values.
        padding = next(known for known in HEAD_SIZES if known >= size) - size
        q, k, v = ((functional.pad(x, (0, padding)) if padding else x).contiguous() for x in (q, k, v))
        outputs = [_fused_attention(q[rows], k[rows], v[rows], **ends(), **options) for rows, ends in self._calls]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[..., :size]
