"""Every decoder layer, over torch tensors and whichever operations the device has chosen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vlm.core.plan import Span
from vlm.devices.batched import bucket
from vlm.devices.delta_rule import StateCache
from vlm.devices.graphs import DecodeGraphs
from vlm.devices.layers import (
    Activation,
    Adapted,
    Block,
    DecoderLayer,
    DeltaRule,
    Experts,
    LayerInput,
    Matrix,
    Mlp,
    Norm,
    PoolShape,
    SelfAttention,
    Sublayer,
    blocks_of,
)
from vlm.devices.operations import Operations
from vlm.devices.paged import LayerCache
from vlm.devices.ranks import Ranks
from vlm.devices.step import LayerStack, Needs, Reduce, StepInputs, StepPlan, View, padded_spans
from vlm.devices.transfer import one_upload


@dataclass(frozen=True)
class _Step:
    inputs: StepInputs
    plan: StepPlan
    reduce: Reduce | None
    by_adapter: Any  # a GroupedProduct, if any row may have an adapter

    def project(self, matrix: Matrix, x: Tensor, activation: Activation | None = None) -> Tensor:
        if not isinstance(matrix, Adapted):
            return matrix(x, activation)
        change = self.by_adapter(self.by_adapter(x, matrix.down), matrix.up) if self.by_adapter else None
        return matrix.base(x, activation, change)

    def summed(self, part: Tensor) -> Tensor:
        if self.reduce:
            self.reduce(part)
        return part


class TensorStack(LayerStack):
    """Runs every decoder layer on a batch, operation by operation, and owns the KV cache and the recurrent states."""

    def __init__(
        self,
        layers: Sequence[DecoderLayer],
        pool: PoolShape,
        operations: Operations,
        ranks: Ranks | None = None,
        grow_cache: bool = False,
        few_shapes: bool = False,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        self._layers, self._pool, self._operations = layers, pool, operations
        self._ranks, self._few_shapes = ranks or Ranks(), few_shapes
        blocks = list(blocks_of(layers))
        self._like = like = next(block.norm.weight for _, block in blocks if block.norm)
        self._views: dict[int, View] = {}
        self._caches: dict[int, LayerCache] = {}
        self._states: dict[int, StateCache] = {}
        for index, block in blocks:
            if isinstance(block, DeltaRule):
                self._states[index] = StateCache(pool.states, block.heads, like.dtype, like.device, grow_cache)
            elif isinstance(block, SelfAttention):
                is_windowed, count = pool.blocks_for(block)
                self._views[index] = View(is_windowed, block.sees_ahead)
                if block.reuses is None:
                    shape = (count, pool.block_size, block.heads.kv, block.heads.size)
                    self._caches[index] = LayerCache(*shape, cache_dtype or like.dtype, like.device, grow_cache)
        adapted = (part for _, block in blocks for part in vars(block).values() if isinstance(part, Adapted))
        adapters = next((len(part.down) for part in adapted), 0)
        self._needs = Needs(frozenset(self._views.values()), bool(self._states), adapters)
        self._graphs: DecodeGraphs | None = None

    def record_graphs(self) -> None:
        if not self._operations.graphs:
            return
        blocks, new = [block for _, block in blocks_of(self._layers)], self._like.new_zeros
        angles = max((max(b.angles) + b.heads.size for b in blocks if isinstance(b, SelfAttention)), default=0)
        own = next((new(1, len(self._layers), b.gate.outputs) for b in blocks if isinstance(b, LayerInput)), None)
        like = StepInputs(new(1, len(self._like)), new(1, angles), new(1, angles), layer_inputs=own)
        sizes = self._pool.sequences, self._fewest_blocks()
        self._graphs = DecodeGraphs(self._run, self._plan, self._operations.graphs, self._ranks, *sizes, like)

    def __call__(self, inputs: StepInputs, spans: Sequence[Span]) -> Tensor:
        with one_upload(self._like.device):
            run = self.prepare(spans, inputs.additions is not None)
        return run(inputs)

    def prepare(self, spans: Sequence[Span], has_additions: bool) -> Callable[[StepInputs], Tensor]:
        tokens = sum([span.end - span.start for span in spans])
        is_decode = self._graphs and not has_additions and tokens == len(spans) <= self._graphs.largest
        if self._graphs and is_decode and self._fits_one_call(padded := self._graphs.padded(spans)):
            return self._graphs.prepare(padded)
        size = bucket(tokens, per_doubling=4) if self._few_shapes else tokens
        plan = self._plan(padded_spans(spans, size - tokens), uses_adapters=any(span.adapter for span in spans))
        for index, cache in self._caches.items():
            cache.reserve(plan.blocks_needed[self._views[index]])
        for states in self._states.values():
            states.reserve(max(max(span.states) for span in spans) + 1)

        def run(inputs: StepInputs) -> Tensor:
            if size > tokens:
                rows = torch.arange(size, device=inputs.hidden.device).clamp(max=tokens - 1)
                inputs = inputs.map(lambda x: x.index_select(0, rows))
            return self._run(inputs, plan, self._ranks.reduce)[:tokens]

        return run

    def _fits_one_call(self, spans: Sequence[Span]) -> bool:
        """Ascend's attention refuses tables that add up to more than the pool, as shared prefixes can."""
        if not getattr(self._operations.attention, "counts_shared_blocks", False):
            return True
        return sum([-(-span.end // self._pool.block_size) for span in spans]) <= self._fewest_blocks()

    def _fewest_blocks(self) -> int:
        return 1 + min(self._pool.blocks, self._pool.window_blocks or self._pool.blocks)

    def _plan(self, spans: Sequence[Span], uses_adapters: bool = True) -> StepPlan:
        needs = self._needs if uses_adapters else replace(self._needs, adapters=0)
        return StepPlan(spans, needs, self._pool, self._operations, self._like.device)

    def _run(self, inputs: StepInputs, plan: StepPlan, reduce: Reduce | None) -> Tensor:
        grouped, additions = self._operations.grouped_product, inputs.additions
        by_adapter = None if plan.adapters is None else grouped(plan.adapters, self._needs.adapters)
        step = _Step(inputs, plan, reduce, by_adapter)
        # The stream is change + residual. The two are added by the norm that follows.
        change, residual = inputs.hidden, None
        for index, layer in enumerate(self._layers):
            for sublayer in layer:
                if norm := sublayer.blocks[0].norm:
                    normed, residual = self._operations.norm(change, residual, norm)
                else:
                    normed = residual = change if residual is None else change + residual
                change = self._sublayer(sublayer, index, normed, residual, step)
                if sublayer.scale != 1:
                    change, residual = (change + residual) * sublayer.scale, None
            if additions is not None and index < additions.shape[1]:
                change = change + additions[:, index]
        return change if residual is None else change + residual

    def _sublayer(self, sublayer: Sublayer, index: int, normed: Tensor, x: Tensor, step: _Step) -> Tensor:
        first = sublayer.blocks[0]
        results = [
            self._block(block, index, normed if block.norm is first.norm else self._norm(x, block.norm), x, step)
            for block in sublayer.blocks
        ]
        if sublayer.block_norms:
            results = [self._norm(step.summed(y), norm) for y, norm in zip(results, sublayer.block_norms, strict=True)]
        total = sum(results[1:], results[0])
        is_whole = sublayer.block_norms or isinstance(first, LayerInput)
        return self._norm(total if is_whole else step.summed(total), sublayer.post_norm)

    def _block(self, block: Block, index: int, normed: Tensor, x: Tensor, step: _Step) -> Tensor:
        match block:
            case SelfAttention():
                return step.project(block.out, self._attention(block, index, step.project(block.qkv, normed), step))
            case DeltaRule():
                return step.project(block.out, self._delta_rule(block, index, normed, step))
            case Mlp():
                y = step.project(block.down, step.project(block.gate_up, normed, block.activation))
                return y * step.project(block.weight, normed).sigmoid() if block.weight else y
            case Experts():
                routed = normed if block.router_norm is block.norm else self._norm(x, block.router_norm)
                return self._experts(block, normed, step.project(block.router, routed))
            case LayerInput():
                assert step.inputs.layer_inputs is not None
                gate = step.project(block.gate, normed, block.activation)
                return step.project(block.out, gate * step.inputs.layer_inputs[:, index])

    def _attention(self, block: SelfAttention, index: int, projected: Tensor, step: _Step) -> Tensor:
        heads, view, rows = block.heads, self._views[index], projected.unflatten(-1, (-1, block.heads.size))
        kv = heads.kv if block.reuses is None else 0
        q, k, v, gate = rows.tensor_split([heads.query, heads.query + kv, heads.query + 2 * kv], dim=1)
        cache = self._caches[index if block.reuses is None else block.reuses]

        def rotated(x: Tensor, column: int) -> Tensor:
            cos, sin = (angles[:, column : column + heads.size] for angles in (step.inputs.cos, step.inputs.sin))
            return self._operations.rotary(x, cos, sin)

        if kv and not block.q_norm and block.angles[0] == block.angles[1]:
            q, k = rotated(rows[:, : heads.query + kv], block.angles[0]).tensor_split([heads.query], dim=1)
        else:
            q = rotated(self._norm(q, block.q_norm), block.angles[0])
            k = rotated(self._norm(k, block.k_norm), block.angles[1]) if kv else k
        if kv:
            self._operations.kv_write(k, self._norm(v, block.v_norm), cache.keys, cache.values, step.plan.slots[view])
        attended: Tensor = step.plan.attention[view](q, cache.keys, cache.values, block.scale, block.window)
        return (attended * gate.sigmoid() if block.is_gated else attended).flatten(1)

    def _delta_rule(self, block: DeltaRule, index: int, normed: Tensor, step: _Step) -> Tensor:
        qkv, gate = step.project(block.qkvz, normed).tensor_split([block.heads.channels], dim=1)
        read = step.plan.recurrence(qkv, step.project(block.rates, normed), block, self._states[index])
        return self._norm(read, block.out_norm).flatten(1) * functional.silu(gate)

    def _experts(self, block: Experts, x: Tensor, logits: Tensor) -> Tensor:
        weights, picks = logits.softmax(-1, dtype=torch.float32).topk(block.chosen)
        if block.normalises:
            weights = weights / weights.sum(-1, keepdim=True)
        if block.scales is not None:
            weights = weights * block.scales[picks]
        grouped: Any = self._operations.grouped_product(picks.flatten(), len(block.down))
        middle = self._operations.activated(grouped(x, block.gate_up), block.activation, gated=True)
        results: Tensor = grouped(middle, block.down).unflatten(0, picks.shape)
        return (weights.to(x.dtype)[:, None] @ results)[:, 0]

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self._operations.norm(x, None, norm)[0] if norm else x
