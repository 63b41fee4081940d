"""Follows one answer through its thought and its grammar, and says which tokens may come next."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from vlm.core.errors import shorten
from vlm.core.thinking import MARKS, ThinkingSplitter, open_mark
from vlm.devices.batch import Indices
from vlm.engine.grammar.json_numbers import JsonNumbers
from vlm.engine.request import PreparedRequest
from vlm.models.prompts.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher


class GrammarState:
    """Leaves a thought free until its budget is spent. Any grammar applies to what follows, or after each mark."""

    def __init__(self, request: PreparedRequest, tokenizer: Tokenizer) -> None:
        self._request, self._tokenizer, self._budget = request, tokenizer, request.sampling.thinking_token_budget
        self._splitter, self._thought_tokens, self._tail = ThinkingSplitter(request.prompt.text), 0, ""
        self._awaited = MARKS[open_mark(request.prompt.text)] if request.thinks_first else ""  # the thought's end
        self._closing: list[int] | None = None  # what is left to write of that mark, once the budget is spent
        self.matcher: LLMatcher | None = None  # while the grammar holds the answer
        self.numbers: JsonNumbers | None = None
        self.json: JsonNumbers | None = None  # if the last token went through one, which then has its text
        self._move_on()

    @classmethod
    def of(cls, request: PreparedRequest, tokenizer: Tokenizer, generated: Sequence[int]) -> "GrammarState | None":
        if not request.grammar and request.sampling.thinking_token_budget is None:
            return None
        state = cls(request, tokenizer)
        for token_id in generated:
            state.advance(token_id)
        return state

    @property
    def owes_answer(self) -> bool:
        """Says whether the answer must not end yet, though the grammar does not hold it."""
        return bool(self._awaited and self._request.grammar and not self._request.grammar_after)

    @property
    def is_closing(self) -> bool:
        return bool(self._closing)

    def forced(self) -> list[int]:
        """Returns the usual tokens for the text that must come next."""
        return self.matcher.compute_ff_tokens() if self.matcher else list(self._closing or ())

    def problem(self) -> str | None:
        """Says why no token could follow, if the grammar is the cause."""
        if not self.matcher:
            return None
        if self.numbers and (cause := self.numbers.problem()):
            return cause
        cause = self.matcher.get_error().partition("<state>")[0]  # the parser's state follows
        return "it allows no way to go on." if "NoExtension" in cause else shorten(" ".join(cause.split()), 300)

    def advance(self, token_id: int) -> bool:
        """Takes a token, and says whether the answer is now complete, with nothing that could follow."""
        matcher, self.json = self.matcher, self.numbers
        if not matcher:
            self._think_or_write(token_id)
            return False
        if self.numbers:
            self.numbers.advance(token_id)
        else:
            matcher.consume_token(token_id)
        if not matcher.is_stopped() or matcher.is_error() or (self.numbers and self.numbers.is_unsettled):
            return False
        if self._request.grammar_after:
            self.matcher, self.numbers, self._tail = None, None, ""
        return not self._request.grammar_after

    def after(self, token_id: int) -> "GrammarState":
        """Returns a copy that has taken a draft token. If the grammar rules that out, it allows nothing more."""
        if self.matcher and self.matcher.is_error():
            return self
        other = copy.copy(self)
        other._splitter, other.matcher = copy.copy(self._splitter), self.matcher and self.matcher.deep_copy()
        other.numbers = self.numbers.copy(other.matcher) if self.numbers and other.matcher else None
        other.advance(token_id)
        return other

    def _think_or_write(self, token_id: int) -> None:
        self._thought_tokens += bool(self._awaited)
        _, answer = self._splitter.feed(self._tokenizer.token_bytes(token_id).decode(errors="replace"), is_last=False)
        self._awaited, self._tail = (
            self._splitter.closing,
            self._tail[-len(self._request.grammar_after) or None :] + answer,
        )
        self._closing = self._closing[1:] if self._closing and self._awaited else None
        self._move_on()

    def _move_on(self) -> None:
        """Starts to close a thought whose budget is spent, or starts the grammar where it is due."""
        grammar, mark = self._request.grammar, self._request.grammar_after
        if self._awaited:
            if self._closing is None and self._budget is not None and self._thought_tokens >= self._budget:
                self._closing = self._tokenizer.continuation(self._awaited)
        elif grammar and self._tail.rstrip().endswith(mark):
            self.matcher = grammar.matcher.deep_copy()
            self.numbers = grammar.numbers and grammar.numbers.copy(self.matcher)
        self._tail = self._tail if mark else ""


def fill_masks(states: Sequence[GrammarState | None], bits: Indices) -> dict[int, list[int]]:
    """Fills a row of `bits` for each state, with a bit for each token that may come next, lowest first.

    Returns, by row, any tokens that may come next even so, if one of them is the model's first choice.
    """
    each = ((state and state.matcher, index) for index, state in enumerate(states))
    if matchers := [(matcher, index) for matcher, index in each if matcher and not matcher.is_error()]:
        _executor().unsafe_compute_mask_ptr(matchers, bits.ctypes.data, bits.shape[1], len(bits))
    exceptions = {}
    for index, state in enumerate(states):
        if not (state and state.matcher):
            bits[index] = 0 if state and state.is_closing else 255
            for token in state.forced()[:1] if state else ():
                bits[index, token >> 3] = 1 << (token & 7)
        elif state.matcher.is_error():
            bits[index] = 0
        elif (numbers := state.numbers) and not numbers.is_in_value:
            numbers.restrict(bits[index])
            if tokens := numbers.if_likeliest():
                exceptions[index] = tokens
    return exceptions


@cache
def _executor() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor()
