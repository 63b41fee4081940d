"""Guesses an answer's next tokens, so that one step can check several. A wrong guess costs time, and nothing else."""

from collections.abc import Iterator, Sequence

from vlm.models.grammar import Grammar

_LONGEST_SEARCH = 8
_MOST_TOKENS = 11
# How often a guess is right before the answer shows otherwise: if a grammar spells it, then after a match of 1, 2,
# 3 to 4, 5 to 8, 9 to 16, and more tokens.
_FIRST_BELIEFS = (0.8, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95)
_FORCED = 0
_LEARNING_RATE = 0.15


def _kind(matched: int) -> int:
    return min((matched - 1).bit_length() + 1, len(_FIRST_BELIEFS) - 1)


class Guesser:
    """It expects what followed the last time that the text ended as it does now."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self._text = "".join(map(chr, token_ids))  # a character for a token, for the speed of str.rfind
        self._source = self._matched = 0  # where the expected token stands, and how many before it agree
        self._beliefs = list(_FIRST_BELIEFS)
        self._forced: list[int] = []

    def learn(self, token_id: int) -> None:
        """Of every token, guessed or not, so that it notices when guessing would pay again."""
        if self._forced:
            is_right = self._forced[0] == token_id
            self._update(_FORCED, is_right)
            self._forced = self._forced[1:] if is_right else []
        self._text += chr(token_id)
        if self._matched:
            is_right = self._text[self._source] == self._text[-1]
            self._update(_kind(self._matched), is_right)
            self._source, self._matched = self._source + 1, self._matched + 1 if is_right else 0
        while self._matched < min(_LONGEST_SEARCH, len(self._text) - 1):
            if (start := self._text.rfind(self._text[-self._matched - 1 :], 0, -1)) < 0:
                break
            self._matched += 1
            self._source = start + self._matched

    def guess(self, grammar: Grammar | None) -> Iterator[tuple[int, float]]:
        """Tokens, each with the chance that it and all before it are right."""
        chance, self._forced = 1.0, grammar.forced() if grammar else []
        if self._forced:
            for token_id in self._forced[:_MOST_TOKENS]:
                yield token_id, (chance := chance * self._beliefs[_FORCED])
        elif self._matched:
            period = len(self._text) - self._source  # a guess that runs off the end goes round again
            for ahead in range(_MOST_TOKENS):
                chance *= self._beliefs[_kind(self._matched + ahead)]
                yield ord(self._text[self._source + ahead % period]), chance

    def _update(self, kind: int, is_right: bool) -> None:
        self._beliefs[kind] += _LEARNING_RATE * (is_right - self._beliefs[kind])
