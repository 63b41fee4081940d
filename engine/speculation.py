"""Decides which draft tokens a step checks: only those that are expected to raise the tokens a second."""

import heapq
from collections.abc import Callable, Iterator

from vlm.engine.budget import StepBudget
from vlm.engine.sequence import SequenceState

_MEMORY = 0.98  # of the step times
_LEAST_VARIANCE = 1.0
_LEAST_FIXED_ROWS, _MOST_FIXED_ROWS = 2, 64  # with less, noise could stop the drafting that would correct it
_CAUTION = 1.1  # a draft token must promise this much more than it costs


class StepCost:
    """Estimates what one more row costs, by fitting a line through recent steps' times.

    It starts as a typical CPU's, and stays put while all steps are alike.
    """

    def __init__(self) -> None:
        self.fixed_rows = 5.0  # a step takes as long as its own rows and this many more
        self._weight = self._rows = self._seconds = self._variance = self._covariance = 0.0

    def observe(self, rows: int, seconds: float) -> None:
        self._weight = self._weight * _MEMORY + 1
        share, more_rows, more_seconds = 1 / self._weight, rows - self._rows, seconds - self._seconds
        self._rows, self._seconds = self._rows + share * more_rows, self._seconds + share * more_seconds
        self._variance = (1 - share) * (self._variance + share * more_rows**2)
        self._covariance = (1 - share) * (self._covariance + share * more_rows * more_seconds)
        if self._weight > 8 and self._variance > _LEAST_VARIANCE and self._covariance > 0:
            fixed_rows = self._seconds * self._variance / self._covariance - self._rows
            self.fixed_rows = min(_MOST_FIXED_ROWS, max(_LEAST_FIXED_ROWS, fixed_rows))


def add_drafts(step: StepBudget, cost: StepCost, make_room: Callable[[SequenceState], bool]) -> None:
    """Adds the likeliest draft tokens, for as long as one more row brings more tokens than the average row does."""
    if step.tokens > 2 * cost.fixed_rows:
        return  # a batch this large spends its time on arithmetic, of which a draft saves none
    offers: list[tuple[float, int, int, SequenceState, Iterator[tuple[int, float]]]] = []

    def offer(sequence: SequenceState, *sources: Iterator[tuple[int, float]]) -> None:
        """Offers the next token of whichever source is surest of it."""
        if step.ends[sequence] + 1 < sequence.stop_checker.max_length:
            firsts = [(draft, drafts) for drafts in sources if (draft := next(drafts, None))]
            if firsts:
                (token_id, chance), drafts = max(firsts, key=lambda first: first[0][1])
                heapq.heappush(offers, (-chance, sequence.id, token_id, sequence, drafts))

    for sequence in step.ends:
        offer(sequence, *(proposer.propose() for proposer in sequence.proposers))
    expected = float(step.tokens)
    while offers:
        negated_chance, _, token_id, sequence, drafts = heapq.heappop(offers)
        if -negated_chance < _CAUTION * expected / (cost.fixed_rows + step.tokens) or not make_room(sequence):
            return
        step.add_draft(sequence, token_id)
        expected -= negated_chance
        offer(sequence, drafts)
