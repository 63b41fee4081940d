"""Decides what each step computes, and advances the sequences with its result. It holds no tensors."""

import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from vlm.core.errors import VlmError
from vlm.core.events import EngineStats, Event, Finished, Pooled, Prefilled
from vlm.core.lru import ByteCache
from vlm.engine.block_pool import BlockPool
from vlm.engine.budget import SchedulerLimits, StepBudget
from vlm.engine.proposers import make_proposers
from vlm.engine.sequence import SequenceState
from vlm.engine.speculation import StepCost, add_drafts
from vlm.engine.step import ScheduledTokens, SchedulerOutput, StepResult

Events = list[tuple[str, Event]]  # each with its request's id


class Scheduler:
    """Fills each step with decodes first, then prompts, within the limits. Only this class changes a sequence."""

    def __init__(self, limits: SchedulerLimits, pool: BlockPool, step_cost: StepCost | None) -> None:
        """Without `step_cost`, nothing is drafted."""
        self.limits, self.pool, self._step_cost = limits, pool, step_cost
        self.stats = EngineStats(kv_blocks=pool.size)
        self.waiting: deque[SequenceState] = deque()
        self.running: dict[int, SequenceState] = {}  # by id, oldest first
        # The runner has the features, and drops those that this evicts.
        self.encoder_cache = ByteCache[None](limits.encoder_cache_bytes if limits.encoder_cache else 0)
        self._unfinished: dict[str, list[SequenceState]] = {}  # by request
        self._max_running = limits.sequences  # lowered after a step fails
        self._released: list[int] = []
        self._evicted: list[Hashable] = []

    @property
    def has_work(self) -> bool:
        """Says whether a step would compute or free anything."""
        return bool(self._unfinished or self._released or self._evicted)

    def add(self, sequences: Sequence[SequenceState]) -> None:
        """Queues the sequences of one request."""
        if not self._unfinished:
            self._max_running = self.limits.sequences
        self._unfinished[sequences[0].request.id] = list(sequences)
        self.waiting.extend(sequences)

    def end(self, request_id: str, ending: Finished) -> Events:
        """Ends a request now, unless it is over."""
        sequences = self._unfinished.pop(request_id, [])
        for sequence in sequences:
            self._remove(sequence)
        self._trim_encoder_cache()
        return [(request_id, ending)] if sequences else []

    def schedule(self) -> SchedulerOutput:
        step, preemptions = StepBudget(self.limits, self.encoder_cache), self.stats.preemptions
        for sequence in list(self.running.values()):
            if sequence.is_decoding and not step.is_full and self._make_room(sequence):
                self._add(step, sequence, len(sequence))
        for sequence in self.running.values():
            if not sequence.is_decoding:
                self._add(step, sequence, step.chunk_end(sequence, sequence.computed))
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

    def update(self, batch: SchedulerOutput, result: StepResult) -> Events:
        """Advances the batch's sequences, and returns what their requests should be told."""
        if not batch.scheduled:
            return []
        self._count(batch, result)
        for key, size in result.feature_bytes.items():
            self.encoder_cache.put(key, None, size)
        events: Events = []
        for scheduled in batch.scheduled:
            if sequence := self.running.get(scheduled.sequence_id):  # unless another of its request has failed
                sequence.computed = scheduled.end - len(scheduled.draft_token_ids)
                events += ((sequence.request.id, event) for event in self._advance(sequence, result))
        self._trim_encoder_cache()
        return events

    def recover(self, batch: SchedulerOutput, error: VlmError) -> Events:
        """Handles a step that failed: halves the batch, as running out of memory needs, until one request is left."""
        suspects = [self.running[scheduled.sequence_id] for scheduled in batch.scheduled]
        while self.running:
            self._requeue(self._youngest())
        self.pool.forget_prefixes()  # the step's blocks were published but never filled
        self._evicted += (encode.key for encode in batch.encodes)
        if len(suspects) > 1:
            self._max_running = len(suspects) // 2
            return []
        self._max_running = self.limits.sequences
        return self.end(suspects[0].request.id, Finished(error))

    def _describe(self, step: StepBudget, sequence: SequenceState) -> ScheduledTokens:
        start, end = sequence.computed, step.ends[sequence]
        new_blocks, sequence.blocks_sent = tuple(sequence.blocks[sequence.blocks_sent :]), len(sequence.blocks)
        keys = tuple(self._encoder_keys(sequence, start, end))
        for key in keys:
            self.encoder_cache.touch(key)
        return ScheduledTokens(sequence.id, start, end, new_blocks, tuple(step.drafts.get(sequence, ())), keys)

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

    def _advance(self, sequence: SequenceState, result: StepResult) -> Iterator[Event]:
        for position, outcome in enumerate(result.outcomes.get(sequence.id, ())):
            if isinstance(outcome, VlmError):
                yield from (event for _, event in self.end(sequence.request.id, Finished(outcome)))
                return
            if position:  # the token before this one was drafted, so it is computed already
                self._publish(sequence, sequence.computed, len(sequence))
                sequence.computed = len(sequence)
                self.stats.confirmed_tokens += 1
            if sequence.index == sequence.generated == 0:
                yield self._prefilled(sequence, result)
            if self._step_cost and not sequence.proposers:
                sequence.proposers = make_proposers(sequence.token_ids, sequence.stop_checker.grammar)
            event = outcome if isinstance(outcome, Pooled) else sequence.append(outcome)
            self.stats.generated_tokens += not isinstance(event, Pooled)
            yield event
            if isinstance(event, Pooled) or event.finish_reason:
                yield from self._finish(sequence)
                return

    def _prefilled(self, sequence: SequenceState, result: StepResult) -> Prefilled:
        cached, seconds = sequence.cached_tokens or 0, time.monotonic() - (sequence.first_scheduled or 0)
        self.stats.prompt_tokens += len(sequence)
        self.stats.cached_tokens += cached
        return Prefilled(cached, result.prompt_logprobs.get(sequence.id), seconds)

    def _finish(self, sequence: SequenceState) -> Iterator[Finished]:
        self._remove(sequence)
        siblings = self._unfinished[sequence.request.id]
        siblings.remove(sequence)
        if not siblings:
            del self._unfinished[sequence.request.id]
            self._max_running = min(self._max_running + 1, self.limits.sequences)
            yield Finished()

    def _remove(self, sequence: SequenceState) -> None:
        if self.running.pop(sequence.id, None) is None:
            self.waiting.remove(sequence)
            return
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.blocks_sent, sequence.computed = [], 0, 0
        self._released.append(sequence.id)

    def _requeue(self, sequence: SequenceState) -> None:
        self._remove(sequence)
        self.waiting.appendleft(sequence)

    def _youngest(self) -> SequenceState:
        return next(reversed(self.running.values()))

    def _make_room(self, sequence: SequenceState) -> bool:
        """Finds a block for the next token. When there is none, the youngest sequence is preempted."""
        while len(sequence.blocks) * self.limits.block_size < len(sequence):
            if self.pool.free:
                sequence.blocks.append(self.pool.allocate())
                continue
            youngest = self._youngest()
            self._requeue(youngest)
            self.stats.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _make_room_for_draft(self, step: StepBudget, sequence: SequenceState) -> bool:
        """Finds a slot for one more draft token, if that takes nothing from another sequence."""
        needs_block = step.ends[sequence] == len(sequence.blocks) * self.limits.block_size
        if step.is_full or (needs_block and self.pool.free <= len(self.running)):
            return False
        if needs_block:
            sequence.blocks.append(self.pool.allocate())
        return True

    def _admit(self, step: StepBudget) -> None:
        block_size, passed_over = self.limits.block_size, 0
        # Only so many are looked at, so a step's cost does not grow with the queue.
        while passed_over < min(len(self.waiting), self.limits.sequences):
            if len(self.running) >= self._max_running or step.is_full:
                return
            sequence = self.waiting[passed_over]
            hashes, span = self._reusable_hashes(sequence), sequence.bidirectional_span
            cached = self.pool.find(hashes)
            if span.start < len(cached) * block_size < span.stop:
                cached, hashes = cached[: span.start // block_size], []
            start = len(cached) * block_size
            end = step.chunk_end(sequence, start)
            if not self.limits.chunked_prefill and end < len(sequence):
                return
            if self._is_being_computed(hashes, len(cached)) or step.waits_for_tower(sequence, start, end):
                passed_over += 1
                continue
            # Blocks for the whole prompt, and one to spare for each running sequence, keep preemption rare.
            new_blocks = -(-len(sequence) // block_size) - len(cached)
            if new_blocks + self.pool.cost_of_sharing(cached) + len(self.running) > self.pool.free:
                return
            del self.waiting[passed_over]
            self.pool.share(cached)
            sequence.blocks = cached + [self.pool.allocate() for _ in range(new_blocks)]
            sequence.computed = start
            if sequence.cached_tokens is None:
                sequence.cached_tokens, sequence.first_scheduled = start, time.monotonic()
            self.running[sequence.id] = sequence
            self._add(step, sequence, end)

    def _reusable_hashes(self, sequence: SequenceState) -> list[bytes]:
        if not self.limits.prefix_cache or sequence.needs_every_position:
            return []
        # The last token is always computed, for its logits.
        return sequence.block_hashes(self.limits.block_size)[: (len(sequence) - 1) // self.limits.block_size]

    def _is_being_computed(self, hashes: list[bytes], index: int) -> bool:
        """Says whether a running prompt will get to the first block that the cache lacks."""
        size = self.limits.block_size
        return index < len(hashes) and any(
            other.computed < (index + 1) * size <= len(other) and other.block_hashes(size)[index] == hashes[index]
            for other in self.running.values()
        )

    def _add(self, step: StepBudget, sequence: SequenceState, end: int) -> None:
        if end > sequence.computed:
            step.add(sequence, end)
            # Published before they are filled: a layer writes all its keys before it reads any, so prompts that
            # arrive together can share a prefix within one step.
            self._publish(sequence, sequence.computed, end)

    def _publish(self, sequence: SequenceState, start: int, end: int) -> None:
        block_size = self.limits.block_size
        if self.limits.prefix_cache:
            for index in range(start // block_size, end // block_size):
                self.pool.publish(sequence.blocks[index], sequence.block_hashes(block_size)[index])

    def _encoder_keys(self, sequence: SequenceState, start: int, end: int) -> Iterator[Hashable]:
        return (sequence.encoder_key(one, self.limits.encoder_cache) for one in sequence.prompt.inputs_in(start, end))

    def _trim_encoder_cache(self) -> None:
        """Evicts down to the budget. An input that a sequence is in the middle of stays, even past it."""
        if self.encoder_cache.size > self.encoder_cache.capacity:
            in_use = {key for s in self.running.values() for key in self._encoder_keys(s, s.computed, s.computed)}
            self._evicted += self.encoder_cache.trim(in_use)
