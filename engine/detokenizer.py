"""Tokens to text, a token at a time. What it gives out is final: never half a character or part of a stop string."""

from bisect import bisect_right
from collections.abc import Callable, Container, Sequence

_INCOMPLETE = "\ufffd"
_PROMPT_CONTEXT = 4


class Detokenizer:
    """Decodes one sequence. A token's text depends on its neighbours, so each is decoded behind the piece before."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        skipped: Container[int],
        own_text: Callable[[int], str] = lambda _: "",
    ) -> None:
        """`own_text` is a quick way for the tokens that need no context."""
        self._decode, self._skipped, self._own_text = decode, skipped, own_text
        self._context = [token_id for token_id in prompt[-_PROMPT_CONTEXT:] if token_id not in skipped]
        while self._context and _INCOMPLETE in decode(self._context):
            del self._context[0]
        self._pending: list[int] = []
        self._given = 0  # characters of the pending tokens that are out already

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        if not self._pending and (text := self._own_text(token_id)):
            self._context = [token_id]
            return text
        self._pending.append(token_id)
        text = self._pending_text()
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._given :]
        if text and whole == text:
            self._context, self._pending, self._given = self._pending, [], 0
        else:
            self._given += len(new)
        return new

    def flush(self) -> str:
        """Returns the bytes that never became a character."""
        return self._pending_text()[self._given :] if self._pending else ""

    def _pending_text(self) -> str:
        before, text = self._decode(self._context), self._decode(self._context + self._pending)
        # SentencePiece spoils a whole run of bytes for one bad one, the context's included.
        return text[len(before) :] if text.startswith(before) else self._decode(self._pending)


class StopStrings:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops, self._include = sorted(stops), include
        self._held = ""

    def add(self, text: str, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that is now final, and the stop string that ended it, if one did."""
        if not self._stops:
            return text, None
        searched, text = len(self._held), self._held + text
        if may_stop:
            found = ((text.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self._stops)
            if matches := [(start + len(stop), start, stop) for start, stop in found if start >= 0]:
                end, start, stop = min(matches)
                self._held = ""
                return text[: end if self._include else start], stop
        cut = next((i for i in range(len(text)) if self._begins_a_stop(text[i:])), len(text))
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        return self._held

    def _begins_a_stop(self, tail: str) -> bool:
        place = bisect_right(self._stops, tail)
        return place < len(self._stops) and self._stops[place].startswith(tail)
