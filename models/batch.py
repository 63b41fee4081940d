"""One step as a model sees it, and what the engine needs from a model on any route."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.kernels import Kernels
from vlm.devices.layers import PoolShape
from vlm.models.prepared import Array, PreparedPrompt, Unit

# What a unit contributes to the decoder's input, each with a row for each of its tokens.
Features = dict[str, Tensor]
EMBEDDINGS = "embeddings"
DEEPSTACK = "deepstack"  # [tokens, layers, width], added after the first layers


@dataclass(frozen=True, slots=True)
class Member:
    prompt: PreparedPrompt
    token_ids: list[int]
    span: Span
    first_row: int
    state: dict[str, Any]  # the model's own, until the sequence ends or is preempted
    needs_every_position: bool
    is_pooled: bool
    guesses: Sequence[int] = ()  # the span's last tokens, which follow token_ids

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.span))


@dataclass(frozen=True)
class Batch:
    members: list[Member]
    images: list[tuple[slice, Features]]  # the step's rows that units cover

    @property
    def spans(self) -> list[Span]:
        return [member.span for member in self.members]

    def token_ids(self) -> list[int]:
        return [token_id for m in self.members for token_id in (*m.token_ids[m.span.start : m.span.end], *m.guesses)]

    def positions(self, has_axes: bool) -> Array:
        """[1, tokens], or [3, 1, tokens] under M-RoPE."""
        if has_axes:
            return np.concatenate([_on_axes(member) for member in self.members], axis=1)[:, None]
        return np.concatenate([np.arange(span.start, span.end) for span in self.spans])[None]

    def place_images(self, hidden: Tensor) -> Tensor | None:
        """Writes the units' embeddings into `hidden`, and returns any deepstack rows, as [layers, tokens, width]."""
        deepstack = None
        for rows, features in self.images:
            hidden[rows] = features[EMBEDDINGS]
            if DEEPSTACK in features:
                if deepstack is None:
                    deepstack = hidden.new_zeros(features[DEEPSTACK].shape[1], *hidden.shape)
                deepstack[:, rows] = features[DEEPSTACK].transpose(0, 1)
        return deepstack


def _on_axes(member: Member) -> Array:
    known, span = member.prompt.rope_positions, member.span
    if known is None:
        return np.tile(np.arange(span.start, span.end), (3, 1))
    # An answer counts on from the prompt's largest position, which its last token has on one of the axes.
    length = known.shape[1]
    later = np.arange(max(span.start, length), span.end) + (known[:, -1].max() + 1 - length)
    return np.concatenate((known[:, span.start : span.end], np.tile(later, (3, 1))), axis=1)


class Output(Protocol):
    """By the step's rows."""

    def logits(self, rows: Sequence[int]) -> Tensor:
        """In float32."""

    def states(self, rows: slice) -> Tensor: ...


class Model(Protocol):
    route: ClassVar[str]
    kernels: Kernels
    reuses_prefixes: bool = True
    most_sequences: int | None = None
    units_at_once: int = 1

    def block_bytes(self, block_size: int) -> list[int]:
        """On each of its devices."""

    def allocate_cache(self, pool: PoolShape) -> None: ...

    def unbroken(self, prompt: PreparedPrompt) -> range:
        """The tokens that must be computed in one step, because they see each other."""
        return range(0)

    def encode(self, units: Sequence[Unit]) -> list[Features]:
        """Given at most `units_at_once`."""

    def forward(self, batch: Batch) -> Output: ...
