"""Decides which draft tokens a step checks: only those that are expected to raise the tokens a second."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from vlm.devices.batch import ForwardBatch, Indices
from vlm.devices.layers import PoolShape
from vlm.engine.cache_manager import CacheManager
from vlm.engine.draft_model import CHUNK, SLOTS, DraftModel
from vlm.engine.model_proposers import ModelProposer, model_proposer
from vlm.engine.proposers import GrammarProposer, NgramProposer, PredictionProposer, Proposer
from vlm.engine.sequences import MOST_DRAFTS, SequenceTable
from vlm.engine.step_cost import FadingMean, StepCost
from vlm.models.model import Output
from vlm.models.prompts.tokenizer import Tokenizer

Draft = Iterator[tuple[int, float]]
_CAUTION = 1.1  # a draft token must promise this much more than it costs
_MOST_SEQUENCES = 32  # each costs the host some calls in every step


@dataclass
class _Proposers:
    sequence_id: int
    observed: int  # of its tokens
    instant: list[Proposer]
    model: ModelProposer | None = None


class Speculator:
    """Keeps each row's proposers, and writes the likeliest of their drafts behind the rows' tokens."""

    def __init__(
        self,
        table: SequenceTable,
        pool: PoolShape,
        tokenizer: Tokenizer,
        cost: StepCost,
        model: DraftModel | None = None,
    ) -> None:
        self._table, self._tokenizer, self.cost, self._model = table, tokenizer, cost, model
        self._sample_rows = min(pool.sample_rows, MOST_DRAFTS)
        self._lost_overlap = FadingMean()  # the seconds that a step loses when the next must wait for its tokens
        self._wait_seconds = 0.0  # that, until the step that is being drafted has a draft
        self._by_row: dict[int, _Proposers] = {}
        self._tokens, self._expected = 0, 0.0  # the rows of the step that is being drafted, and what it should bring

    def draft(self, rows: Indices, room: int, cache: CacheManager) -> tuple[Indices, bool]:
        """Drafts for as long as one more token in the step brings more than the average does.

        `room` is how many tokens the step has left. Returns each row's count, and whether the next step must wait for
        this one's tokens.
        """
        table, drafts, sizes = self._table, np.zeros_like(rows), 1 + self._table.behind[rows]
        self._tokens, self._expected = int(sizes.sum()), float(len(rows))
        self._wait_seconds, room = self._lost_overlap.value, min(room, self._sample_rows - len(rows))
        if room <= 0 or not self._is_small(rows):
            return drafts, False
        if self._model:
            self._model.begin_step(self.cost.seconds(self._tokens))
        if (table.computed[rows] >= table.lengths[rows]).any():  # a draft can only follow tokens that are known
            return drafts, any(map(self._is_promising, rows.tolist()))
        offers: list[tuple[float, int, int, Draft]] = []
        ends, max_lengths = table.lengths[rows].tolist(), table.max_lengths[rows].tolist()
        for place, row in enumerate(rows.tolist()):
            if ends[place] + 1 < max_lengths[place] and (first := self._first_token(row)):
                offers.append((-first[1], place, first[0], first[2]))
        heapq.heapify(offers)
        for _ in range(room):
            if not offers:
                break
            negated_chance, place, token_id, source = heapq.heappop(offers)
            repeated = (1 + negated_chance) * (sizes[place] + drafts[place]) * cache.repeats_after_miss
            if not (
                self._pays(-negated_chance, rows=1 + repeated)
                and cache.make_room_for_draft(rows[place], ends[place] + 1)
            ):
                continue
            table.tokens[rows[place], ends[place]] = token_id
            ends[place], drafts[place] = ends[place] + 1, drafts[place] + 1
            self._tokens, self._expected, self._wait_seconds = self._tokens + 1, self._expected - negated_chance, 0
            if ends[place] + 1 < max_lengths[place] and (following := next(source, None)):
                heapq.heappush(offers, (-following[1], place, following[0], source))
        return drafts, bool(drafts.any())

    def observe_host(self, seconds: float, rows: int) -> None:
        """Takes the host's time for a step. Overlap hides that, or the device's if it is shorter."""
        self._lost_overlap.observe(max(0, min(seconds, self.cost.seconds(rows) - seconds)))

    def keep_states(self, batch: ForwardBatch, output: Output) -> None:
        """Gives a step's final states to the model's own head, if that is what drafts."""
        if not (self._model and self._model.is_head) or self._model.has_failed or len(batch.rows) > SLOTS:
            return
        for row, start, end, tokens in batch.chunks():
            if self._table.sequences[row] and (head := self._proposers(row).model):
                count = min(CHUNK, end - start)
                head.keep(end - count, output.states(slice(tokens.stop - count, tokens.stop)))

    def _is_small(self, rows: Indices) -> bool:
        """A larger batch spends its time on arithmetic, of which a draft saves none."""
        return len(rows) <= min(2.5 * self.cost.ridge, _MOST_SEQUENCES)

    def _pays(self, chance: float, seconds: float = 0, rows: float = 1) -> bool:
        """Says whether a token is worth its rows in the step, and the seconds that a model takes to draft it."""
        share = self.cost.size(self._tokens + rows) / self.cost.size(self._tokens) - 1
        if seconds := seconds + self._wait_seconds:
            share += seconds / (self.cost.seconds(self._tokens) or seconds)
        return chance >= _CAUTION * share * self._expected

    def _is_promising(self, row: int) -> bool:
        """Says whether a draft is likely to pay once the token that the row awaits has come."""
        own = self._proposers(row)
        chances = (chance for proposer in own.instant for _, chance in islice(proposer.propose(), 1, 2))
        return any(map(self._pays, chances)) or bool(own.model and own.model.is_promising())

    def _first_token(self, row: int) -> tuple[int, float, Draft] | None:
        """Returns the first token of the surest draft, its chance, and the rest of that draft."""

        def firsts(proposers: Iterable[Proposer]) -> list[tuple[int, float, Draft]]:
            drafts = (proposer.propose() for proposer in proposers)
            return [(*first, draft) for draft in drafts if (first := next(draft, None))]

        own = self._proposers(row)
        found = firsts(own.instant)
        # The model takes time, so it runs only if it may do better.
        if own.model and all(chance < own.model.chance for _, chance, _ in found):
            found += firsts([own.model])
        return max(found, key=lambda first: first[1], default=None)

    def _proposers(self, row: int) -> _Proposers:
        """Returns a row's proposers, once they have observed all its tokens."""
        sequence, own, length = self._table.sequences[row], self._by_row.get(row), int(self._table.lengths[row])
        if not own or own.sequence_id != sequence.id:
            prompt, sampling = sequence.prompt, sequence.request.sampling
            own = self._by_row[row] = _Proposers(sequence.id, len(prompt.token_ids), [NgramProposer(prompt.token_ids)])
            own.instant += [GrammarProposer(sequence.grammar)] if sequence.grammar else []
            own.instant += [PredictionProposer(sampling.prediction, self._tokenizer)] if sampling.prediction else []
            if self._model:
                own.model = model_proposer(self._model, self._table, row, self._pays)
        for token_id in self._table.tokens[row, own.observed : length].tolist():
            for proposer in (*own.instant, own.model) if own.model else own.instant:
                proposer.observe(token_id)
        own.observed = length
        return own
