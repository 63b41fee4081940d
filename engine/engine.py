"""The engine takes token ids and encoder inputs, and returns token ids. One thread calls it, and owns the device."""

import logging
import time
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Items
from dataclasses import dataclass, replace

import numpy as np
import torch

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError, summary
from vlm.core.events import Encoding, EngineFacts, EngineStats, Pooled
from vlm.devices.base import Device
from vlm.devices.batch import Indices, pack
from vlm.devices.ranks import Ranks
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
from vlm.engine.sequences import SampleRows, Sequence, SequenceTable
from vlm.engine.sizing import size_engine
from vlm.engine.speculation import Speculator
from vlm.engine.step_cost import StepCost
from vlm.models.model import Model, Output

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Pass:
    """A step's tokens, which the device may still be sampling."""

    step: Step
    places: Indices  # of the sequences that get any, among the step's
    firsts: Indices  # each one's first sample row
    sampled: Sampled
    started: float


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
        self._overlaps, self._speculator, self._last_sampled = _overlaps(model, devices[0], settings), None, 0.0
        if model.route == "fused" and settings.enable_speculation is not False:
            cost = StepCost(is_card=devices[0].has_queue)
            self._speculator = Speculator(self.table, shape, grammars.tokenizer, cost, draft_model)
        elif settings.enable_speculation:
            logger.warning("enable_speculation has no effect on the %s route.", model.route)
        cache = CacheManager(
            self.table, shape, idle_limit, limits.prefix_cache, model.resumes_in_spans, kernels.keep_every_state
        )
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
            description += f", with {draft_model.description}"
        self.facts = EngineFacts(
            description=description,
            precision=kernels.precision,
            hardware=devices[0].name(),
            operations=kernels.operation_names,
            context=shape.context,
            sequences=shape.sequences,
            relative_speed=devices[0].relative_speed * ranks.size,
            device="+".join(map(str, devices)),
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
        between = time.monotonic() - self._last_sampled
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
            if self._overlaps and self._speculator and output and not step.prompts:
                self._speculator.observe_host(between + time.monotonic() - started, step.batch.tokens)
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

    def _sample_rows(self, step: Step, places: Indices | slice) -> SampleRows:
        """Lists these sequences' samples. One that is not at its end is padding."""
        drafts, rows, ends = step.drafts[places], step.batch.rows[places], step.batch.ends[places]
        lengths = self.table.lengths[rows]
        rows, lengths = rows * (ends >= lengths), np.minimum(ends - drafts, lengths + 1)
        if step.batch.scored is None:
            return SampleRows(rows, drafts, lengths)
        depths = pack(np.zeros_like(drafts), drafts + 1)[1]
        return SampleRows(rows.repeat(drafts + 1), depths, lengths.repeat(drafts + 1) + depths)

    def _sampling(self, step: Step) -> Indices | None:
        """Returns the sampler's settings for a step, if it may be recorded."""
        kernels = self._model.kernels
        is_recorded = kernels.graphs or kernels.prompt_graphs
        return self._sampler.settings(self._sample_rows(step, slice(None))) if is_recorded else None

    def _sample(self, step: Step, output: Output, started: float) -> None:
        """Starts to sample for each sequence that the step brings to its end: a token, and one after each draft."""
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
        is_due = (table.ids[batch.rows] == step.ids) & (batch.ends >= table.lengths[batch.rows])
        if not len(places := is_due.nonzero()[0]):
            return
        samples, counts = self._sample_rows(step, places), step.drafts + 1
        is_wanted = is_due.repeat(counts)  # among the batch's scored tokens
        if output.recorded:
            logits, settings = output.recorded
            padded = np.zeros((len(samples), len(logits)), np.int64)
            padded[:, is_wanted.nonzero()[0]] = samples
            firsts, sampled = (counts.cumsum() - counts)[places], self._sampler(logits, SampleRows(*padded), settings)
        else:
            tokens = (batch.offsets[1:] - 1 if batch.scored is None else batch.scored)[is_wanted]
            logits = (output.best_logits if self._sampler.takes_only_best(samples.rows) else output.logits)(tokens)
            firsts, sampled = (samples.depths == 0).nonzero()[0], self._sampler(logits, samples)
        current = _Pass(step, places, firsts, sampled, started)
        if self._overlaps and not step.is_awaited:
            self._open = current
        else:
            if self.scheduler.output.ids:  # of the step before
                self.report()
            self._finish(current)

    def _finish(self, current: _Pass) -> None:
        """Waits for the tokens, and gives them to the scheduler, up to each sequence's first wrong draft."""
        step, places, at, (token_ids, scores) = current.step, current.places, current.firsts, current.sampled()
        earlier, self._last_sampled = self._last_sampled, time.monotonic()
        if self._speculator and not step.prompts:
            self._speculator.cost.observe(step.batch.tokens, self._last_sampled - max(earlier, current.started))
        while True:
            rows = step.batch.rows[places]
            is_kept = self.table.ids[rows] == step.ids[places]
            for index in (is_kept & (token_ids[at] < 0)).nonzero()[0].tolist():
                sequence, is_kept[index] = self.table.sequences[rows[index]], False
                self.scheduler.end(sequence.id, failure(token_ids[at[index]], sequence))
            places, at = places[is_kept], at[is_kept]
            each = zip(step.ids[places].tolist(), at.tolist(), strict=True) if scores else ()
            self.scheduler.output.scores = {sequence_id: scores[row] for sequence_id, row in each if row in scores}
            goes_on = self.scheduler.update(rows[is_kept], token_ids[at], step.batch.ends[places])
            if not goes_on.any():
                return
            places, at = places[goes_on], at[goes_on] + 1
            self.report()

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


def _overlaps(model: Model, device: Device, settings: Settings) -> bool:
    """Says whether a step may be scheduled and started while the one before still runs."""
    if model.route != "fused":  # it needs a step's tokens on the host
        if settings.async_scheduling:
            logger.warning("async_scheduling has no effect on the %s route.", model.route)
        return False
    return device.has_queue if settings.async_scheduling is None else settings.async_scheduling
