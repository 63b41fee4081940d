"""The engine takes token ids and encoder inputs, and returns token ids. One thread calls it, and owns the device."""

import logging
import time
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Items
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError, summary
from vlm.core.events import Encoding, EngineFacts, EngineStats, Pooled
from vlm.devices.base import Device
from vlm.devices.batch import Indices, pack
from vlm.devices.ranks import Ranks
from vlm.devices.transfer import upload
from vlm.engine.cache_manager import CacheManager
from vlm.engine.disk_cache import DiskCache
from vlm.engine.draft_model import DraftModel
from vlm.engine.grammar.compiler import GrammarCompiler
from vlm.engine.grammar_state import GrammarState
from vlm.engine.output import StepOutput
from vlm.engine.request import PreparedRequest
from vlm.engine.runner import ModelRunner, pool, score_prompt
from vlm.engine.sampler import Sampled, Sampler, failure
from vlm.engine.scheduler import Scheduler, Step
from vlm.engine.sequences import Sequence, SequenceTable
from vlm.engine.sizing import size_engine
from vlm.engine.speculation import Speculator
from vlm.models.model import Model, Output

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Pass:
    """A token for some of a step's sequences, which the device may still be sampling."""

    step: Step
    places: Indices  # among the step's sequences
    logits: Tensor
    logit_rows: Indices
    sampled: Sampled


