"""Executes the scheduler's steps on a model. With the sampler, it is all of the engine that touches tensors."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from vlm.core.events import Encoding, Event
from vlm.core.plan import Span
from vlm.devices.transfer import one_upload
from vlm.engine.disk_cache import DiskCache
from vlm.engine.pending import PendingResult
from vlm.engine.persistent_batch import PersistentBatch, RunningSequence
from vlm.engine.step import ScheduledEncode, ScheduledTokens, SchedulerOutput, StepResult
from vlm.models.batch import Batch, BatchEntry, Features, Model
from vlm.models.prompts.tokenizer import Tokenizer

_EMPTY_FEATURE_BYTES = 2**20  # on the plain route. Entries that weighed nothing would pile up for ever


class ModelRunner:
    """Keeps the persistent batch and the image features, and runs the model and the sampler."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer, disk_cache: DiskCache | None, on_event: Callable[[str, Event], None]
    ) -> None:
        """`on_event` gets the tower's progress, since one step's images can take many seconds."""
        self._model, self._tokenizer, self._disk_cache, self._on_event = model, tokenizer, disk_cache, on_event
        self._persistent = PersistentBatch(model.kernels.device, tokenizer)
        self._features: dict[Hashable, Features] = {}

    @torch.inference_mode()
    def execute(self, batch: SchedulerOutput, earlier: PendingResult | None = None) -> PendingResult:
        """Starts the step's work on the device, and returns without waiting. `earlier` is a step that was left open."""
        kernels = self._model.kernels
        pending = PendingResult(batch, self._persistent.token_table, kernels.operations.top_p, self._tokenizer)
        self._persistent.apply(batch)
        for key in batch.evicted:
            self._features.pop(key, None)
        self._encode(batch.encodes, pending.result)
        if batch.scheduled:
            sequences = [self._persistent[one.sequence_id] for one in batch.scheduled]
            inputs = self._model_inputs(batch.scheduled, sequences, earlier.awaited() if earlier else None)
            with one_upload(kernels.device):
                inputs = self._model.prepare(inputs)
                pending.prepare(sequences, inputs.entries)
            pending.start(self._model.forward(inputs), inputs.awaited)
        return pending

    def _encode(self, encodes: Sequence[ScheduledEncode], result: StepResult) -> None:
        missing = []
        for encode in encodes:
            if self._disk_cache and (features := self._disk_cache.get(encode.input.key)):
                self._features[encode.key] = features
                result.disk_hits += 1
            else:
                missing.append(encode)
        for first in range(0, len(missing), size := self._model.inputs_at_once):
            group = missing[first : first + size]
            self._on_event(group[0].request_id, Encoding(group[0].index, group[0].total))
            for encode, features in zip(group, self._model.encode([one.input for one in group]), strict=True):
                self._features[encode.key] = features
                if self._disk_cache:
                    self._disk_cache.put(encode.input.key, features)
                self._on_event(encode.request_id, Encoding(encode.index + 1, encode.total))
        for encode in encodes:
            size = sum(rows.nbytes for rows in self._features[encode.key].values())
            result.feature_bytes[encode.key] = size or _EMPTY_FEATURE_BYTES

    def _model_inputs(
        self, scheduled: Sequence[ScheduledTokens], sequences: Sequence[RunningSequence], awaited: Tensor | None
    ) -> Batch:
        entries, images, row = [], [], 0
        for one, sequence in zip(scheduled, sequences, strict=True):
            start, end, prompt = one.start, one.end, sequence.request.prompt
            entries.append(
                BatchEntry(
                    prompt,
                    sequence.token_ids,
                    Span(start, end, sequence.blocks, sequence.window_blocks, one.states, (), prompt.adapter),
                    row,
                    sequence.model_state,
                    sequence.needs_every_position,
                    sequence.request.pooler is not None,
                    one.draft_token_ids,
                )
            )
            inputs = zip(one.encoder_keys, prompt.inputs_in(start, end), strict=True) if one.encoder_keys else ()
            for key, placed in inputs:
                first, last = max(start, placed.start), min(end, placed.end)
                own = slice(first - placed.start, last - placed.start)
                features = {name: rows[own] for name, rows in self._features[key].items()}
                images.append((slice(row + first - start, row + last - start), features))
            row += end - start
        return Batch(entries, images, awaited)
