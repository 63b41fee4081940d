"""One step as a model sees it, and what the engine needs from a model on any route."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from msgspec import Struct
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


class BatchEntry(Struct, frozen=True):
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
    awaited: Tensor | None = None  # the last step's tokens, if the host has not seen them. See `resolved`
    prepared: Any = None  # the model's own

    @property
    def spans(self) -> list[Span]:
        return [entry.span for entry in self.entries]

    def token_ids(self) -> list[int]:
        token_ids: list[int] = []
        for entry in self.entries:
            token_ids += entry.token_ids[entry.span.start : entry.span.end]
            token_ids += entry.draft_token_ids
        return token_ids

    def positions(self, has_axes: bool) -> Array:
        """Returns each row's position: [1, tokens], or [3, 1, tokens] under M-RoPE."""
        counted: list[int] = []
        in_prompts = []
        for entry in self.entries:
            span, shift = entry.span, 0
            if has_axes and (known := entry.prompt.rope_positions) is not None:
                shift = entry.prompt.answer_shift
                if span.start < known.shape[1]:
                    in_prompts.append((entry.first_row, known[:, span.start : span.end]))
            counted += range(span.start + shift, span.end + shift)
        positions = np.array([counted], np.int64)
        if not has_axes:
            return positions
        positions = positions.repeat(3, axis=0)
        for row, own in in_prompts:
            positions[:, row : row + own.shape[1]] = own
        return positions[:, None]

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


def resolved(token_ids: Tensor, awaited: Tensor | None) -> Tensor:
    """Fills in the tokens that only the device knows yet. The id -1 stands for `awaited[0]`, -2 for the next."""
    if awaited is None:
        return token_ids
    return token_ids.where(token_ids >= 0, awaited.index_select(0, (-1 - token_ids).clamp(min=0)))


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

    def working_bytes(self, sequences: int, tokens: int, image_tokens: int) -> int:
        """Returns the most memory that a step of this size takes while it runs, or 0 if that is unknown."""
        return 0

    def prepare(self, batch: Batch) -> Batch:
        """Uploads what `forward` needs. It computes nothing, so that a step's uploads can be joined."""
        return batch

    def forward(self, batch: Batch) -> Output:
        """Runs a batch that `prepare` has returned."""
