"""Decode steps as recorded graphs, one for each padded batch size."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.operations import Recorder
from vlm.devices.step import StepInputs, StepPlan, padded_spans

Run = Callable[[StepInputs, StepPlan], Tensor]
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512)


class DecodeGraphs:
    """Replays decode steps. A graph freezes addresses, shapes and Python values, so all that varies is copied in."""

    def __init__(
        self, run: Run, plan: Callable[[Sequence[Span]], StepPlan], record: Recorder, sequences: int, like: StepInputs
    ) -> None:
        """`like` is the inputs of one token."""
        self._sizes = _SIZES[: bisect_left(_SIZES, sequences) + 1]
        self.largest = self._sizes[-1]
        self._inputs = like.map(lambda rows: rows.new_zeros(self.largest, *rows.shape[1:]))
        self._output = torch.zeros_like(self._inputs.hidden)
        self._graphs: dict[int, tuple[StepPlan, Callable[[], None]]] = {}
        for size in reversed(self._sizes):  # the smaller ones then fit in the memory of the larger
            own = plan(padded_spans((), size))
            own.make_room()
            self._graphs[size] = own, record(partial(self._step, run, size, own))

    def replay(self, inputs: StepInputs, spans: Sequence[Span]) -> Tensor:
        """Runs a decode step from its graph. The result lasts until the next replay."""
        count = len(spans)
        size = self._sizes[bisect_left(self._sizes, count)]
        for name, rows in inputs.given().items():
            getattr(self._inputs, name)[:count] = rows
        plan, graph = self._graphs[size]
        plan.refill(padded_spans(spans, size - count))
        graph()
        return self._output[:count]

    def _step(self, run: Run, size: int, plan: StepPlan) -> None:
        self._output[:size] = run(self._inputs.map(lambda rows: rows[:size]), plan)
