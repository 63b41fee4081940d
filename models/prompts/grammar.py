"""Constrained output with llguidance: which tokens keep an answer within its schema, pattern or grammar."""

import copy
import json
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from vlm.core.errors import InputError, shorten
from vlm.core.json_grammar import for_grammar
from vlm.core.sampling import Sampling
from vlm.core.thinking import CLOSE
from vlm.models.prompts.tokenizer import Tokenizer

if TYPE_CHECKING:  # most runs have no grammar, and need not wait for the import
    from llguidance import LLMatcher, LLTokenizer


class Grammar:
    """One answer's place in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """Returns a bit for each token, lowest first. If the grammar has broken down, it allows nothing."""
        bits = self._matcher.compute_bitmask()
        return b"\0" if self._matcher.is_error() else bits

    def advance(self, token_id: int) -> bool:
        """Takes a token, and says whether the answer is now complete, with nothing that could follow."""
        return self._matcher.consume_token(token_id) and self._matcher.is_stopped()

    def forced(self) -> list[int]:
        """Returns the usual tokens for the text that must come next."""
        return self._matcher.compute_ff_tokens()

    def problem(self) -> str:
        return shorten(" ".join(self._matcher.get_error().split()), 300)


class AfterThinking(Grammar):
    """Allows any token but an end token until the model closes its thought, and then follows the grammar."""

    def __init__(self, matcher: "LLMatcher", tokenizer: Tokenizer, free: bytes) -> None:
        super().__init__(matcher)
        self._tokenizer, self._free = tokenizer, free
        self._tail: bytes | None = b""  # the latest of the thought, while it lasts

    def copy(self) -> "Grammar":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def allowed(self) -> bytes:
        return super().allowed() if self._tail is None else self._free

    def advance(self, token_id: int) -> bool:
        if self._tail is None:
            return super().advance(token_id)
        tail = self._tail[-len(CLOSE) :] + self._tokenizer.token_bytes(token_id)
        self._tail = None if CLOSE.encode() in tail else tail
        return False

    def forced(self) -> list[int]:
        return super().forced() if self._tail is None else []


class GrammarCompiler:
    """Compiles requests' constraints for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_token_ids = tokenizer, vocab_size, list(eos_token_ids)
        self._vocabulary: LLTokenizer | None = None  # it takes up to a second to build, and most runs never need it
        self._lock = threading.Lock()

    def compile(self, sampling: Sampling, thinks_first: bool = False) -> Grammar | None:
        if (field := sampling.constraint) is None:
            return None
        from llguidance import LLMatcher, LLTokenizer

        with self._lock:
            if self._vocabulary is None:
                definition, size = self._tokenizer.definition()
                eos: Any = self._eos_token_ids or None
                self._vocabulary = LLTokenizer(definition, n_vocab=max(size, self._vocab_size), eos_token=eos)
        try:
            grammar = Grammar(matcher := LLMatcher(self._vocabulary, _source(sampling), log_level=0))
            size = len(grammar.allowed())  # some faults show only when the first mask is made
            problem = grammar.problem()
        except Exception as error:  # the GBNF converter raises plain exceptions
            problem = shorten(error, 300)
        if problem:
            raise InputError(f"The {field} cannot be used: {problem}", field)
        if not thinks_first:
            return grammar
        free = (1 << self._vocab_size) - 1 - sum(1 << token_id for token_id in set(self._eos_token_ids))
        return AfterThinking(matcher, self._tokenizer, free.to_bytes(size, "little"))


def _source(sampling: Sampling) -> str:
    from llguidance import LLMatcher, grammar_from

    if sampling.wants_json:
        schema = {"type": "object"} if sampling.schema is None else sampling.schema
        return LLMatcher.grammar_from_json_schema(json.dumps(for_grammar(schema)))
    if sampling.regex is not None:
        return LLMatcher.grammar_from_regex(sampling.regex)
    if sampling.choice is not None:
        return LLMatcher.grammar_from_lark(
            "start: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in sampling.choice)
        )
    return grammar_from("gbnf", sampling.grammar or "")  # it tells Lark from GBNF
