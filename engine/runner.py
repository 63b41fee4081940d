"""Runs the scheduler's steps on a model. With the sampler, it is all of the engine that touches tensors."""

from collections.abc import Callable, Hashable

import torch
from msgspec.structs import replace
from torch import Tensor

from vlm.core.errors import VlmError
from vlm.core.events import Encoding, Pooled
from vlm.devices.batch import Indices
from vlm.devices.transfer import upload
from vlm.engine.budget import Encode
from vlm.engine.disk_cache import DiskCache
from vlm.engine.sampler import NOT_FINITE
from vlm.engine.scheduler import Step
from vlm.engine.scores import read_scores, score_table
from vlm.engine.sequences import Sequence
from vlm.models.model import Features, Model, Output

_EMPTY_FEATURE_BYTES = 2**20  # on the plain route. Entries that weighed nothing would pile up for ever
_SCORED_TOKENS = 64  # prompt positions whose logits exist at once


class ModelRunner:
    """Keeps the image features, and runs the tower and the decoder."""

    def __init__(
        self, model: Model, disk_cache: DiskCache | None, on_progress: Callable[[int, Encoding], None]
    ) -> None:
        """`on_progress` hears of the tower's, since one step's images can take many seconds."""
        self._model, self._disk_cache, self._on_progress = model, disk_cache, on_progress
        self._features: dict[Hashable, Features] = {}

    def encode(self, step: Step) -> tuple[dict[Hashable, int], int]:
        """Makes the features that a step lacks. Returns each one's size, and how many came from the disk."""
        for key in step.evicted:
            self._features.pop(key, None)
        missing: list[Encode] = []
        for encode in step.encodes:
            if self._disk_cache and (features := self._disk_cache.get(encode.input.key)):
                self._features[encode.key] = features
            else:
                missing.append(encode)
        for first in range(0, len(missing), size := self._model.inputs_at_once):
            group = missing[first : first + size]
            self._on_progress(group[0].sequence_id, Encoding(group[0].index, group[0].total))
            for encode, features in zip(group, self._model.encode([one.input for one in group]), strict=True):
                self._features[encode.key] = features
                if self._disk_cache:
                    self._disk_cache.put(encode.input.key, features)
                self._on_progress(encode.sequence_id, Encoding(encode.index + 1, encode.total))
        sizes = {one.key: sum(rows.nbytes for rows in self._features[one.key].values()) for one in step.encodes}
        return {key: size or _EMPTY_FEATURE_BYTES for key, size in sizes.items()}, len(sizes) - len(missing)

    def forward(self, step: Step, awaited: Tensor | None, sampling: Indices | None) -> Output:
        """Starts the decoder, and returns without waiting for it."""
        images = [
            (tokens, {name: rows[part] for name, rows in self._features[key].items()})
            for tokens, key, part in step.images
        ]
        return self._model.forward(replace(step.batch, images=images, awaited=awaited, sampling=sampling))


def pool(sequence: Sequence, output: Output, start: int, end: int, first: int) -> Pooled | VlmError | None:
    """Keeps a chunk's hidden states, and after the last chunk returns the pooled result."""
    assert sequence.request.pooler
    if not sequence.needs_every_position:
        sequence.hidden_states.clear()
    sequence.hidden_states.append(output.states(slice(first, first + end - start)).float().cpu())
    if end < len(sequence):
        return None
    pooled = sequence.request.pooler(torch.cat(sequence.hidden_states))
    return Pooled(pooled.numpy().copy()) if pooled.isfinite().all() else VlmError(NOT_FINITE)


def score_prompt(sequence: Sequence, output: Output, start: int, end: int, first: int) -> VlmError | None:
    """Keeps the log-probabilities of the prompt tokens that a chunk predicts."""
    top, end = sequence.request.sampling.prompt_logprobs or 0, min(end, len(sequence) - 1)
    for position in range(start, end, _SCORED_TOKENS):
        targets = sequence.token_ids[position + 1 : min(end, position + _SCORED_TOKENS) + 1]
        logits = output.logits(range(token := first + position - start, token + len(targets)))
        if not logits.sum().isfinite():
            return VlmError(NOT_FINITE)
        table = score_table(logits.log_softmax(-1), upload(targets, logits.device, "int64"), [top])
        sequence.prompt_scores += [read_scores(row, top) for row in table.cpu().numpy()]
    return None
