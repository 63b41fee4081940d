"""The engine: a scheduler and a model runner. One thread calls everything here, and owns the device."""

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError, summary
from vlm.core.events import Accepted, EngineFacts, EngineStats, Event, Finished
from vlm.devices.base import Device
from vlm.devices.ranks import Ranks
from vlm.engine.cache_manager import CacheManager
from vlm.engine.choices import ChoiceSearch
from vlm.engine.disk_cache import DiskCache
from vlm.engine.pending import PendingResult
from vlm.engine.runner import ModelRunner
from vlm.engine.scheduler import Events, Scheduler
from vlm.engine.sequence import SequenceState
from vlm.engine.sizing import scheduler_limits, size_pool
from vlm.engine.speculation import StepCost
from vlm.engine.step import SampledToken, SchedulerOutput
from vlm.engine.stopping import StopChecker
from vlm.models.batch import Model
from vlm.models.prompts.processor import PreparedRequest, Processor

logger = logging.getLogger(__name__)


class Engine:
    """Runs requests on one loaded model, and reports their events to `on_event` with each request's id."""

    def __init__(
        self,
        model: Model,
        processor: Processor,
        devices: Sequence[Device],
        settings: Settings,
        ranks: Ranks,
        disk_cache: DiskCache | None,
        on_event: Callable[[str, Event], None],
    ) -> None:
        self._model, self._processor, self._devices, self._on_event = model, processor, devices, on_event
        limits, kernels = scheduler_limits(settings, devices[0]), model.kernels
        limits = replace(limits, sequences=model.most_sequences or limits.sequences)
        specs = model.cache_specs(limits.block_size)
        working = model.working_bytes(limits.sequences, limits.tokens, limits.image_tokens)
        size = size_pool(
            settings, devices, limits, specs, processor.context, ranks.lowest, model.deferred_bytes, working
        )
        with torch.inference_mode():
            model.allocate_cache(size.shape)
        processor.context = size.shape.context
        prefix_cache = limits.prefix_cache and all(spec.is_shareable for spec in specs)
        cache = CacheManager(size.shape, size.idle_limit, prefix_cache, model.resumes_in_spans)
        step_cost = _step_cost(model, settings, bool(size.shape.states))
        self._overlaps = _overlaps(model, devices[0], settings, speculates=step_cost is not None)
        self._open: PendingResult | None = None
        self.scheduler = Scheduler(replace(limits, sequences=size.shape.sequences), cache, step_cost)
        self.runner = ModelRunner(model, processor.tokenizer, disk_cache, self._tell)
        self._sequence_ids = itertools.count()
        self._choices: dict[str, ChoiceSearch] = {}  # by the id of a choice, and by those of its running requests
        description = f"{model.route} route, {kernels.name} kernels, {kernels.arithmetic}"
        self.facts = EngineFacts(
            description=f"{description}, int{kernels.bits} weights" if kernels.bits else description,
            precision=kernels.precision,
            hardware=devices[0].name(),
            operations=kernels.operation_names,
            context=size.shape.context,
            sequences=size.shape.sequences,
            relative_speed=devices[0].relative_speed * ranks.size,
            faster_flag=next(iter(devices[0].faster_arithmetic()), None) if kernels.arithmetic == "float32" else None,
        )

    def step(self) -> None:
        """Starts a step and finishes it. Where steps overlap, it finishes the one before and leaves this one open."""
        batch, earlier, self._open = self.scheduler.schedule(), self._open, None
        try:
            pending = self.runner.execute(batch, earlier)
        except Exception as error:
            if not earlier or self._finish(earlier, batch):
                self._recover(error, batch)
            return
        if earlier and not self._finish(earlier, batch):
            return
        if self._overlaps and pending.leave_open():
            self.scheduler.run_ahead(batch, pending.result)
            self._open = pending
        else:
            self._finish(pending)

    def _finish(self, pending: PendingResult, later: SchedulerOutput | None = None) -> bool:
        """Waits for a step, and says whether it succeeded. If not, the `later` one is lost with it."""
        try:
            result = pending.wait()
        except Exception as error:
            self._recover(error, pending.batch, later)
            return False
        self._report(self.scheduler.update(pending.batch, result))
        return True

    def _recover(self, error: Exception, batch: SchedulerOutput, later: SchedulerOutput | None = None) -> None:
        logger.debug("A step of %d sequences failed.", len(batch.scheduled), exc_info=error)
        failure = VlmError(f"The model failed on this request: {summary(error)}.")
        self._report(self.scheduler.recover(batch, failure, later))
        for device in self._devices:
            device.release_memory()

    def add(self, request: PreparedRequest) -> None:
        self._on_event(request.id, Accepted(request.prompt.text, request.prompt.token_ids, request.sampling.n))
        if request.labels:
            self._choices[request.id] = search = ChoiceSearch(request)
            request = search.start()
            self._choices[request.id] = search
        self._queue(request)

    def _queue(self, request: PreparedRequest) -> None:
        spans, unfinished = self._model.bidirectional_spans(request.prompt), []
        for index in range(request.sampling.n):
            stop_checker = StopChecker(request, self._processor)
            sequence = SequenceState(next(self._sequence_ids), request, index, stop_checker, spans)
            # It takes over what another replica generated, which may be the whole answer.
            if not any(sequence.append(SampledToken(token)).finish_reason for token in request.resumed.get(index, ())):
                unfinished.append(sequence)
        if unfinished:
            self.scheduler.add(unfinished)
        else:
            self._on_event(request.id, Finished())

    def abort(self, request_id: str) -> None:
        if search := self._choices.get(request_id):
            self._end_choice(search, [Finished(aborted=True)])
        else:
            self._report(self.scheduler.end(request_id, Finished(aborted=True)))

    def stats(self) -> EngineStats:
        """Returns a snapshot of the counters. It is safe from any thread."""
        scheduler, work = self.scheduler, self._model.kernels.work
        return replace(
            scheduler.stats,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_blocks_used=scheduler.cache.blocks.used,
            encoder_cache_bytes=scheduler.encoder_cache.size,
            operations=work.operations,
            bytes_read=work.bytes_read,
        )

    def _report(self, events: Events) -> None:
        tell = self._tell if self._choices else self._on_event
        for request_id, event in events:
            tell(request_id, event)

    def _tell(self, request_id: str, event: Event) -> None:
        """Passes an event to the caller, or to the choice that its request is a part of."""
        if (search := self._choices.get(request_id)) is None:
            self._on_event(request_id, event)
            return
        passed_on = search.on_event(request_id, event)
        if isinstance(event, Finished):
            del self._choices[request_id]
        if isinstance(passed_on, Finished):
            self._end_choice(search, [passed_on])
        elif passed_on:
            self._on_event(search.request.id, passed_on)
        elif isinstance(event, Finished):
            for part in search.next_parts(is_alone=len(self.scheduler.running) <= len(search.running)):
                self._choices[part.id] = search
                self._queue(part)
            if not search.running:
                self._end_choice(search, search.answers())

    def _end_choice(self, search: ChoiceSearch, events: Iterable[Event]) -> None:
        for part_id in search.running:
            self.scheduler.end(part_id, Finished(aborted=True))
            del self._choices[part_id]
        del self._choices[search.request.id]
        for event in events:
            self._on_event(search.request.id, event)


def _step_cost(model: Model, settings: Settings, has_states: bool) -> StepCost | None:
    """Returns the cost model that speculation needs, or None if speculation is off."""
    if model.route != "fused" or has_states:  # a recurrent state cannot take a wrong draft back
        if settings.enable_speculation:
            where = "a model with recurrent layers" if has_states else f"the {model.route} route"
            logger.warning("enable_speculation has no effect on %s.", where)
        return None
    is_usual = model.kernels.is_batch_invariant and not settings.async_scheduling
    return StepCost() if (is_usual if settings.enable_speculation is None else settings.enable_speculation) else None


def _overlaps(model: Model, device: Device, settings: Settings, speculates: bool) -> bool:
    """Says whether each step is scheduled and started while the one before still runs."""
    if model.route != "fused" or speculates:  # both need a step's tokens on the host
        if settings.async_scheduling:
            where = "with speculation" if speculates else f"on the {model.route} route"
            logger.warning("async_scheduling has no effect %s.", where)
        return False
    return device.has_queue if settings.async_scheduling is None else settings.async_scheduling
