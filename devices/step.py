"""What a decoder's layers get for one step, and the metadata that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.layers import PoolShape
from vlm.devices.operations import Operations
from vlm.devices.paged import Indices, new_slots
from vlm.devices.transfer import overwrite, upload

# Sums a tensor over the ranks of a split model, in place.
Reduce = Callable[[Tensor], None]


@dataclass(frozen=True)
class StepInputs:
    """A step's tensors. Each has a row for each token."""

    hidden: Tensor  # it may be overwritten
    cos: Tensor  # of every rotary embedding that the layers use, side by side
    sin: Tensor
    additions: Tensor | None = None  # [tokens, layers, width], each added after one of the first layers
    layer_inputs: Tensor | None = None  # [tokens, layers, size]

    def given(self) -> dict[str, Tensor]:
        return {name: rows for name, rows in vars(self).items() if rows is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "StepInputs":
        return StepInputs(**{name: change(rows) for name, rows in self.given().items()})


class LayerStack(Protocol):
    """Runs every decoder layer on a batch, and owns the KV cache and the recurrent states."""

    def __call__(self, inputs: StepInputs, spans: Sequence[Span]) -> Tensor:
        """Returns the hidden states. They last until the next call."""

    def prepare(self, spans: Sequence[Span], has_additions: bool) -> Callable[[StepInputs], Tensor]:
        """Uploads a step's metadata, and returns what runs the step. It computes nothing, so uploads can be joined."""
        return partial(self, spans=spans)


@dataclass(frozen=True)
class View:
    """How some attention layers read the spans."""

    is_windowed: bool  # they have the windowed layers' block table
    sees_ahead: bool

    def of(self, spans: Sequence[Span]) -> Sequence[Span]:
        if not (self.is_windowed or [span for span in spans if span.ahead]):
            return spans
        return [
            replace(
                s, blocks=s.window_blocks if self.is_windowed else s.blocks, ahead=s.ahead if self.sees_ahead else ()
            )
            for s in spans
        ]


@dataclass(frozen=True)
class Needs:
    """The kinds of metadata that a decoder's layers read."""

    views: frozenset[View]
    has_states: bool
    adapters: int  # with the base model, or 0


def padded_spans(spans: Sequence[Span], more: int) -> list[Span]:
    """Pads a step with tokens that touch only block 0 and state 0."""
    return [*spans, *[Span(0, 1, [0], [0])] * more]


class StepPlan:
    """A step's metadata on the device. A recorded graph keeps one, and refills it in place."""

    def __init__(
        self, spans: Sequence[Span], needs: Needs, pool: PoolShape, operations: Operations, device: torch.device
    ) -> None:
        self._pool = pool
        seen = {view: view.of(spans) for view in needs.views}
        slots = {view: new_slots(own, pool.block_size) for view, own in seen.items()}
        self.blocks_needed = {view: int(own.max()) // pool.block_size + 1 for view, own in slots.items()}
        self.slots = {view: upload(own, device) for view, own in slots.items()}
        self.attention: dict[View, Any] = {
            view: operations.attention(own, pool.block_size, device) for view, own in seen.items()
        }
        self.recurrence: Any = operations.delta_rule(spans, device) if needs.has_states else None
        self.adapters = upload(_adapters(spans), device) if needs.adapters else None

    def make_room(self) -> None:
        """Grows the buffers to hold any later decode step of as many sequences."""
        for attention in self.attention.values():
            attention.make_room(self._pool.context)

    def refill(self, spans: Sequence[Span]) -> None:
        for view, attention in self.attention.items():
            attention.refill(own := view.of(spans))
            overwrite(self.slots[view], new_slots(own, self._pool.block_size))
        if self.recurrence:
            self.recurrence.refill(spans)
        if self.adapters is not None:
            overwrite(self.adapters, _adapters(spans))


def _adapters(spans: Sequence[Span]) -> Indices:
    return np.repeat(np.array([span.adapter for span in spans], np.int64), list(map(len, spans)))
