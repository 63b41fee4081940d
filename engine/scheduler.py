"""Decides what each step computes: decodes first, then prompts, within the budgets."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from vlm.core.events import EngineStats
from vlm.core.plan import Span
from vlm.engine.block_pool import BlockPool
from vlm.engine.encoder_cache import EncoderCache
from vlm.engine.sequence import Sequence
from vlm.models.prepared import PlacedUnit


@dataclass(frozen=True)
class SchedulerLimits:
    sequences: int
    tokens: int
    image_tokens: int
    block_size: int
    prefix_cache: bool
    chunked_prefill: bool


@dataclass
class Step:
    spans: dict[Sequence, Span] = field(default_factory=dict)
    encodes: dict[Hashable, tuple[Sequence, PlacedUnit]] = field(default_factory=dict)
    tokens: int = 0
    image_tokens: int = 0
    prompts: int = 0


class Scheduler:
    def __init__(
        self, limits: SchedulerLimits, pool: BlockPool, encoder_cache: EncoderCache, stats: EngineStats
    ) -> None:
        self.limits, self.pool, self._encoder_cache, self._stats = limits, pool, encoder_cache, stats
        self.max_running = limits.sequences  # the engine lowers it to single out a request that breaks a step
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self.running.remove(sequence)
            self.pool.release(sequence.blocks)
            sequence.blocks = []
            sequence.state.clear()
        else:
            self.waiting.remove(sequence)

    def requeue_running(self) -> None:
        """After a failed step, whose blocks were published but never filled."""
        while self.running:
            self._requeue(self.running[-1])
        self.pool.forget_prefixes()

    def schedule(self) -> Step:
        step = Step()
        preemptions = self._stats.preemptions
        for sequence in list(self.running):
            if sequence.is_decoding and step.tokens < self.limits.tokens and self._make_room(sequence):
                self._add(step, sequence, len(sequence))
        for sequence in self.running:
            if not sequence.is_decoding:
                self._add(step, sequence, self._chunk_end(step, sequence, sequence.computed))
        if preemptions == self._stats.preemptions:
            self._admit(step)
        return step

    def extend(self, step: Step, sequence: Sequence) -> bool:
        """One more row for a guessed token, if that takes nothing from anyone."""
        span = step.spans[sequence]
        needs_block = span.end == len(sequence.blocks) * self.limits.block_size
        if step.tokens >= self.limits.tokens or (needs_block and self.pool.free <= len(self.running)):
            return False
        if needs_block:
            sequence.blocks.append(self.pool.allocate())
        step.spans[sequence], step.tokens = Span(span.start, span.end + 1, sequence.blocks), step.tokens + 1
        return True

    def confirm(self, sequence: Sequence) -> None:
        """The last token is the one that was guessed, so it is computed already."""
        self._publish(sequence, sequence.computed, len(sequence))
        sequence.computed = len(sequence)

    def _make_room(self, sequence: Sequence) -> bool:
        """A block for the next token. When there is none, the youngest sequence gives way and is computed again."""
        while len(sequence.blocks) * self.limits.block_size < len(sequence):
            if self.pool.free:
                sequence.blocks.append(self.pool.allocate())
                continue
            youngest = self.running[-1]
            self._requeue(youngest)
            self._stats.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.computed = 0
        self.waiting.appendleft(sequence)

    def _admit(self, step: Step) -> None:
        block_size, passed_over = self.limits.block_size, 0
        # Only so many are looked at, so a step's cost does not grow with the queue.
        while passed_over < min(len(self.waiting), self.limits.sequences):
            if len(self.running) >= self.max_running or step.tokens >= self.limits.tokens:
                return
            sequence = self.waiting[passed_over]
            hashes = self._reusable_hashes(sequence)
            cached = self.pool.find(hashes)
            if sequence.unbroken.start < len(cached) * block_size < sequence.unbroken.stop:
                cached, hashes = cached[: sequence.unbroken.start // block_size], []
            start = len(cached) * block_size
            end = self._chunk_end(step, sequence, start)
            if not self.limits.chunked_prefill and end < len(sequence):
                return
            if self._is_being_computed(hashes, len(cached)) or self._waits_for_tower(step, sequence, start, end):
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
                sequence.cached_tokens = start
            self.running.append(sequence)
            self._add(step, sequence, end)

    def _reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        if not self.limits.prefix_cache or sequence.needs_every_position:
            return []
        # The last token is always computed, for its logits.
        return sequence.block_hashes(self.limits.block_size)[: (len(sequence) - 1) // self.limits.block_size]

    def _is_being_computed(self, hashes: list[bytes], index: int) -> bool:
        """Whether a running prompt will get to the first block that the cache lacks."""
        size = self.limits.block_size
        return index < len(hashes) and any(
            other.computed < (index + 1) * size <= len(other) and other.block_hashes(size)[index] == hashes[index]
            for other in self.running
        )

    def _waits_for_tower(self, step: Step, sequence: Sequence, start: int, end: int) -> bool:
        """Whether the tower's budget is gone before this prompt's first image. Text prompts may then go ahead."""
        cut_by_tower = end < min(len(sequence), start + self.limits.tokens - step.tokens)
        return (cut_by_tower and not any(sequence.units_in(start, end))) or end == start

    def _chunk_end(self, step: Step, sequence: Sequence, start: int) -> int:
        end, unbroken = self._affordable_end(step, sequence, start), sequence.unbroken
        if not max(start, unbroken.start) < end < unbroken.stop:
            return end
        # Tokens that see each other may overrun the budget, but only as the step's first prompt.
        return unbroken.stop if step.prompts == 0 else max(start, unbroken.start)

    def _affordable_end(self, step: Step, sequence: Sequence, start: int) -> int:
        limits = self.limits
        end = min(len(sequence), start + limits.tokens - step.tokens)
        if not limits.chunked_prefill and step.prompts == 0:
            # A prompt that no step could hold gets a step that is as large as it needs.
            return len(sequence) if len(sequence) - start > limits.tokens else end
        image_tokens, counted = step.image_tokens, set(step.encodes)
        for placed in sequence.units_in(start, end):
            key = self._encoder_cache.key(sequence, placed)
            if key not in self._encoder_cache and key not in counted:
                if image_tokens and image_tokens + placed.unit.tokens > limits.image_tokens:
                    return max(start, placed.start)
                image_tokens += placed.unit.tokens
                counted.add(key)
        return end

    def _add(self, step: Step, sequence: Sequence, end: int) -> None:
        start = sequence.computed
        if end <= start:
            return
        step.spans[sequence] = Span(start, end, sequence.blocks)
        step.tokens += end - start
        step.prompts += not sequence.is_decoding
        for placed in sequence.units_in(start, end):
            key = self._encoder_cache.key(sequence, placed)
            if key not in self._encoder_cache and key not in step.encodes:
                step.encodes[key] = (sequence, placed)
                step.image_tokens += placed.unit.tokens
            elif placed.start >= start:
                self._stats.encoder_cache_hits += 1
        # Published before they are filled: a layer writes all its keys before it reads any, so prompts that arrive
        # together can share a prefix within one step.
        self._publish(sequence, start, end)

    def _publish(self, sequence: Sequence, start: int, end: int) -> None:
        block_size = self.limits.block_size
        if self.limits.prefix_cache:
            for index in range(start // block_size, end // block_size):
                self.pool.publish(sequence.blocks[index], sequence.block_hashes(block_size)[index])
