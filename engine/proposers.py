"""Proposes draft tokens, so that one step can check several. A wrong draft costs time, and nothing else."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from vlm.models.prompts.grammar import Grammar

_MOST_TOKENS = 11
_LONGEST_SEARCH = 8
_LEARNING_RATE = 0.15
# How often a draft token is right until the sequence shows otherwise.
_RATE_WHEN_FORCED = 0.8
_RATES_BY_MATCH = (0.2, 0.35, 0.5, 0.7, 0.85, 0.95)  # after a match of 1, 2, 3 to 4, 5 to 8, 9 to 16, and more tokens


class Proposer(Protocol):
    """A source of draft tokens for one sequence."""

    def observe(self, token_id: int) -> None:
        """Takes every token that the sequence gains, drafted or not."""

    def propose(self) -> Iterator[tuple[int, float]]:
        """Yields draft tokens, each with the chance that it and all before it are right."""


def make_proposers(token_ids: Sequence[int], grammar: Grammar | None) -> list[Proposer]:
    """Returns a sequence's proposers, the most trusted first."""
    return [GrammarProposer(grammar), NgramProposer(token_ids)] if grammar else [NgramProposer(token_ids)]


class GrammarProposer:
    """Proposes the text that a grammar leaves no choice about, such as the keys of a JSON object."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._rate = grammar, _RATE_WHEN_FORCED
        self._expected: list[int] = []

    def observe(self, token_id: int) -> None:
        if self._expected:
            is_right = self._expected[0] == token_id
            self._rate += _LEARNING_RATE * (is_right - self._rate)
            self._expected = self._expected[1:] if is_right else []

    def propose(self) -> Iterator[tuple[int, float]]:
        self._expected = self._grammar.forced()
        for count, token_id in enumerate(self._expected[:_MOST_TOKENS], start=1):
            yield token_id, self._rate**count


class NgramProposer:
    """Proposes what followed the last time that the sequence ended as it does now."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self._text = "".join(map(chr, token_ids))  # a character for a token, for the speed of str.rfind
        self._source = self._matched = 0  # where the expected token stands, and how many before it agree
        self._rates = list(_RATES_BY_MATCH)

    def observe(self, token_id: int) -> None:
        self._text += chr(token_id)
        if self._matched:
            is_right, bucket = self._text[self._source] == self._text[-1], _bucket(self._matched)
            self._rates[bucket] += _LEARNING_RATE * (is_right - self._rates[bucket])
            self._source, self._matched = self._source + 1, self._matched + 1 if is_right else 0
        while self._matched < min(_LONGEST_SEARCH, len(self._text) - 1):
            if (start := self._text.rfind(self._text[-self._matched - 1 :], 0, -1)) < 0:
                break
            self._matched += 1
            self._source = start + self._matched

    def propose(self) -> Iterator[tuple[int, float]]:
        chance, period = 1.0, len(self._text) - self._source  # a draft that runs off the end goes round again
        for ahead in range(_MOST_TOKENS if self._matched else 0):
            chance *= self._rates[_bucket(self._matched + ahead)]
            yield ord(self._text[self._source + ahead % period]), chance


def _bucket(matched: int) -> int:
    return min((matched - 1).bit_length(), len(_RATES_BY_MATCH) - 1)
