"""The step loop. One thread calls everything here, and owns the device."""

import logging
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError, summary
from vlm.core.events import Accepted, Encoding, EngineStats, Finished, Listener, Prefilled, TokenLogprobs
from vlm.core.plan import Span
from vlm.devices.base import Device
from vlm.engine.answer import Answer
from vlm.engine.block_pool import BlockPool
from vlm.engine.encoder_cache import EncoderCache
from vlm.engine.forward import run_spans
from vlm.engine.sampler import NOT_FINITE, sample, token_logprobs
from vlm.engine.scheduler import Scheduler, Step
from vlm.engine.sizing import scheduler_limits, size_pool
from vlm.models.model import Model
from vlm.models.processor import PreparedRequest, Processor

logger = logging.getLogger(__name__)

_SCORED_ROWS = 64  # prompt positions whose logits exist at once

Choice = tuple[int, TokenLogprobs | None] | VlmError


class Engine:
    def __init__(self, model: Model, processor: Processor, device: Device, settings: Settings) -> None:
        self._model, self._processor, self._device, self._seed = model, processor, device, settings.seed
        shape = model.architecture
        block_bytes = model.kernels.block_bytes(shape.layers, shape.heads, settings.block_size)
        size = size_pool(settings, device, block_bytes, processor.context)
        model.decoder.allocate_cache(size.blocks, settings.block_size)
        processor.context = size.context
        self._stats = EngineStats(kv_blocks=size.blocks)
        self._encoder_cache = EncoderCache(settings.encoder_cache_size, settings.enable_encoder_cache)
        pool = BlockPool(size.blocks, size.idle_limit)
        self.scheduler = Scheduler(scheduler_limits(settings, device), pool, self._encoder_cache, self._stats)
        self._unfinished: dict[str, list[Answer]] = {}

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
        )

    def add(self, request: PreparedRequest, listener: Listener) -> None:
        answers = [Answer(request, index, listener, self._processor, self._seed) for index in range(request.sampling.n)]
        if not self._unfinished:
            self.scheduler.max_running = self.scheduler.limits.sequences
        self._unfinished[request.id] = answers
        self.scheduler.waiting.extend(answers)
        listener(Accepted(request.prompt.text, request.prompt.token_ids, len(answers)))

    def end(self, request_id: str, ending: Finished) -> None:
        """Abort or fail a request, unless it is over."""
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
        try:
            self._encode_images(step)
            choices = self._choose(spans, run_spans(self._model, step.spans, self._encoder_cache))
        except Exception as error:
            self._recover(list(spans), error)
            return
        stats = self._stats
        stats.steps += 1
        stats.largest_step_sequences = max(stats.largest_step_sequences, len(spans))
        stats.largest_step_tokens = max(stats.largest_step_tokens, step.tokens)
        for answer, span in spans.items():
            answer.computed = span.end
        self._encoder_cache.trim_around(self.scheduler.running)
        for answer, choice in choices.items():
            if answer.request.id in self._unfinished:
                self._record(answer, choice)

    def _encode_images(self, step: Step) -> None:
        for key, (sequence, placed) in step.encodes.items():
            assert self._model.tower
            listener, units = cast(Answer, sequence).listener, sequence.prompt.units
            done = units.index(placed)
            listener(Encoding(done, len(units)))
            features = self._model.tower.encode(placed.unit)
            self._encoder_cache.put(key, features, features.nbytes)
            self._stats.encoded_units += 1
            listener(Encoding(done + 1, len(units)))

    def _choose(self, spans: dict[Answer, Span], hidden: Tensor) -> dict[Answer, Choice]:
        """The next token of every sequence that this step brings to its end."""
        choices: dict[Answer, Choice] = {}
        last_rows: dict[Answer, int] = {}
        offset = 0
        for answer, span in spans.items():
            if answer.needs_every_position and not self._score_prompt(
                answer, span, hidden[offset : offset + len(span)]
            ):
                choices[answer] = VlmError(NOT_FINITE)
            elif span.end == len(answer):
                last_rows[answer] = offset + len(span) - 1
            offset += len(span)
        if not last_rows:
            return choices
        answers = list(last_rows)
        logits = self._model.decoder.logits(hidden if len(answers) == offset else hidden[list(last_rows.values())])
        # Reported log-probabilities are the model's own, from before any penalty or temperature.
        raw = {a: logits[row].log_softmax(-1) for row, a in enumerate(answers) if a.sampling.logprobs is not None}
        for answer, token in zip(answers, sample(logits, answers), strict=True):
            if isinstance(token, VlmError):
                choices[answer] = token
            elif (top := answer.sampling.logprobs) is None:
                choices[answer] = (token, None)
            else:
                choices[answer] = (token, token_logprobs(raw[answer], token, top, self._processor.tokenizer.decode))
        return choices

    def _score_prompt(self, answer: Answer, span: Span, hidden: Tensor) -> bool:
        """Adds the log-probabilities of the prompt tokens that these positions predict. False if not finite."""
        scores, top = answer.prompt_logprobs, answer.sampling.prompt_logprobs
        assert scores is not None and top is not None
        end = min(span.end, answer.prompt_length - 1)
        while (first := len(scores) - 1) < end:  # a preempted prompt has some already
            logits = self._model.decoder.logits(
                hidden[first - span.start : min(end, first + _SCORED_ROWS) - span.start]
            )
            if not logits.sum().isfinite():
                return False
            for row in logits.log_softmax(-1):
                scores.append(token_logprobs(row, answer.token_ids[len(scores)], top, self._processor.tokenizer.decode))
        return True

    def _record(self, answer: Answer, choice: Choice) -> None:
        if isinstance(choice, VlmError):
            self.end(answer.request.id, Finished(choice))
            return
        if answer.index == 0 and answer.generated == 0:
            answer.needs_every_position = False
            self._stats.prompt_tokens += answer.prompt_length
            self._stats.cached_tokens += answer.cached_tokens or 0
            answer.listener(Prefilled(answer.cached_tokens or 0, answer.prompt_logprobs))
        self._stats.generated_tokens += 1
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
        self._device.release_memory()
        if len(suspects) > 1:
            scheduler.max_running = len(suspects) // 2
            return
        scheduler.max_running = scheduler.limits.sequences
        failure = VlmError(f"The model failed on this request: {summary(error)}.")
        self.end(suspects[0].request.id, Finished(failure))
