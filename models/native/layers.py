"""A decoder's layers, from top to bottom, over whichever kernels the device has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from vlm.devices.batch import ForwardBatch
from vlm.devices.delta_rule import Recurrence, StateCache
from vlm.devices.graphs import bucket
from vlm.devices.kernels import Kernels
from vlm.devices.layers import (
    Activation,
    Adapted,
    Block,
    DecoderLayer,
    DeltaRule,
    Experts,
    LayerInput,
    LayerStack,
    Matrix,
    Mlp,
    Norm,
    PoolShape,
    Reduce,
    SelfAttention,
    StepInputs,
    Sublayer,
    adapter_count,
    blocks_of,
)
from vlm.devices.linear import ScaledLinear, TensorLinear
from vlm.devices.matmul import GroupedMatmul
from vlm.devices.paged import Attention, BlockTable, LayerCache
from vlm.devices.transfer import upload


def layer_stack(
    kernels: Kernels, layers: Sequence[DecoderLayer], pool: PoolShape, reduce: Reduce | None = None
) -> LayerStack:
    """Builds the layers' KV cache, and what runs them. With `reduce`, they are one rank's share."""
    return kernels.compile(layers, pool, reduce) or Layers(kernels, layers, pool, reduce)


@dataclass(frozen=True)
class _Step:
    """What all the layers share in one step. Windowed layers may have a pool, and so slots and tables, of their own."""

    inputs: StepInputs
    slots: dict[bool, Tensor]
    tables: dict[bool, Tensor]
    attention: dict[tuple[bool, bool], Attention]  # by whether a layer is windowed, and whether it sees ahead
    recurrence: Recurrence | None
    by_adapter: GroupedMatmul | None


class Layers(LayerStack):
    """Runs every decoder layer on a batch, operation by operation, and owns the KV cache and the recurrent states."""

    def __init__(
        self, kernels: Kernels, layers: Sequence[DecoderLayer], pool: PoolShape, reduce: Reduce | None
    ) -> None:
        self._kernels, self._layers, self._pool, self._reduce = kernels, layers, pool, reduce
        device, grows, blocks = kernels.device, kernels.grows_cache, list(blocks_of(layers))
        self._kinds: dict[int, tuple[bool, bool]] = {}
        self._caches: dict[int, LayerCache] = {}
        self._states: dict[int, StateCache] = {}
        for index, block in blocks:
            if isinstance(block, DeltaRule):
                self._states[index] = StateCache(pool.states, block.heads, kernels.dtype, device, grows)
            elif isinstance(block, SelfAttention):
                is_windowed, count = pool.blocks_for(block)
                self._kinds[index] = is_windowed, block.sees_ahead
                if block.reuses is None:
                    shape = (count, pool.block_size, block.heads.kv, block.heads.size)
                    self._caches[index] = LayerCache(*shape, kernels.cache_dtype or kernels.dtype, device, grows)
        self._reused = self._caches  # by the layer that a block `reuses`
        self._tables = {is_windowed: BlockTable(device) for is_windowed, _ in self._kinds.values()}
        self._adapters = adapter_count(layers)

    def prepare(self, batch: ForwardBatch) -> Callable[[StepInputs], Tensor]:
        kernels, device, block_size, tokens = self._kernels, self._kernels.device, self._pool.block_size, batch.tokens
        if kernels.few_shapes:
            batch = batch.padded(np.ones(bucket(tokens, per_doubling=4) - tokens, np.int64))
        views = {key: replace(batch, blocks=batch.window_blocks) if key else batch for key in self._tables}
        new_slots = {key: view.new_slots(block_size) for key, view in views.items()}
        if kernels.grows_cache:
            for index, cache in self._caches.items():
                cache.reserve(int(new_slots[self._kinds[index][0]].max()) // block_size + 1)
            for states in self._states.values():
                states.reserve(int(batch.states.max()) + 1)
        slots = {key: upload(values, device) for key, values in new_slots.items()}
        tables = {key: self._tables[key].prepare(view) for key, view in views.items()}
        attention = {}
        for is_windowed, sees_ahead in dict.fromkeys(self._kinds.values()):
            view = replace(views[is_windowed], visible_ends=batch.visible_ends if sees_ahead else None)
            attention[is_windowed, sees_ahead] = kernels.attention(view, block_size, device)
        recurrence = kernels.delta_rule(batch, device) if self._states else None
        has_adapters = self._adapters and batch.adapters.any()
        adapters = upload(batch.adapters.repeat(batch.counts), device) if has_adapters else None

        def run(inputs: StepInputs) -> Tensor:
            if batch.tokens > tokens:
                padding = torch.arange(batch.tokens, device=device).clamp(max=tokens - 1)
                inputs = inputs.map(lambda x: x.index_select(0, padding))
            by_adapter = None if adapters is None else kernels.grouped_matmul(adapters, self._adapters)
            updated = {key: update() for key, update in tables.items()}
            return self._forward(_Step(inputs, slots, updated, attention, recurrence, by_adapter))[:tokens]

        return run

    def lend(self, kernels: Kernels, layers: Sequence[DecoderLayer]) -> LayerStack:
        other = Layers(kernels, layers, self._pool, None)
        other._reused, other._tables = self._caches, {key: self._tables[key] for key in other._tables}
        return other

    def _forward(self, step: _Step) -> Tensor:
        # The stream is change + residual. The two are added by the norm that follows.
        change, residual, additions = step.inputs.hidden, None, step.inputs.additions
        for index, layer in enumerate(self._layers):
            for sublayer in layer:
                if norm := sublayer.blocks[0].norm:
                    normed, residual = self._kernels.norm(change, residual, norm)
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
            results = [self._norm(self._summed(y), norm) for y, norm in zip(results, sublayer.block_norms, strict=True)]
        total = sum(results[1:], results[0])
        is_whole = sublayer.block_norms or isinstance(first, LayerInput)
        return self._norm(total if is_whole else self._summed(total), sublayer.post_norm)

    def _block(self, block: Block, index: int, normed: Tensor, x: Tensor, step: _Step) -> Tensor:
        match block:
            case SelfAttention():
                return _project(step, block.out, self._attention(block, index, _project(step, block.qkv, normed), step))
            case DeltaRule():
                return _project(step, block.out, self._delta_rule(block, index, normed, step))
            case Mlp():
                y = _mlp(step, block, normed)
                return y * _project(step, block.weight, normed).sigmoid() if block.weight else y
            case Experts():
                routed = normed if block.router_norm is block.norm else self._norm(x, block.router_norm)
                return self._experts(block, normed, _project(step, block.router, routed))
            case LayerInput():
                assert step.inputs.layer_inputs is not None
                gate = _project(step, block.gate, normed, block.activation)
                return _project(step, block.out, gate * step.inputs.layer_inputs[:, index])

    def _attention(self, block: SelfAttention, index: int, projected: Tensor, step: _Step) -> Tensor:
        heads, kind, rows = block.heads, self._kinds[index], projected.unflatten(-1, (-1, block.heads.size))
        cache = self._caches[index] if block.reuses is None else self._reused[block.reuses]
        q = self._kernels.rotate_and_cache(block, rows, (step.inputs.cos, step.inputs.sin), cache, step.slots[kind[0]])
        attended = step.attention[kind](q, cache, step.tables[kind[0]], block.scale, block.window)
        return (attended * rows[:, -heads.query :].sigmoid() if block.is_gated else attended).flatten(1)

    def _delta_rule(self, block: DeltaRule, index: int, normed: Tensor, step: _Step) -> Tensor:
        qkv, gate = _project(step, block.qkvz, normed).tensor_split([block.heads.channels], dim=1)
        assert step.recurrence
        read = step.recurrence(qkv, _project(step, block.rates, normed), block, self._states[index])
        return self._norm(read, block.out_norm).flatten(1) * functional.silu(gate)

    def _experts(self, block: Experts, x: Tensor, logits: Tensor) -> Tensor:
        kernels = self._kernels
        weights, picks = kernels.routing(logits, block.chosen, block.normalises, block.scales)
        grouped = kernels.grouped_matmul(picks.flatten(), len(block.down))
        middle = grouped(kernels.input_of(block.gate_up, x), block.gate_up)
        results = grouped(kernels.input_of(block.down, middle, block.activation, gated=True), block.down)
        return kernels.expert_sum(results.unflatten(0, picks.shape), weights)

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self._kernels.norm(x, None, norm)[0] if norm else x

    def _summed(self, part: Tensor) -> Tensor:
        if self._reduce:
            self._reduce(part)
        return part


def _mlp(step: _Step, block: Mlp, x: Tensor) -> Tensor:
    if isinstance(block.down, ScaledLinear) and isinstance(block.gate_up, TensorLinear):
        return block.down.matmul(block.gate_up.matmul(x), block.activation, gated=True)
    return _project(step, block.down, _project(step, block.gate_up, x, block.activation))


def _project(step: _Step, matrix: Matrix, x: Tensor, activation: Activation | None = None) -> Tensor:
    if not isinstance(matrix, Adapted):
        return matrix(x, activation)
    change = step.by_adapter(step.by_adapter(x, matrix.down), matrix.up) if step.by_adapter else None
    return matrix.base(x, activation, change)
