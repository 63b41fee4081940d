"""One step as a model sees it, and what the engine needs from a model on any route."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.base import Device
from vlm.devices.kernels import Kernels
from vlm.devices.layers import CacheSpec, PoolShape
from vlm.models.prepared import Array, EncoderInput, PreparedPrompt

# What an encoder input becomes. Each tensor has a row for each of its tokens.
Features = dict[str, Tensor]
EMBEDDINGS = "embeddings"
DEEPSTACK = "deepstack"  # [tokens, layers, width], added after the first layers
IS_TEXT = "is_text"  # [tokens, 1], true for a marker within an image, which keeps its own embedding


@dataclass(frozen=True, slots=True)
class BatchEntry:
    """One sequence's part of a step."""

    prompt: PreparedPrompt
    token_ids: list[int]
    span: Span
    first_row: int
    state: dict[str, Any]  # the model's own, until the sequence ends or is preempted
    needs_every_position: bool
    is_pooled: bool
    draft_token_ids: Sequence[int] = ()  # the span's last tokens, which follow token_ids

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.span))


@dataclass(frozen=True)
class Batch:
    """The sequences of one step, packed row after row."""

    entries: list[BatchEntry]
    images: list[tuple[slice, Features]]  # the step's rows that image features fill

    @property
    def spans(self) -> list[Span]:
        return [entry.span for entry in self.entries]

    def token_ids(self) -> list[int]:
        own = ((*e.token_ids[e.span.start : e.span.end], *e.draft_token_ids) for e in self.entries)
        return [token_id for token_ids in own for token_id in token_ids]

    def positions(self, has_axes: bool) -> Array:
        """Returns each row's position: [1, tokens], or [3, 1, tokens] under M-RoPE."""
        if has_axes:
            return np.concatenate([_on_axes(entry) for entry in self.entries], axis=1)[:, None]
        return np.concatenate([np.arange(span.start, span.end) for span in self.spans])[None]

    def place_images(self, hidden: Tensor) -> Tensor | None:
        """Writes the images' embeddings into `hidden`, and returns any deepstack rows, as [tokens, layers, width]."""
        deepstack = None
        for rows, features in self.images:
            own = features[EMBEDDINGS]
            hidden[rows] = hidden[rows].where(features[IS_TEXT], own) if IS_TEXT in features else own
            if DEEPSTACK in features:
                if deepstack is None:
                    deepstack = hidden.new_zeros(len(hidden), *features[DEEPSTACK].shape[1:])
                deepstack[rows] = features[DEEPSTACK]
        return deepstack


def _on_axes(entry: BatchEntry) -> Array:
    known, span = entry.prompt.rope_positions, entry.span
    if known is None:
        return np.tile(np.arange(span.start, span.end), (3, 1))
    # An answer counts on from the prompt's largest position, which its last token has on one of the axes.
    length = known.shape[1]
    later = np.arange(max(span.start, length), span.end) + (known[:, -1].max() + 1 - length)
    return np.concatenate((known[:, span.start : span.end], np.tile(later, (3, 1))), axis=1)


class Output(Protocol):
    """The result of a forward pass, indexed by the step's rows."""

    def logits(self, rows: Sequence[int]) -> Tensor:
        """Returns these rows' logits, in float32."""

    def states(self, rows: slice) -> Tensor:
        """Returns these rows' final hidden states."""


@dataclass(frozen=True)
class Place:
    """A device, with the kernels that were chosen for it."""

    device: Device
    kernels: Kernels


class Model(Protocol):
    """A loaded model, on any route."""

    route: ClassVar[str]
    kernels: Kernels
    most_sequences: int | None = None
    inputs_at_once: int = 1
    resumes_in_spans: bool = False  # whether a cached prefix may end inside a bidirectional span
    deferred_bytes: int = 0  # of weights that load on first use, which the caches must leave room for

    def cache_specs(self, block_size: int) -> list[CacheSpec]:
        """Returns what each layer keeps for a sequence."""

    def allocate_cache(self, pool: PoolShape) -> None: ...

    def bidirectional_spans(self, prompt: PreparedPrompt) -> list[range]:
        """Returns each run of tokens that must be computed in one step, because they see each other."""
        return []

    def encode(self, inputs: Sequence[EncoderInput]) -> list[Features]:
        """Runs the vision tower on at most `inputs_at_once` inputs."""

    def forward(self, batch: Batch) -> Output: ...
