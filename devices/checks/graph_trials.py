"""The start-up check's trials of graphs. Each runs its work three times on new inputs, the last two as replays."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from vlm.devices.batch import Chunk, ForwardBatch
from vlm.devices.checks.trials import WIDTH, Trial
from vlm.devices.delta_rule import StateCache
from vlm.devices.graphs import Recorder, Work, padded_for_graph
from vlm.devices.layers import PoolShape
from vlm.devices.matmul import Matrices
from vlm.devices.paged import BlockTable
from vlm.devices.sampling import draw
from vlm.devices.transfer import StagingBuffer, upload

Compute = Callable[[], Sequence[Tensor]]
_TOKENS, _VOCABULARY = 24, 600


class GraphTrial(Trial):
    """Adds the trials that record."""

    def _replayed(self, recorder: Recorder | None, steps: Iterable[Callable[[], Compute]]) -> list[list[Tensor]]:
        """Each step uploads its inputs, and returns what computes. Returns each one's results."""
        staging, outputs, results = StagingBuffer(self._device), list[Tensor](), []
        recorded: tuple[Work, Compute] | None = None  # the work keeps its tensors alive

        def keep(compute: Compute) -> None:
            made = compute()
            outputs[:] = outputs or map(torch.empty_like, made)
            for output, result in zip(outputs, made, strict=True):
                output.copy_(result)

        for prepare in steps:
            with staging:
                compute = prepare()
            if recorded:
                recorded[0]()
            elif recorder:
                recorder.warm_up(partial(keep, compute))
                recorded = recorder.record(partial(keep, compute), staging), compute
            else:
                outputs.clear()
                keep(compute)
            results.append([output.clone() for output in outputs])
        return results

    def graphs(self) -> list[Tensor]:
        block_size, steps = self._shapes.block_size, []
        for step in range(3):
            at, firsts = step * block_size, np.roll([3, 2, 1], step).tolist()
            steps.append([Chunk(at, at + 1, [one + 6, one + 3, one], (one, one)) for one in firsts])
        return self._layer(self._kernels.graphs, list(map(ForwardBatch.of, steps)))

    def prompt_graphs(self) -> list[Tensor]:
        each = -(-32 // self._shapes.block_size)
        ranges = (((1, 0, 11), (2, 0, 7)), ((1, 11, 12), (2, 7, 8), (3, 0, 22)), ((3, 22, 23), (1, 12, 30), (2, 8, 9)))
        steps = [
            [Chunk(start, end, range(one * each, (one + 1) * each), (one, one)) for one, start, end in own]
            for own in ranges
        ]
        return self._layer(self._kernels.prompt_graphs, list(map(ForwardBatch.of, steps)), PoolShape(0, 0, 3, 32))

    def _layer(
        self, recorder: Recorder | None, steps: list[ForwardBatch], pool: PoolShape | None = None
    ) -> list[Tensor]:
        """Runs a layer with every kind of block that the model has. With `pool`, recorded steps are padded."""
        kernels, shapes, device = self._kernels, self._shapes, self._device
        blocks = 2 + max(int(batch.blocks.max()) for batch in steps)
        block, cache, table = self.attention_layer(shapes.heads), self._cache(blocks, shapes.heads), BlockTable(device)
        experts = Matrices(self._random(3, 2 * WIDTH, WIDTH, spread=WIDTH**-0.5))
        router = torch.tensor([[0, 1, 2], [2, 0, 1], [1, 2, 0]]).to(self._dtype).to(device)
        delta = shapes.delta_heads and self.delta_layer(replace(shapes.delta_heads, key=1, value=1))
        states = delta and StateCache(3, delta.heads, self._dtype, device, grow=False)
        inputs, angles = self._random(_TOKENS, WIDTH), self._random(2, _TOKENS, shapes.heads.size, spread=0.7)

        def prepare(batch: ForwardBatch) -> Compute:
            batch = _with_rows(batch, 4)
            batch = (recorder and pool and padded_for_graph(batch, pool)) or batch
            slots, rows = upload(batch.new_slots(shapes.block_size), device), upload(batch.positions % _TOKENS, device)
            attend, tables = kernels.attention(batch, shapes.block_size, device), table.prepare(batch)
            recur = kernels.delta_rule(batch, device) if delta else None

            def compute() -> list[Tensor]:
                x, (cos, sin) = kernels.norm(inputs.index_select(0, rows), None, block.norm)[0], angles[:, rows]
                projected = block.qkv(x).unflatten(1, (-1, shapes.heads.size))  # type: ignore[operator]
                q = kernels.rotate_and_cache(block, projected, (cos, sin), cache, slots)
                results = [attend(q, cache, tables(), block.scale, None)]
                if shapes.has_stacks:
                    weights, picks = kernels.routing(router.index_select(0, rows % 3), 2, True, None)
                    each = kernels.swiglu(kernels.grouped_matmul(picks.flatten(), 3)(x, experts))
                    results.append(kernels.expert_sum(each.unflatten(0, picks.shape), weights))
                if recur and delta and states:
                    mixed = delta.qkvz(x)[:, : delta.heads.channels]  # type: ignore[operator]
                    results.append(recur(mixed, delta.rates(x), delta, states))  # type: ignore[operator]
                return results

            return compute

        results = self._replayed(recorder, (partial(prepare, batch) for batch in steps))
        found = [result[: batch.tokens] for batch, own in zip(steps, results, strict=True) for result in own]
        return found if cache.scales is None else [self._blurred(result) for result in found]

    def tower_graphs(self) -> list[Tensor]:
        size = self._shapes.vision_head_size or 0
        q, k, v = self._random(200, 3, 2, size, spread=1.4).unbind(1)

        def prepare(whole: Sequence[int], windows: Sequence[int]) -> Compute:
            within = [self._kernels.vision_attention(lengths, self._device) for lengths in (windows, whole)]
            return lambda: [within[index](q, k, v, size**-0.5) for index in (0, 1, 0)]

        steps = (((140, 60), (64, 64, 12, 60)), ((200,), (64, 64, 64, 8)), ((20, 30, 150), (20, 30, 64, 22, 64)))
        results = self._replayed(self._kernels.tower_graphs, (partial(prepare, *step) for step in steps))
        return [result for own in results for result in own]

    def sampler_graphs(self) -> list[Tensor]:
        """Draws with every filter, from rows whose few likely tokens leave no near ties."""
        kernels, device = self._kernels, self._device
        filters = [[1, 0.01, 5, 0.6], [0, 0, 0, 1], [1, 0, 2, 1]]

        def prepare(step: int) -> Compute:
            likely = torch.randperm(_VOCABULARY, generator=self._generator)[:12].view(3, 4).numpy()
            tokens, settings = upload(likely, device), upload(filters, device, np.float32)
            uniforms = upload(np.roll([0.1, 0.6, 0.9], step), device, np.float32)

            def compute() -> list[Tensor]:
                falling = 30 - torch.arange(4, device=device).expand(3, 4) / 4
                logits = torch.zeros(3, _VOCABULARY, device=device).scatter_add_(1, tokens, falling)
                logits[torch.arange(3, device=device), tokens[:, 3]] += -torch.inf  # as a banned token
                best, likeliest = logits.max(-1)
                drawn = draw(logits.sub_(best[:, None]), likeliest, settings, uniforms, True, 5, kernels.top_p)
                return [drawn.float().sin()]

            return compute

        results = self._replayed(kernels.sampler_graphs, (partial(prepare, step) for step in range(3)))
        return [result for (result,) in results]


def _with_rows(batch: ForwardBatch, rows: int) -> ForwardBatch:
    """Gives the block tables one shape, however many sequences a step has."""
    blocks = np.pad(batch.blocks, ((0, rows - len(batch.blocks)), (0, 0)))
    return structs.replace(batch, blocks=blocks, window_blocks=blocks)
