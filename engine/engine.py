"""The step loop. One thread calls everything here, and owns the device."""

import logging
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import cast

import torch

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError, summary
from vlm.core.events import Accepted, Encoding, EngineFacts, EngineStats, Finished, Listener, Pooled, Prefilled
from vlm.core.plan import Span
from vlm.devices.base import Device
from vlm.devices.ranks import Ranks
from vlm.engine.answer import Answer
from vlm.engine.block_pool import BlockPool
from vlm.engine.disk_cache import DiskCache
from vlm.engine.encoder_cache import EncoderCache
from vlm.engine.forward import run_spans
from vlm.engine.guesses import Guesser
from vlm.engine.readout import Choice, read_out
from vlm.engine.scheduler import Scheduler, Step
from vlm.engine.sizing import scheduler_limits, size_pool
from vlm.engine.speculation import StepCost, add_guesses
from vlm.models.batch import Features, Model
from vlm.models.prepared import PlacedUnit
from vlm.models.processor import PreparedRequest, Processor

logger = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        model: Model,
        processor: Processor,
        devices: Sequence[Device],
        settings: Settings,
        ranks: Ranks,
        disk_cache: DiskCache | None,
    ) -> None:
        self._model, self._processor, self._devices, self._seed = model, processor, devices, settings.seed
        self._disk_cache, device = disk_cache, devices[0]
        size = size_pool(settings, devices, model.block_bytes, processor.context, ranks.lowest)
        with torch.inference_mode():
            model.allocate_cache(size.shape)
        processor.context = size.shape.context
        kernels, dtype = model.kernels, str(model.kernels.dtype).removeprefix("torch.")
        self.facts = EngineFacts(
            description=f"{model.route} route, {kernels.name} kernels, {dtype}"
            + f", {kernels.precision} weights" * bool(kernels.bits),
            precision=kernels.precision,
            hardware=device.name(),
            operations=kernels.operation_names,
            context=size.shape.context,
            sequences=size.shape.sequences,
            relative_speed=device.relative_speed * ranks.size,
        )
        self._stats = EngineStats(kv_blocks=size.shape.blocks)
        self._encoder_cache = EncoderCache(settings.encoder_cache_size, settings.enable_encoder_cache)
        pool = BlockPool(size.shape.blocks, size.idle_limit)
        limits = scheduler_limits(settings, device)
        limits = replace(
            limits,
            prefix_cache=limits.prefix_cache and model.reuses_prefixes,
            sequences=model.most_sequences or limits.sequences,
        )
        self.scheduler = Scheduler(limits, pool, self._encoder_cache, self._stats)
        self._unfinished: dict[str, list[Answer]] = {}
        speculates = kernels.is_batch_invariant if settings.enable_speculation is None else settings.enable_speculation
        self._step_cost = StepCost() if speculates and model.route == "fused" else None
        if settings.enable_speculation and not self._step_cost:
            logger.warning("enable_speculation has no effect on the %s route.", model.route)

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished)

    def stats(self) -> EngineStats:
        """Safe from any thread."""
        scheduler = self.scheduler
        return replace(
            self._stats,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_blocks_used=scheduler.pool.used,
            encoder_cache_bytes=self._encoder_cache.size,
            operations=self._model.kernels.work.operations,
            bytes_read=self._model.kernels.work.bytes_read,
        )

    def add(self, request: PreparedRequest, listener: Listener) -> None:
        answers = [Answer(request, index, listener, self._processor, self._seed) for index in range(request.sampling.n)]
        listener(Accepted(request.prompt.text, request.prompt.token_ids, len(answers)))
        if not (answers := [answer for answer in answers if answer.resume(request.resumed.get(answer.index, ()))]):
            listener(Finished())
            return
        if not self._unfinished:
            self.scheduler.max_running = self.scheduler.limits.sequences
        for answer in answers:
            answer.unbroken = self._model.unbroken(request.prompt)
        self._unfinished[request.id] = answers
        self.scheduler.waiting.extend(answers)

    def end(self, request_id: str, ending: Finished) -> None:
        """End a request now, unless it is over."""
        answers = self._unfinished.pop(request_id, [])
        for answer in answers:
            self.scheduler.remove(answer)
        self._encoder_cache.trim_around(self.scheduler.running)
        if answers:
            answers[0].listener(ending)

    @torch.inference_mode()
    def step(self) -> None:
        step = self.scheduler.schedule()
        spans = cast(dict[Answer, Span], step.spans)
        started, answers = time.monotonic(), list(spans)
        for answer in answers:
            answer.first_scheduled = answer.first_scheduled or started
        if cost := None if step.prompts else self._step_cost:  # a prompt leaves no arithmetic to spare
            add_guesses(step, answers, self.scheduler, cost)
            self._stats.guessed_tokens += step.tokens - len(answers)
        try:
            self._encode_images(step)
            rounds = read_out(spans, run_spans(self._model, spans, self._encoder_cache), self._processor.tokenizer)
            choices = next(rounds)
        except Exception as error:
            self._recover(answers, error)
            return
        if cost:
            cost.observe(step.tokens, time.monotonic() - started)
        stats = self._stats
        stats.steps += 1
        stats.largest_step_sequences = max(stats.largest_step_sequences, len(spans))
        stats.largest_step_tokens = max(stats.largest_step_tokens, step.tokens)
        for answer, span in spans.items():
            answer.computed = span.end - len(answer.guesses)
        self._encoder_cache.trim_around(self.scheduler.running)
        while choices:
            for answer, choice in choices.items():
                if answer.request.id in self._unfinished:
                    self._record(answer, choice)
                    self._check_guess(answer)
            try:
                choices = next(rounds, {})
            except Exception as error:
                self._recover(answers, error)
                return

    def _check_guess(self, answer: Answer) -> None:
        if answer.guesses and answer.blocks and answer.guesses.pop(0) == answer.token_ids[-1]:
            self.scheduler.confirm(answer)
            self._stats.confirmed_tokens += 1
        else:
            answer.guesses.clear()

    def _encode_images(self, step: Step) -> None:
        missing: list[tuple[Hashable, Answer, PlacedUnit]] = []
        for key, (sequence, placed) in step.encodes.items():
            if self._disk_cache and (features := self._disk_cache.get(placed.unit.key)):
                self._stats.encoder_cache_hits += 1
                self._keep(key, features)
            else:
                missing.append((key, cast(Answer, sequence), placed))
        for first in range(0, len(missing), size := self._model.units_at_once):
            group = missing[first : first + size]
            _, answer, placed = group[0]
            answer.listener(Encoding(answer.prompt.units.index(placed), len(answer.prompt.units)))
            encoded = self._model.encode([placed.unit for _, _, placed in group])
            for (key, answer, placed), features in zip(group, encoded, strict=True):
                self._stats.encoded_units += 1
                self._keep(key, features)
                if self._disk_cache:
                    self._disk_cache.put(placed.unit.key, features)
                answer.listener(Encoding(answer.prompt.units.index(placed) + 1, len(answer.prompt.units)))

    def _keep(self, key: Hashable, features: Features) -> None:
        # Even an empty entry weighs something, or those would pile up for ever.
        self._encoder_cache.put(key, features, sum(rows.nbytes for rows in features.values()) or 2**20)

    def _record(self, answer: Answer, choice: Choice) -> None:
        if isinstance(choice, VlmError):
            self.end(answer.request.id, Finished(choice))
            return
        if answer.index == 0 and answer.generated == 0:
            answer.needs_every_position = False
            self._stats.prompt_tokens += answer.prompt_length
            self._stats.cached_tokens += answer.cached_tokens or 0
            seconds = time.monotonic() - (answer.first_scheduled or 0)
            answer.listener(Prefilled(answer.cached_tokens or 0, answer.prompt_logprobs, seconds))
        if isinstance(choice, Pooled):
            answer.listener(choice)
            self.end(answer.request.id, Finished())
            return
        self._stats.generated_tokens += 1
        if self._step_cost and not answer.guesser:
            answer.guesser = Guesser(answer.token_ids)
        token = answer.append(*choice)
        answer.listener(token)
        if token.finish_reason:
            self.scheduler.remove(answer)
            siblings = self._unfinished[answer.request.id]
            siblings.remove(answer)
            if not siblings:
                del self._unfinished[answer.request.id]
                self.scheduler.max_running = min(self.scheduler.max_running + 1, self.scheduler.limits.sequences)
                answer.listener(Finished())

    def _recover(self, suspects: list[Answer], error: Exception) -> None:
        """Halve the batch until the step works, as after running out of memory, or one request is left to blame."""
        logger.debug("A step of %d sequences failed.", len(suspects), exc_info=True)
        scheduler = self.scheduler
        scheduler.requeue_running()
        for answer in suspects:
            answer.guesses.clear()
        for device in self._devices:
            device.release_memory()
        if len(suspects) > 1:
            scheduler.max_running = len(suspects) // 2
            return
        scheduler.max_running = scheduler.limits.sequences
        failure = VlmError(f"The model failed on this request: {summary(error)}.")
        self.end(suspects[0].request.id, Finished(failure))
