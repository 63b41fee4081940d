"""Decode steps as recorded graphs, one for each padded batch size."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.layers import PoolShape
from vlm.devices.operations import Operations
from vlm.devices.paged import Attention, new_slots
from vlm.devices.transfer import overwrite

Run = Callable[[Tensor, Tensor, Tensor, Tensor, Attention], Tensor]
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512)


def padded_spans(spans: Sequence[Span], more: int) -> list[Span]:
    """Pads a step by computing its last token again. That writes the same values to the same slot."""
    last = spans[-1]
    return [*spans, *[Span(last.end - 1, last.end, last.blocks)] * more]


class DecodeGraphs:
    """A graph freezes addresses, shapes and Python values. So all that varies is copied into fixed buffers."""

    def __init__(self, run: Run, operations: Operations, pool: PoolShape, like: Tensor, head_size: int) -> None:
        assert operations.graphs
        self._sizes, self._block_size = _SIZES[: bisect_left(_SIZES, pool.sequences) + 1], pool.block_size
        self.largest = self._sizes[-1]
        self._inputs = [like.new_zeros(self.largest, width) for width in (len(like), head_size, head_size)]
        self._slots = torch.zeros(self.largest, dtype=torch.int64, device=like.device)
        self._output = like.new_zeros(self.largest, len(like))
        self._graphs: dict[int, tuple[Any, Callable[[], None]]] = {}
        for size in reversed(self._sizes):  # the smaller ones then fit in the memory of the larger
            # Recording scribbles on block 0, which nobody owns yet.
            attention: Any = operations.attention([Span(0, 1, [0])] * size, pool.block_size, like.device)
            attention.make_room(pool.context)
            self._graphs[size] = attention, operations.graphs(partial(self._step, run, size, attention))

    def replay(self, hidden: Tensor, cos: Tensor, sin: Tensor, spans: Sequence[Span]) -> Tensor:
        """Runs a decode step from its graph. The result lasts until the next replay."""
        count = len(spans)
        size = self._sizes[bisect_left(self._sizes, count)]
        for buffer, given in zip(self._inputs, (hidden, cos, sin), strict=True):
            buffer[:count] = given
            if size > count:
                buffer[count:size] = given[-1]
        spans = padded_spans(spans, size - count)
        overwrite(self._slots, new_slots(spans, self._block_size))
        attention, graph = self._graphs[size]
        attention.refill(spans)
        graph()
        return self._output[:count]

    def _step(self, run: Run, size: int, attention: Attention) -> None:
        hidden, cos, sin = (buffer[:size] for buffer in self._inputs)
        self._output[:size] = run(hidden, cos, sin, self._slots[:size], attention)