class Engine:
    """Runs sequences on one loaded model, and gives each step's result to `on_output`."""

    def __init__(
        self,
        model: Model,
        grammars: GrammarCompiler,
        context: int,
        devices: Items[Device],
        settings: Settings,
        ranks: Ranks,
        disk_cache: DiskCache | None,
        on_output: Callable[[StepOutput], None],
        draft_model: DraftModel | None = None,
    ) -> None:
        self._model, self.grammars, self._devices, self._on_output = model, grammars, devices, on_output
        limits, shape, idle_limit = size_engine(model, context, devices, settings, ranks)
        self.table, kernels = SequenceTable(shape), model.kernels
        speculates = draft_model is not None or wants_speculation(model, settings)
        if settings.enable_speculation and not speculates:
            logger.warning("enable_speculation has no effect on the %s route.", model.route)
        self._speculator = (
            Speculator(self.table, grammars.tokenizer, bool(shape.states), draft_model) if speculates else None
        )
        self._overlaps = _overlaps(model, devices[0], settings, speculates)
        cache = CacheManager(self.table, shape, idle_limit, limits.prefix_cache, model.resumes_in_spans)
        self.scheduler = Scheduler(limits, self.table, cache, self._speculator)
        self._runner = ModelRunner(model, disk_cache, self._on_progress)
        with torch.inference_mode():
            model.allocate_cache(shape)
            self._sampler = Sampler(self.table, kernels, grammars.mask_bytes)
        self._open: _Pass | None = None
        description = f"{model.route} route, {kernels.name} kernels, {kernels.arithmetic}"
        if kernels.byte_arithmetic or kernels.bits:
            description += (
                f", {kernels.precision} matmuls" if kernels.byte_arithmetic else f", int{kernels.bits} weights"
            )
        if draft_model:
            description += ", with its multi-token head" if draft_model.is_head else ", with a draft model"
        self.facts = EngineFacts(
            description=description,
            precision=kernels.precision,
            hardware=devices[0].name(),
            operations=kernels.operation_names,
            context=shape.context,
            sequences=shape.sequences,
            relative_speed=devices[0].relative_speed * ranks.size,
            faster_flag=next(iter(devices[0].faster_arithmetic()), None) if kernels.arithmetic == "float32" else None,
        )

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or self._open is not None

    def add(self, request: PreparedRequest) -> None:
        spans = self._model.bidirectional_spans(request.prompt)
        for sequence_id, (_, generated) in request.sequences.items():
            grammar = GrammarState.of(request, self.grammars.tokenizer, generated)
            sequence = Sequence(sequence_id, request, grammar, spans)
            if len(sequence) > self.facts.context:  # a replica that restarts may find less memory
                self.scheduler.end(sequence_id, VlmError(f"The context is now only {self.facts.context:,} tokens."))
            else:
                self.scheduler.add(sequence)

    def abort(self, sequence_ids: Iterable[int]) -> None:
        for sequence_id in sequence_ids:
            self.scheduler.end(sequence_id)

    @torch.inference_mode()
    def step(self) -> None:
        """Starts a step, and finishes it. Where steps overlap, it finishes the one before and leaves this one open.

        The decoder is then at work while the host reads the last tokens and fills the grammars' masks.
        """
        step, earlier, self._open, started = self.scheduler.schedule(), self._open, None, time.monotonic()
        try:
            if step.prompts or step.evicted:
                self.scheduler.keep_features(*self._runner.encode(step))
            awaited = self._sampler.last_tokens if self._overlaps else None
            output = self._runner.forward(step, awaited, self._sampling(step)) if len(step.ids) else None
        except Exception as error:
            if not earlier or self._attempt(self._finish, earlier, earlier.step, step):
                self._recover(error, step)
        else:
            if (not earlier or self._attempt(self._finish, earlier, earlier.step, step)) and output:
                self._attempt(lambda output: self._sample(step, output, started), output, step)
        self.report()

    def report(self) -> None:
        """Hands over what has happened since the last report."""
        output, self.scheduler.output = self.scheduler.output, StepOutput()
        output.stats = self.stats()
        self._on_output(output)

    def stats(self) -> EngineStats:
        """Returns a snapshot of the counters. It is safe from any thread."""
        scheduler, work = self.scheduler, self._model.kernels.work
        return replace(
            scheduler.stats,
            running=len(self.table.running),
            waiting=len(scheduler.waiting),
            kv_blocks_used=scheduler.cache.blocks.used,
            encoder_cache_bytes=scheduler.encoder_cache.size,
            operations=work.operations,
            bytes_read=work.bytes_read,
        )

    def _sampling(self, step: Step) -> Indices | None:
        """Returns the sampler's settings for the sequences that a step brings to their end, if it may be recorded."""
        kernels, batch = self._model.kernels, step.batch
        if not (kernels.graphs or kernels.prompt_graphs):
            return None
        lengths = self.table.lengths[batch.rows]
        return self._sampler.settings(batch.rows * (batch.ends >= lengths), np.minimum(batch.ends, lengths + 1))

    def _sample(self, step: Step, output: Output, started: float) -> None:
        """Starts to sample a token for each sequence that the step brings to its end."""
        batch, table = step.batch, self.table
        if self._speculator:
            self._speculator.keep_states(batch, output)
        for sequence, *chunk in step.prompts:
            if sequence.row and (sequence.is_pooled or sequence.needs_every_position):
                result = (pool if sequence.is_pooled else score_prompt)(sequence, output, *chunk)
                if isinstance(result, Pooled):
                    self.scheduler.pooled(sequence, result)
                elif result:
                    self.scheduler.end(sequence.id, result)
        drafts = batch.ends - table.lengths[batch.rows]
        if not len(places := ((table.ids[batch.rows] == step.ids) & (drafts >= 0)).nonzero()[0]):
            return
        if output.recorded and not drafts[places].any():
            logits, settings = output.recorded
            rows = np.zeros(len(logits), np.int64)
            rows[places] = batch.rows[places]
            current = _Pass(step, places, logits, places, self._sampler(logits, rows, settings))
        else:
            ends = batch.offsets[places + 1]
            offsets, tokens = pack(ends - 1 - drafts[places], ends)
            current = self._start_pass(step, places, output.logits(tokens), offsets[:-1])
        if self._overlaps:
            self._open = current
        else:
            self._finish(current, None if step.prompts else started)

    def _start_pass(self, step: Step, places: Indices, logits: Tensor, logit_rows: Indices) -> _Pass:
        wanted = logits if len(logit_rows) == len(logits) else logits.index_select(0, upload(logit_rows, logits.device))
        return _Pass(step, places, logits, logit_rows, self._sampler(wanted, step.batch.rows[places]))

    def _finish(self, current: _Pass, started: float | None = None) -> None:
        """Waits for the tokens, and gives them to the scheduler.

        Draft tokens are checked from left to right, and the first mismatch discards the rest. Each token is sampled
        just as it would be in a step of its own.
        """
        step, (by_row, scores) = current.step, current.sampled()
        if self._speculator and started:
            self._speculator.cost.observe(step.batch.tokens, time.monotonic() - started)
        rows = step.batch.rows[current.places]
        is_kept, token_ids = self.table.ids[rows] == step.ids[current.places], by_row[rows]
        for place in (is_kept & (token_ids < 0)).nonzero()[0].tolist():
            sequence, is_kept[place] = self.table.sequences[rows[place]], False
            self.scheduler.end(sequence.id, failure(token_ids[place], sequence))
        places, self.scheduler.output.scores = current.places[is_kept], scores
        goes_on = self.scheduler.update(rows[is_kept], token_ids[is_kept], step.batch.ends[places])
        if goes_on.any():
            self.report()
            self._finish(
                self._start_pass(step, places[goes_on], current.logits, current.logit_rows[is_kept][goes_on] + 1)
            )

    def _attempt(self, work: Callable[..., None], argument: object, step: Step, later: Step | None = None) -> bool:
        """Does a part of a step, and says whether it succeeded. If not, the `later` step is lost with it."""
        try:
            work(argument)
        except Exception as error:
            self._recover(error, step, later)
            return False
        return True

    def _recover(self, error: Exception, step: Step, later: Step | None = None) -> None:
        logger.debug("A step of %d sequences failed.", len(step.ids), exc_info=error)
        self.scheduler.recover(VlmError(f"The model failed on this request: {summary(error)}."), step, later)
        for device in self._devices:
            device.release_memory()

    def _on_progress(self, sequence_id: int, progress: Encoding) -> None:
        self.scheduler.output.events.append((sequence_id, progress))
        self.report()


def wants_speculation(model: Model, settings: Settings) -> bool:
    is_usual = model.kernels.is_batch_invariant and not settings.async_scheduling
    return model.route == "fused" and (is_usual if settings.enable_speculation is None else settings.enable_speculation)


def _overlaps(model: Model, device: Device, settings: Settings, speculates: bool) -> bool:
    """Says whether each step is scheduled and started while the one before still runs."""
    if model.route != "fused" or speculates:  # both need a step's tokens on the host
        if settings.async_scheduling:
            where = "with speculation" if speculates else f"on the {model.route} route"
            logger.warning("async_scheduling has no effect %s.", where)
        return False
    return device.has_queue if settings.async_scheduling is None else settings.async_scheduling
