"""What the engine needs from a model on any route."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from vlm.devices.base import Device
from vlm.devices.batch import ForwardBatch
from vlm.devices.graphs import LastingRows
from vlm.devices.kernels import Kernels
from vlm.devices.layers import CacheSpec, PoolShape
from vlm.devices.transfer import upload
from vlm.models.prepared import EncoderInput, PreparedPrompt

# What an encoder input becomes. Each tensor has a row for each of its tokens.
Features = dict[str, Tensor]
EMBEDDINGS = "embeddings"
DEEPSTACK = "deepstack"  # [tokens, layers, width], added after the first layers
IS_TEXT = "is_text"  # [tokens, 1], true for a marker within an image, which keeps its own embedding


class RunningSequence(Protocol):
    """What a batch's `sequences` offer to a model that takes them one at a time."""

    prompt: PreparedPrompt
    is_pooled: bool
    needs_every_position: bool
    model_state: dict[str, Any]  # the model's own, until the sequence ends or is preempted


class ImageRows:
    """The image features of a step's tokens. Making it uploads which token takes which, and joins the features."""

    def __init__(self, batch: ForwardBatch, device: torch.device, lasting: LastingRows | None = None) -> None:
        """A recorded step joins them in tensors that last."""
        sources = np.full(batch.tokens, -1)
        filled = np.concatenate([np.arange(tokens.start, tokens.stop) for tokens, _ in batch.images])
        sources[filled] = np.arange(len(filled))
        self._sources, self._features = upload(sources, device), dict[str, Tensor]()
        for name in batch.images[0][1]:
            parts = [features[name] for _, features in batch.images]
            if lasting is None:
                self._features[name] = parts[0] if len(parts) == 1 else torch.cat(parts)
            else:
                self._features[name] = lasting.room_for(name, parts[0])
                torch.cat(parts, out=self._features[name][: len(filled)])

    @property
    def is_image(self) -> Tensor:
        return self._sources >= 0

    def place(self, hidden: Tensor) -> Tensor | None:
        """Writes the embeddings into `hidden`, and returns any deepstack rows, as [tokens, layers, width]."""
        sources, is_image = self._sources.clamp(min=0), self.is_image[:, None]
        own = {name: rows.index_select(0, sources) for name, rows in self._features.items()}
        hidden.copy_(own[EMBEDDINGS].where(is_image & ~own[IS_TEXT] if IS_TEXT in own else is_image, hidden))
        return own[DEEPSTACK].masked_fill_(~is_image[..., None], 0) if DEEPSTACK in own else None


class Recorded(NamedTuple):
    """What a recorded step leaves for the sampler, where graphs may rely on it: a row a scored token, then padding."""

    logits: Tensor
    sampling: Tensor  # the batch's


class Output(Protocol):
    """The result of a forward pass, indexed by the step's tokens. It lasts until the next."""

    recorded: Recorded | None = None

    def logits(self, tokens: Any) -> Tensor:
        """Returns these tokens' logits, in float32."""

    def best_logits(self, tokens: Any) -> Tensor:
        """Returns logits of which each row's largest is exact. The others may be estimates, if that is quicker."""
        return self.logits(tokens)

    def states(self, tokens: slice) -> Tensor:
        """Returns these tokens' final hidden states."""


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

    def forward(self, batch: ForwardBatch) -> Output:
        """Starts a step on the device, and returns without waiting for it."""
