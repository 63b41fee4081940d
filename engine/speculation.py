"""Decides which guesses a step checks: only those that are expected to raise the tokens a second."""

import heapq
from collections.abc import Iterable, Iterator

from vlm.engine.answer import Answer
from vlm.engine.scheduler import Scheduler, Step

_MEMORY = 0.98  # of the step times
_LEAST_VARIANCE = 1.0
_LEAST_FIXED_ROWS, _MOST_FIXED_ROWS = 2, 64  # with less, noise could stop the guessing that would correct it
_CAUTION = 1.1  # a guess must promise this much more than it costs


class StepCost:
    """A line through recent steps' times. It starts as a typical CPU's, and stays put while all steps are alike."""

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


def add_guesses(step: Step, answers: Iterable[Answer], scheduler: Scheduler, cost: StepCost) -> None:
    """The likeliest first, for as long as one more row brings more tokens than the step's rows do on average."""
    if step.tokens > 2 * cost.fixed_rows:
        return  # a batch this large spends its time on arithmetic, of which a guess saves none
    offers: list[tuple[float, int, int, Answer, Iterator[tuple[int, float]]]] = []

    def offer(order: int, answer: Answer, guesses: Iterator[tuple[int, float]]) -> None:
        if len(answer.guesses) < answer.room - 1 and (guess := next(guesses, None)):
            heapq.heappush(offers, (-guess[1], order, guess[0], answer, guesses))

    for order, answer in enumerate(answers):
        if answer.guesser:
            offer(order, answer, answer.guesser.guess(answer.grammar))
    expected = float(step.tokens)
    while offers:
        doubt, order, token_id, answer, guesses = heapq.heappop(offers)
        if -doubt < _CAUTION * expected / (cost.fixed_rows + step.tokens) or not scheduler.extend(step, answer):
            return
        answer.guesses.append(token_id)
        expected -= doubt
        offer(order, answer, guesses)
