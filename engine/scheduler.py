"""Decides what each step computes, and advances the sequences with its result. It holds no tensors."""

import time
from collections import deque
from collections.abc import Hashable, Iterator, Mapping

import numpy as np
from msgspec import Struct

from vlm.core.errors import VlmError
from vlm.core.events import EngineStats, Pooled, Prefilled
from vlm.core.lru import ByteCache
from vlm.devices.batch import ForwardBatch, Indices, pack
from vlm.engine.budget import Encode, SchedulerLimits, StepBudget
from vlm.engine.cache_manager import CacheManager
from vlm.engine.output import StepOutput
from vlm.engine.sequences import Sequence, SequenceTable
from vlm.engine.speculation import Speculator


class Step(Struct, frozen=True):
    """A batch for the model, and what must happen around it."""

    batch: ForwardBatch
    ids: Indices  # of its sequences. By the time that it is done, a row may have passed to another
    prompts: list[tuple[Sequence, int, int, int]]  # each with its start, its end and its first place among the tokens
    evicted: list[Hashable]  # from the encoder cache
    encodes: list[Encode]
    images: list[tuple[slice, Hashable, slice]]  # the step's tokens, whose features they take, and which of those
    drafts: Indices  # how many of each sequence's tokens are drafts
    is_awaited: bool  # whether the next step needs its tokens on the host, and so cannot overlap it


