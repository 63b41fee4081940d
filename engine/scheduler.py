"""Decides what each step computes, and advances the sequences with its result. It holds no tensors."""

import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from vlm.core.errors import VlmError
from vlm.core.events import EngineStats, Event, Finished, Pooled, Prefilled
from vlm.core.lru import ByteCache
from vlm.engine.budget import SchedulerLimits, StepBudget
from vlm.engine.cache_manager import CacheManager
from vlm.engine.sequence import SequenceState
from vlm.engine.speculation import StepCost, add_drafts
from vlm.engine.step import ScheduledTokens, SchedulerOutput, StepResult

Events = list[tuple[str, Event]]  # each with its request's id


class Scheduler:
    """Fills each step with decodes first, then prompts, within the limits. Only this class changes a sequence."""

    def __init__(self, limits: SchedulerLimits, cache: CacheManager, step_cost: StepCost | None) -> None:
        """Without `step_cost`, nothing is drafted."""
        self.limits, self.cache, self._step_cost = limits, cache, step_cost
        self.stats = EngineStats(kv_blocks=cache.blocks.size)
        self.waiting: deque[SequenceState] = deque()
        self.running: dict[int, SequenceState] = {}  # by id, oldest first
        # The runner has the features, and drops those that this evicts.
        self.encoder_cache = ByteCache[None](limits.encoder_cache_bytes if limits.encoder_cache else 0)
        self._unfinished: dict[str, list[SequenceState]] = {}  # by request
        self._max_running = limits.sequences  # lowered after a step fails
        self._released: list[int] = []
        self._evicted: list[Hashable] = []
        self._ahead: SchedulerOutput | None = None

    @property
    def has_work(self) -> bool:
        """Says whether a step would compute or free anything."""
        return bool(self._unfinished or self._released or self._evicted)

    def add(self, sequences: Sequence[SequenceState]) -> None:
        """Queues the sequences of one request. One that scores a label goes first, while its prompt is cached."""
        if not self._unfinished:
            self._max_running = self.limits.sequences
        self._unfinished[sequences[0].request.id] = list(sequences)
        (self.waiting.extendleft if sequences[0].request.forced else self.waiting.extend)(sequences)

    def end(self, request_id: str, ending: Finished) -> Events:
        """Ends a request now, unless it is over."""
        sequences = self._unfinished.pop(request_id, [])
        for sequence in sequences:
            self._remove(sequence)
        self._trim_encoder_cache()
        return [(request_id, ending)] if sequences else []

    def schedule(self) -> SchedulerOutput:
        step, preemptions = StepBudget(self.limits, self.encoder_cache), self.stats.preemptions
        in_prompts, block_size = [], self.limits.block_size
        for sequence in list(self.running.values()):
            end = sequence.computed + 1
            if not sequence.is_decoding:
                in_prompts.append(sequence)
            elif step.is_full or end >= sequence.stop_checker.max_length:  # an awaited token may be its last
                continue
            elif end % block_size > 1:  # it neither starts a block nor completes one
                step.add_decode(sequence)
            elif self._make_room(sequence):
                self._add(step, sequence, end)
        for sequence in in_prompts:
            if sequence.id in self.running:
                self._continue_prompt(step, sequence)
        if preemptions == self.stats.preemptions:
            self._admit(step)
        if self._step_cost and not step.prompts:  # a prompt leaves no arithmetic to spare
            add_drafts(step, self._step_cost, partial(self._make_room_for_draft, step))
        self.stats.encoder_cache_hits += step.encoder_cache_hits
        released, evicted, self._released, self._evicted = self._released, self._evicted, [], []
        new = tuple(sequence.introduction() for sequence in step.ends if not sequence.blocks_sent)
        scheduled = tuple(self._describe(step, sequence) for sequence in step.ends)
        encodes = tuple(step.encodes.values())
        return SchedulerOutput(tuple(released), tuple(evicted), new, encodes, scheduled, not step.prompts)

    def run_ahead(self, batch: SchedulerOutput, result: StepResult) -> None:
        """Takes a started step as done, so that the next can be scheduled. `update` brings its tokens later."""
        self._ahead = batch
        self._keep_features(result)
        for scheduled in batch.scheduled:
            if sequence := self.running.get(scheduled.sequence_id):
                self._take_as_computed(sequence, scheduled)
                sequence.awaited = int(scheduled.end == len(sequence.token_ids))
                self.cache.advance(sequence)

    def update(self, batch: SchedulerOutput, result: StepResult) -> Events:
        """Advances the batch's sequences, and returns what their requests should be told."""
        if not batch.scheduled:
            return []
        self._count(batch, result)
        if is_new := batch is not self._ahead:
            self._keep_features(result)
        events: Events = []
        for scheduled in batch.scheduled:
            if sequence := self.running.get(scheduled.sequence_id):  # unless it has ended or was preempted since
                sequence.awaited = 0
                if is_new:
                    self._take_as_computed(sequence, scheduled)
                self._advance(sequence, result, events)
                if is_new and sequence.id in self.running:
                    self.cache.advance(sequence)
        self._ahead = None
        self._trim_encoder_cache()
        return events

    def recover(self, batch: SchedulerOutput, error: VlmError, later: SchedulerOutput | None = None) -> Events:
        """Handles a step that failed: halves the batch, as running out of memory needs, until one request is left.

        `later` is a step that was scheduled on top of it.
        """
        suspects = [self.running[one.sequence_id] for one in batch.scheduled if one.sequence_id in self.running]
        while self.running:
            self._requeue(self._youngest())
        self.cache.forget_prefixes()  # the step's blocks were published but never filled
        for encode in (*batch.encodes, *(later.encodes if later else ())):
            self.encoder_cache.discard(encode.key)
            self._evicted.append(encode.key)
        if len(suspects) != 1:
            self._max_running = len(suspects) // 2 or self._max_running
            return []
        self._max_running = self.limits.sequences
        return self.end(suspects[0].request.id, Finished(error))

    def _keep_features(self, result: StepResult) -> None:
        for key, size in result.feature_bytes.items():
            self.encoder_cache.put(key, None, size)

    def _take_as_computed(self, sequence: SequenceState, scheduled: ScheduledTokens) -> None:
        sequence.computed = end = scheduled.end - len(scheduled.draft_token_ids)
        if end % self.limits.block_size == 0:  # its last token may have been awaited, when the step was scheduled
            self.cache.publish(sequence, end - 1, end)

    def _describe(self, step: StepBudget, sequence: SequenceState) -> ScheduledTokens:
        start, end = sequence.computed, step.ends[sequence]
        if (
            start >= len(sequence.prompt.token_ids)
            and (sequence.blocks_sent, sequence.window_blocks_sent)
            == (len(sequence.blocks), len(sequence.window_blocks))
            and not (step.drafts or sequence.restored_state)
        ):  # most of a large batch
            return ScheduledTokens(sequence.id, start, end, (), (), (sequence.state, sequence.state), (), ())
        new_blocks = tuple(sequence.blocks[sequence.blocks_sent :])
        new_window_blocks = tuple(sequence.window_blocks[sequence.window_blocks_sent :])
        sequence.blocks_sent, sequence.window_blocks_sent = len(sequence.blocks), len(sequence.window_blocks)
        states, drafts = (sequence.restored_state or sequence.state, sequence.state), step.drafts.get(sequence, ())
        keys = tuple(self._encoder_keys(sequence, start, end))
        for key in keys:
            self.encoder_cache.touch(key)
        return ScheduledTokens(sequence.id, start, end, new_blocks, new_window_blocks, states, tuple(drafts), keys)

    def _count(self, batch: SchedulerOutput, result: StepResult) -> None:
        stats, tokens = self.stats, batch.tokens
        stats.steps += 1
        stats.largest_step_sequences = max(stats.largest_step_sequences, len(batch.scheduled))
        stats.largest_step_tokens = max(stats.largest_step_tokens, tokens)
        stats.encoder_cache_hits += result.disk_hits
        stats.encoded_units += len(batch.encodes) - result.disk_hits
        if self._step_cost and batch.is_decode_only:
            stats.guessed_tokens += tokens - len(batch.scheduled)
            self._step_cost.observe(tokens, result.seconds)

    def _advance(self, sequence: SequenceState, result: StepResult, events: Events) -> None:
        request_id = sequence.request.id
        for position, outcome in enumerate(result.outcomes.get(sequence.id, ())):
            if isinstance(outcome, VlmError):
                events += self.end(request_id, Finished(outcome))
                return
            if position:  # the token before this one was drafted, so it is computed already
                self.cache.publish(sequence, sequence.computed, len(sequence))
                sequence.computed = len(sequence)
                self.stats.confirmed_tokens += 1
            if sequence.index == sequence.generated == 0 and not sequence.request.forced:
                events.append((request_id, self._prefilled(sequence, result)))
            if self._step_cost and not sequence.proposers:
                sequence.start_proposing()
            if isinstance(outcome, Pooled):
                events += [(request_id, outcome), *self._finish(sequence)]
                return
            events.append((request_id, token := sequence.append(outcome)))
            self.stats.generated_tokens += 1
            if token.finish_reason:
                events += self._finish(sequence)
                return

    def _prefilled(self, sequence: SequenceState, result: StepResult) -> Prefilled:
        cached, seconds = sequence.cached_tokens or 0, time.monotonic() - (sequence.first_scheduled or 0)
        self.stats.prompt_tokens += len(sequence)
        self.stats.cached_tokens += cached
        return Prefilled(cached, result.prompt_logprobs.get(sequence.id), seconds)

    def _finish(self, sequence: SequenceState) -> Events:
        self._remove(sequence)
        siblings = self._unfinished[sequence.request.id]
        siblings.remove(sequence)
        if siblings:
            return []
        del self._unfinished[sequence.request.id]
        self._max_running = min(self._max_running + 1, self.limits.sequences)
        return [(sequence.request.id, Finished())]

    def _remove(self, sequence: SequenceState) -> None:
        if self.running.pop(sequence.id, None) is None:
            self.waiting.remove(sequence)
            return
        self.cache.release(sequence)
        self._released.append(sequence.id)

    def _requeue(self, sequence: SequenceState) -> None:
        self._remove(sequence)
        self.waiting.appendleft(sequence)

    def _youngest(self) -> SequenceState:
        return next(reversed(self.running.values()))

    def _preempt(self) -> SequenceState:
        self._requeue(youngest := self._youngest())
        self.stats.preemptions += 1
        return youngest

    def _make_room(self, sequence: SequenceState) -> bool:
        """Finds a block for the next token. When there is none, the youngest sequence is preempted."""
        while sequence.id in self.running and not self.cache.grow(sequence, len(sequence)):
            self._preempt()
        return sequence.id in self.running

    def _make_room_for_draft(self, step: StepBudget, sequence: SequenceState) -> bool:
        """Finds a slot for one more draft token, if that takes nothing from another sequence."""
        return not step.is_full and self.cache.grow(sequence, step.ends[sequence] + 1, spare=len(self.running))

    def _continue_prompt(self, step: StepBudget, sequence: SequenceState) -> None:
        while (end := step.chunk_end(sequence, sequence.computed, self.cache.reach(sequence))) == sequence.computed:
            # It waits for room, unless nothing else can run either: then others hold the windowed blocks.
            if step.ends or self._preempt() is sequence:
                return
        self._add(step, sequence, end)

    def _admit(self, step: StepBudget) -> None:
        passed_over = 0
        # Only so many are looked at, so a step's cost does not grow with the queue.
        while passed_over < min(len(self.waiting), self.limits.sequences):
            if len(self.running) >= self._max_running or step.is_full:
                return
            sequence = self.waiting[passed_over]
            hit = self.cache.find(sequence)
            start = len(hit.blocks) * self.limits.block_size
            end = step.chunk_end(sequence, start, len(sequence))
            if not self.limits.chunked_prefill and end < len(sequence):
                return
            if self.cache.is_coming(hit, self.running.values()) or step.waits_for_tower(sequence, start, end):
                passed_over += 1
                continue
            end = step.chunk_end(sequence, start, self.cache.reach(sequence, hit))
            if end == start or not self.cache.admit(sequence, hit, end, spare=len(self.running)):
                return
            del self.waiting[passed_over]
            if sequence.cached_tokens is None:
                sequence.cached_tokens, sequence.first_scheduled = start, time.monotonic()
            self.running[sequence.id] = sequence
            self._add(step, sequence, end)

    def _add(self, step: StepBudget, sequence: SequenceState, end: int) -> None:
        self.cache.grow(sequence, end)
        step.add(sequence, end)
        # Published before they are filled: a layer writes all its keys before it reads any, so prompts that arrive
        # together can share a prefix within one step.
        self.cache.publish(sequence, sequence.computed, end - sequence.awaited)

    def _encoder_keys(self, sequence: SequenceState, start: int, end: int) -> Iterator[Hashable]:
        return (sequence.encoder_key(one, self.limits.encoder_cache) for one in sequence.prompt.inputs_in(start, end))

    def _trim_encoder_cache(self) -> None:
        """Evicts down to the budget. An input that a sequence is in the middle of stays, even past it."""
        if self.encoder_cache.size > self.encoder_cache.capacity:
            in_use = {key for s in self.running.values() for key in self._encoder_keys(s, s.computed, s.computed)}
            self._evicted += self.encoder_cache.trim(in_use)
