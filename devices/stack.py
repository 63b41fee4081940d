"""Every decoder layer, over torch tensors and whichever operations the device has chosen."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.batched import bucket
from vlm.devices.graphs import DecodeGraphs, padded_spans
from vlm.devices.layers import DecoderLayer, Heads, PoolShape
from vlm.devices.operations import Operations
from vlm.devices.paged import Attention, LayerCache, new_slots
from vlm.devices.transfer import upload

# Sums a tensor over the ranks of a split model, in place.
Reduce = Callable[[Tensor], None]


class LayerStack(Protocol):
    """Runs every decoder layer on a batch, and owns the KV cache."""

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, spans: Sequence[Span], additions: Tensor | None = None
    ) -> Tensor:
        """hidden is [tokens, width], and may be overwritten. The angles are [tokens, head size].

        additions is [layers, tokens, width], each added after one of the first layers.
        """


class TensorStack:
    """Runs every decoder layer on a batch, operation by operation, and owns the KV cache."""

    def __init__(
        self,
        layers: Sequence[DecoderLayer],
        heads: Heads,
        pool: PoolShape,
        operations: Operations,
        reduce: Reduce | None = None,
        grow_cache: bool = False,
        few_shapes: bool = False,
    ) -> None:
        self._layers, self._heads, self._pool, self._operations = layers, heads, pool, operations
        self._reduce, self._few_shapes = reduce, few_shapes
        like = layers[0].attention_norm.weight
        self._caches = [LayerCache(pool, heads.kv, heads.size, like.dtype, like.device, grow_cache) for _ in layers]
        self._graphs: DecodeGraphs | None = None

    def record_graphs(self) -> None:
        if self._operations.graphs:
            like = self._layers[0].attention_norm.weight
            self._graphs = DecodeGraphs(self._run, self._operations, self._pool, like, self._heads.size)

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, spans: Sequence[Span], additions: Tensor | None = None
    ) -> Tensor:
        tokens, block_size = len(hidden), self._pool.block_size
        if self._graphs and additions is None and tokens == len(spans) <= self._graphs.largest:
            return self._graphs.replay(hidden, cos, sin, spans)
        if self._few_shapes and (size := bucket(tokens, per_doubling=4)) > tokens:
            rows = torch.arange(size, device=hidden.device).clamp(max=tokens - 1)
            hidden, cos, sin = (x.index_select(0, rows) for x in (hidden, cos, sin))
            additions = None if additions is None else additions.index_select(1, rows)
            spans = padded_spans(spans, size - tokens)
        slots = new_slots(spans, block_size)
        needed = int(slots.max()) // block_size + 1
        for cache in self._caches:
            cache.reserve(needed)
        attention = self._operations.attention(spans, block_size, hidden.device)
        return self._run(hidden, cos, sin, upload(slots, hidden.device), attention, additions)[:tokens]

    def _run(
        self,
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
        slots: Tensor,
        attention: Attention,
        additions: Tensor | None = None,
    ) -> Tensor:
        operations, heads = self._operations, self._heads
        residual = None
        for index, (layer, cache) in enumerate(zip(self._layers, self._caches, strict=True)):
            hidden, residual = operations.norm(hidden, residual, layer.attention_norm)
            qk, v = layer.qkv(hidden).unflatten(-1, (-1, heads.size)).split([heads.query + heads.kv, heads.kv], dim=1)
            if layer.q_norm and layer.k_norm:
                pairs = zip(qk.split([heads.query, heads.kv], dim=1), (layer.q_norm, layer.k_norm), strict=True)
                qk = torch.cat([operations.norm(x, None, norm)[0] for x, norm in pairs], dim=1)
            q, k = operations.rotary(qk, cos, sin).split([heads.query, heads.kv], dim=1)
            operations.kv_write(k, v, cache.keys, cache.values, slots)
            attended = attention(q, cache.keys, cache.values, heads.size**-0.5, layer.window)
            hidden, residual = operations.norm(self._summed(layer.out(attended.flatten(1))), residual, layer.mlp_norm)
            hidden = self._summed(layer.down(layer.gate_up(hidden, "silu")))
            if additions is not None and index < len(additions):
                hidden = hidden + additions[index]
        assert residual is not None
        return hidden + residual

    def _summed(self, part: Tensor) -> Tensor:
        if self._reduce:
            self._reduce(part)
        return part
