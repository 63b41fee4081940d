"""Decides which draft tokens a step checks: only those that are expected to raise the tokens a second."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from vlm.devices.batch import ForwardBatch, Indices
from vlm.engine.draft_model import CHUNK, DraftModel
from vlm.engine.model_proposers import HeadProposer, ModelProposer
from vlm.engine.proposers import GrammarProposer, NgramProposer, PredictionProposer, Proposer
from vlm.engine.sequences import SequenceTable
from vlm.engine.step_cost import StepCost
from vlm.models.model import Output
from vlm.models.prompts.tokenizer import Tokenizer

Draft = Iterator[tuple[int, float]]
_CAUTION = 1.1  # a draft token must promise this much more than it costs


@dataclass
class _Proposers:
    sequence_id: int
    observed: int  # of its tokens
    instant: list[Proposer]
    model: ModelProposer | None = None


class Speculator:
    """Keeps each row's proposers, and writes the likeliest of their drafts behind the rows' tokens."""

    def __init__(
        self, table: SequenceTable, tokenizer: Tokenizer, has_states: bool = False, model: DraftModel | None = None
    ) -> None:
        """With `has_states`, a wrong draft also has its step's other tokens computed again."""
        self._table, self._tokenizer, self._has_states, self._model = table, tokenizer, has_states, model
        self.cost = StepCost()
        self._by_row: dict[int, _Proposers] = {}
        self._tokens, self._expected = 0, 0.0  # the rows of the step that is being drafted, and what it should bring

    def draft(self, rows: Indices, room: int, make_room: Callable[[int, int], bool]) -> Indices:
        """Drafts for as long as one more token in the step brings more than the average does. Returns each row's count.

        `room` is how many tokens the step has left, and `make_room` finds what a row needs up to an end.
        """
        table, drafts, sizes = self._table, np.zeros_like(rows), 1 + self._table.behind[rows]
        self._tokens, self._expected = int(sizes.sum()), float(len(rows))
        if not self._is_small(rows):
            return drafts
        if self._model:
            self._model.begin_step(self.cost.seconds(self._tokens))
        offers: list[tuple[float, int, int, Draft]] = []
        ends, max_lengths = table.lengths[rows].tolist(), table.max_lengths[rows].tolist()
        for place, row in enumerate(rows.tolist()):
            if room and ends[place] + 1 < max_lengths[place] and (first := self._first_token(row)):
                offers.append((-first[1], place, first[0], first[2]))
        heapq.heapify(offers)
        for _ in range(room):
            if not offers:
                break
            negated_chance, place, token_id, source = heapq.heappop(offers)
            repeated = (1 + negated_chance) * (sizes[place] + drafts[place]) * self._has_states
            if not (self._pays(-negated_chance, rows=1 + repeated) and make_room(rows[place], ends[place] + 1)):
                continue
            table.tokens[rows[place], ends[place]] = token_id
            ends[place], drafts[place] = ends[place] + 1, drafts[place] + 1
            self._tokens, self._expected = self._tokens + 1, self._expected - negated_chance
            if ends[place] + 1 < max_lengths[place] and (following := next(source, None)):
                heapq.heappush(offers, (-following[1], place, following[0], source))
        return drafts

    def keep_states(self, batch: ForwardBatch, output: Output) -> None:
        """Gives a step's final states to the model's own head, if that is what drafts."""
        if not (self._model and self._model.is_head and self._is_small(batch.rows)):
            return
        for row, start, end, tokens in batch.chunks():
            if self._table.sequences[row] and isinstance(head := self._proposers(row).model, HeadProposer):
                count = min(CHUNK, end - start)
                head.keep(end - count, output.states(slice(tokens.stop - count, tokens.stop)))

    def _is_small(self, rows: Indices) -> bool:
        """A larger batch spends its time on arithmetic, of which a draft saves none."""
        return len(rows) <= 2 * self.cost.fixed_rows

    def _pays(self, chance: float, seconds: float = 0, rows: float = 1) -> bool:
        """Says whether a token is worth its rows in the step, and the seconds that a model takes to draft it."""
        step_rows = self.cost.fixed_rows + self._tokens
        if seconds:
            rows += step_rows * seconds / (self.cost.seconds(self._tokens) or seconds)
        return chance >= _CAUTION * rows * self._expected / step_rows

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
                own.model = (HeadProposer if self._model.is_head else ModelProposer)(self._model, sequence, self._pays)
        for token_id in self._table.tokens[row, own.observed : length].tolist():
            for proposer in (*own.instant, own.model) if own.model else own.instant:
                proposer.observe(token_id)
        own.observed = length
        return own