class Scheduler:
    """Fills each step with decodes first, then prompts, within the limits. Only this class changes a sequence.

    Decodes are handled as arrays, so a step's Python does not grow with their number.
    """

    def __init__(
        self, limits: SchedulerLimits, table: SequenceTable, cache: CacheManager, speculator: Speculator | None
    ) -> None:
        self.limits, self.table, self.cache, self._speculator = limits, table, cache, speculator
        self.stats, self.output = EngineStats(kv_blocks=cache.blocks.size), StepOutput()
        self.waiting: deque[Sequence] = deque()
        # The runner has the features, and drops those that this evicts.
        self.encoder_cache = ByteCache[None](limits.encoder_cache_bytes if limits.encoder_cache else 0)
        self._unfinished: dict[int, Sequence] = {}
        self._max_running = limits.sequences  # lowered after a step fails
        self._evicted: list[Hashable] = []

    @property
    def has_work(self) -> bool:
        """Says whether a step would compute or free anything."""
        return bool(self._unfinished or self._evicted)

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence. One that scores a label goes first, while its prompt is cached."""
        if not self._unfinished:
            self._max_running = self.limits.sequences
        self._unfinished[sequence.id] = sequence
        (self.waiting.appendleft if sequence.request.forced else self.waiting.append)(sequence)

    def end(self, sequence_id: int, error: VlmError | None = None) -> None:
        """Ends a sequence now. The output says so even if it had ended already."""
        self.output.ended.setdefault(sequence_id, error)
        if sequence := self._unfinished.get(sequence_id):
            self._finish(sequence)
            self._trim_encoder_cache()

    def schedule(self) -> Step:
        """Picks the next step, and counts it as computed, so that another can be scheduled while it runs."""
        table, preemptions = self.table, self.stats.preemptions
        self.cache.settle_drafts()
        rows, in_prompts = self._decodes()
        budget = StepBudget(self.limits, self.encoder_cache, len(rows) + int(table.behind[rows].sum()))
        for sequence in in_prompts:
            self._continue_prompt(budget, sequence)
        if self.waiting and preemptions == self.stats.preemptions:
            self._admit(budget, in_prompts)
        computed, drafts, is_awaited = table.computed[rows] + 1, None, False
        if budget.ends:
            rows = np.append(rows, [sequence.row for sequence in budget.ends])
            computed = np.append(computed, list(budget.ends.values()))
        elif self._speculator:  # a prompt leaves no arithmetic to spare
            room = self.limits.tokens - budget.tokens
            drafts, is_awaited = self._speculator.draft(rows, room, self.cache)
        step = self._describe(budget, rows, computed, np.zeros_like(rows) if drafts is None else drafts, is_awaited)
        table.computed[rows] = computed
        self.cache.advance(rows, budget.ends)
        self._count(step, budget)
        return step

    def keep_features(self, sizes: Mapping[Hashable, int], disk_hits: int) -> None:
        """Takes note of what a step has encoded."""
        for key, size in sizes.items():
            self.encoder_cache.put(key, None, size)
        self.stats.encoder_cache_hits += disk_hits
        self.stats.encoded_units += len(sizes) - disk_hits
        self._trim_encoder_cache()

    def update(self, rows: Indices, token_ids: Indices, ends: Indices) -> Indices:
        """Adds a token to each of these rows. Returns which of them go on, having drafted it in a step up to `ends`."""
        table, output = self.table, self.output
        lengths = table.lengths[rows]
        was_drafted = (lengths < ends) & (table.tokens[rows, lengths] == token_ids)
        table.tokens[rows, lengths], table.lengths[rows] = token_ids, lengths + 1
        table.computed[rows] += was_drafted
        output.ids, output.token_ids = table.ids[rows].tolist(), token_ids.tolist()
        for row in rows[lengths == table.prompt_lengths[rows]].tolist():
            self._prefilled(table.sequences[row])
        is_stopped = (table.stop_ids[rows] == token_ids[:, None]).any(1)
        is_full = lengths + 1 >= table.max_lengths[rows]
        if len(places := table.has_grammar[rows].nonzero()[0]):
            is_stopped[places] = self._advance_grammars(rows[places], places, is_stopped[places], is_full[places])
        is_over = is_stopped | is_full
        for place in is_over.nonzero()[0].tolist():
            output.finish_reasons[output.ids[place]] = "stop" if is_stopped[place] else "length"
            self._finish(table.sequences[rows[place]])
        goes_on: Indices = was_drafted & ~is_over
        self.stats.generated_tokens += len(rows)
        self.stats.confirmed_tokens += int(np.count_nonzero(goes_on))
        return goes_on

    def pooled(self, sequence: Sequence, result: Pooled) -> None:
        self._prefilled(sequence)
        self.output.events.append((sequence.id, result))
        self.end(sequence.id)

    def recover(self, error: VlmError, step: Step, later: Step | None = None) -> None:
        """Handles a step that failed: halves the batch, as running out of memory needs, until one sequence is left.

        `later` is a step that was scheduled on top of it.
        """
        suspects = step.ids[self.table.ids[step.batch.rows] == step.ids].tolist()
        while len(self.table.running):
            self._requeue_youngest()
        self.cache.forget_prefixes()  # the step's blocks were published but never filled
        for encode in (*step.encodes, *(later.encodes if later else ())):
            self.encoder_cache.discard(encode.key)
            self._evicted.append(encode.key)
        if len(suspects) == 1:
            self._max_running = self.limits.sequences
            self.end(suspects[0], error)
        else:
            self._max_running = len(suspects) // 2 or self._max_running

    def _decodes(self) -> tuple[Indices, list[Sequence]]:
        """Returns the rows that get one more token, and the sequences that are in their prompts.

        While there are not blocks for all of the first, the youngest sequence is preempted.
        """
        table = self.table
        while True:
            rows, computed = table.running, table.computed[table.running]
            is_in_prompt = computed < np.maximum(table.prompt_lengths[rows], table.lengths[rows] - 1)
            # An awaited token may be a sequence's last.
            decodes = rows[~is_in_prompt & (computed + 1 < table.max_lengths[rows])]
            decodes = decodes[(1 + table.behind[decodes]).cumsum() <= self.limits.tokens]
            if self.cache.grow(decodes, table.computed[decodes] + 1):
                return decodes, [table.sequences[row] for row in rows[is_in_prompt].tolist()]
            self._preempt()

    def _continue_prompt(self, budget: StepBudget, sequence: Sequence) -> None:
        while sequence.row:
            start = int(self.table.computed[sequence.row])
            if (end := budget.chunk_end(sequence, start, self.cache.reach(sequence))) > start:
                self._add(budget, sequence, start, end)
            if budget.tokens:  # it waits for room, unless nothing else can run either: then others hold the blocks
                return
            self._preempt()

    def _admit(self, budget: StepBudget, in_prompts: list[Sequence]) -> None:
        passed_over = 0
        # Only so many are looked at, so a step's cost does not grow with the queue.
        while passed_over < min(len(self.waiting), self.limits.sequences):
            if (running := len(self.table.running)) >= self._max_running or budget.is_full:
                return
            sequence = self.waiting[passed_over]
            hit = self.cache.find(sequence)
            start = len(hit.blocks) * self.limits.block_size
            end = budget.chunk_end(sequence, start, len(sequence))
            if not self.limits.chunked_prefill and end < len(sequence):
                return
            if self.cache.is_coming(hit, in_prompts) or budget.waits_for_tower(sequence, start, end):
                passed_over += 1
                continue
            end = budget.chunk_end(sequence, start, self.cache.reach(sequence, hit))
            if end == start or not self.cache.admit(sequence, hit, end, spare=running):
                return
            del self.waiting[passed_over]
            if sequence.cached_tokens is None:
                sequence.cached_tokens, sequence.first_scheduled = start, time.monotonic()
            in_prompts.append(sequence)
            self._add(budget, sequence, start, end)

    def _add(self, budget: StepBudget, sequence: Sequence, start: int, end: int) -> None:
        self.cache.grow(np.array([sequence.row]), np.array([end]))
        budget.add(sequence, start, end)
        # Published before they are filled: a layer writes all its keys before it reads any, so prompts that arrive
        # together can share a prefix within one step.
        self.cache.publish(sequence, end)

    def _describe(
        self, budget: StepBudget, rows: Indices, computed: Indices, drafts: Indices, is_awaited: bool
    ) -> Step:
        table, starts, ends = self.table, self.table.computed[rows] - self.table.behind[rows], computed + drafts
        offsets, positions = pack(starts, ends)
        token_rows = rows.repeat(ends - starts)
        token_ids = table.tokens[token_rows, positions].astype(np.int64)
        is_unknown = computed > table.lengths[rows]
        token_ids[offsets[1:][is_unknown] - 1] = -1 - rows[is_unknown]
        rope_positions = (positions + table.rope_shifts[token_rows])[None]
        prompts, images = [], []
        for place, (sequence, end) in enumerate(budget.ends.items(), start=len(rows) - len(budget.ends)):
            start, first = int(starts[place]), int(offsets[place])
            prompts.append((sequence, start, end, first))
            if (bent := sequence.prompt.rope_positions) is not None:
                rope_positions = rope_positions.repeat(3, axis=0) if len(rope_positions) == 1 else rope_positions
                rope_positions[:, first : first + bent[:, start:end].shape[1]] = bent[:, start:end]
            for placed in sequence.prompt.inputs_in(start, end):
                self.encoder_cache.touch(key := sequence.encoder_key(placed, self.limits.encoder_cache))
                low, high = max(start, placed.start), min(end, placed.end)
                tokens = slice(first + low - start, first + high - start)
                images.append((tokens, key, slice(low - placed.start, high - placed.start)))
        states, token_states = self.cache.states_of(rows, offsets)
        batch = ForwardBatch(
            rows=rows,
            starts=starts,
            ends=ends,
            states=states,
            token_states=token_states,
            adapters=table.adapters[rows],
            offsets=offsets,
            token_ids=token_ids,
            positions=positions,
            rope_positions=rope_positions,
            blocks=table.blocks[0],
            window_blocks=table.blocks[1],
            new_blocks=self.cache.take_new_blocks(),
            sequences=table.sequences,
            scored=pack(offsets[1:] - 1 - drafts, offsets[1:])[1] if drafts.any() else None,
            is_decode=not prompts and len(positions) == len(rows),
        )
        evicted, self._evicted = self._evicted, []
        return Step(batch, table.ids[rows], prompts, evicted, list(budget.encodes.values()), images, drafts, is_awaited)

    def _count(self, step: Step, budget: StepBudget) -> None:
        stats, sequences, tokens = self.stats, len(step.ids), step.batch.tokens
        stats.steps += bool(sequences)
        stats.largest_step_sequences = max(stats.largest_step_sequences, sequences)
        stats.largest_step_tokens = max(stats.largest_step_tokens, tokens)
        stats.encoder_cache_hits += budget.encoder_cache_hits
        stats.guessed_tokens += tokens - budget.tokens

    def _advance_grammars(self, rows: Indices, places: Indices, is_stop_id: Indices, is_full: Indices) -> list[bool]:
        """Gives each grammar its token. Returns whether each answer stops: at an end token, or at its last."""
        sequences, output, stops = self.table.sequences, self.output, []
        for row, place, is_stopped, is_last in zip(
            *(x.tolist() for x in (rows, places, is_stop_id, is_full)), strict=True
        ):
            grammar, sequence_id = sequences[row].grammar, output.ids[place]
            stops.append(is_stopped or grammar.advance(output.token_ids[place]))
            if json := grammar.json:
                text = "" if is_stopped else json.text
                output.json_texts[sequence_id] = text + json.rest() if is_last or stops[-1] else text
                if json.warning:
                    output.warnings[sequence_id] = json.warning
        return stops

    def _prefilled(self, sequence: Sequence) -> None:
        if sequence.index or sequence.request.forced:
            return
        cached = sequence.cached_tokens or 0
        self.stats.prompt_tokens += len(sequence)
        self.stats.cached_tokens += cached
        self.output.events.append((sequence.id, Prefilled(cached, None, time.monotonic() - sequence.first_scheduled)))
        if sequence.needs_every_position and not sequence.is_pooled:
            self.output.prompt_scores[sequence.id] = sequence.prompt_scores

    def _finish(self, sequence: Sequence) -> None:
        if self._unfinished.pop(sequence.id).row:
            self.cache.release(sequence)
        else:
            self.waiting.remove(sequence)
        self._max_running = min(self._max_running + 1, self.limits.sequences)

    def _requeue_youngest(self) -> None:
        self.cache.release(youngest := self.table.sequences[self.table.running[-1]])
        self.waiting.appendleft(youngest)

    def _preempt(self) -> None:
        self._requeue_youngest()
        self.stats.preemptions += 1

    def _trim_encoder_cache(self) -> None:
        """Evicts down to the budget. An input that a sequence is in the middle of stays, even past it."""
        if self.encoder_cache.size > self.encoder_cache.capacity:
            self._evicted += self.encoder_cache.trim(set(self._inputs_in_use()))

    def _inputs_in_use(self) -> Iterator[Hashable]:
        table, rows = self.table, self.table.running
        for row in rows[table.computed[rows] < table.prompt_lengths[rows]].tolist():
            sequence, at = table.sequences[row], table.computed[row]
            yield from (
                sequence.encoder_key(one, self.limits.encoder_cache) for one in sequence.prompt.inputs_in(at, at)
            )
