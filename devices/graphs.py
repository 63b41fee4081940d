"""Decode steps as recorded graphs, one for each padded batch size."""

import weakref
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vlm.core.errors import summary
from vlm.core.plan import Span
from vlm.devices.operations import Recorder
from vlm.devices.ranks import Ranks
from vlm.devices.step import Reduce, StepInputs, StepPlan, padded_spans

Run = Callable[[StepInputs, StepPlan, Reduce | None], Tensor]
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512)


class NotRecorded(Exception):
    """Recording failed here or on another rank. Every rank raises it at the same point."""


class DecodeGraphs:
    """Replays decode steps. A graph freezes addresses, shapes and Python values, so all that varies is copied in."""

    def __init__(
        self, run: Run, plan: Callable[[Sequence[Span]], StepPlan], record: Recorder, ranks: Ranks,
        sequences: int, blocks: int, like: StepInputs,
    ) -> None:  # fmt: skip
        """`like` is the inputs of one token. No size is recorded that has more sequences than there are `blocks`."""
        self._sizes = [size for size in _SIZES[: bisect_left(_SIZES, sequences) + 1] if size <= blocks]
        self.largest = self._sizes[-1]
        self._inputs = like.map(lambda rows: rows.new_zeros(self.largest, *rows.shape[1:]))
        self._output = torch.zeros_like(self._inputs.hidden)
        self._graphs: dict[int, tuple[StepPlan, Callable[[Sequence[Span]], None]]] = {}
        for size in reversed(self._sizes):  # the smaller ones then fit in the memory of the larger
            if ranks.reduce:
                ranks.reduce(self._output[:size].zero_())  # ranks connect on first use, which a recording cannot do
            problem = None
            try:
                own = plan(padded_spans((), size))
                own.make_room()
                # The warm-up leaves out the collectives, so that a rank which fails keeps no other waiting.
                step = partial(self._step, run, size, own)
                self._graphs[size] = own, record(partial(step, None), partial(step, ranks.reduce))
            except Exception as error:
                problem = summary(error)
            if not ranks.lowest(problem is None):
                raise NotRecorded(problem or "it failed on another rank")

    def padded(self, spans: Sequence[Span]) -> list[Span]:
        return padded_spans(spans, self._sizes[bisect_left(self._sizes, len(spans))] - len(spans))

    def prepare(self, padded: Sequence[Span]) -> Callable[[StepInputs], Tensor]:
        """Refills a graph's metadata, and returns what replays it. That one's result lasts until the next replay."""
        plan, graph = self._graphs[len(padded)]
        plan.refill(padded)

        def replay(inputs: StepInputs) -> Tensor:
            for name, rows in inputs.given().items():
                getattr(self._inputs, name)[: len(rows)] = rows
            graph(padded)
            return self._output[: len(inputs.hidden)]

        return replay

    def _step(self, run: Run, size: int, plan: StepPlan, reduce: Reduce | None) -> None:
        self._output[:size] = run(self._inputs.map(lambda rows: rows[:size]), plan, reduce)


class StreamRecorder:
    """Records with torch.cuda or torch.npu. Graphs share a memory pool, which lasts as long as any of them."""

    def __init__(self, module: Any) -> None:
        self._module, self._stream = module, module.Stream()
        self._latest: weakref.ref[Any] | None = None

    def capture(self, graph: Any, warm_up: Callable[[], None], work: Callable[[], None], **options: Any) -> None:
        module, earlier = self._module, self._latest and self._latest()
        # Kernels compile and libraries allocate on the first run, which a recording could not hold.
        self._stream.wait_stream(module.current_stream())
        with module.stream(self._stream):
            warm_up()
        module.current_stream().wait_stream(self._stream)
        pool = earlier.pool() if earlier else None
        with module.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local", **options):
            work()
        self._latest = weakref.ref(graph)
