"""Keeps a prompt within the context: refuses it, or truncates it if the request says so."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from vlm.core.errors import ContextLengthError, InputError
from vlm.core.requests import Request

_LONGEST_TOKEN = 256  # characters; it lets a huge prompt be refused before it is tokenised
_PIECE, _SEAM = 2**15, 16  # characters, and the most tokens that cutting there could add
_FIELD = "truncate_prompt_tokens"


@dataclass(frozen=True)
class LengthLimit:
    """The room that one request's prompt has."""

    request: Request
    context: int
    closing_ids: Container[int] = ()  # tokens that stay at the end of a truncated prompt, as an encoder expects
    encode: Callable[[str], list[int]] | None = None  # lets a long text be measured a piece at a time

    @property
    def room(self) -> int:
        return self.context if self.request.pooling else self.context - 1

    def check(self, tokens: int, qualifier: str = "") -> None:
        if tokens > self.room:
            need = f"{qualifier}{tokens:,} tokens{'' if self.request.pooling else ' and one for the answer'}"
            remedy = "Shorten it, or use fewer images or detail low." if self.request.prompt.media else "Shorten it."
            error = ContextLengthError(
                f"The prompt needs {need}, but the context holds {self.context:,} (max_model_len). {remedy}"
            )
            error.lengths = tokens, self.room
            raise error

    def worth_tokenising(self, text: str, may_cut: bool) -> str:
        """Returns the text, or as much of a huge one as truncation could keep."""
        keeps_start, length, tokens = bool(self.request.pooling), 0, 0
        while self.encode and tokens <= self.context and length + _PIECE < len(text):
            piece = text[length : length + _PIECE] if keeps_start else text[-length - _PIECE : len(text) - length]
            length, tokens = length + _PIECE, tokens + max(len(self.encode(piece)) - _SEAM, _PIECE // _LONGEST_TOKEN)
        if not self.encode and len(text) > self.context * _LONGEST_TOKEN:
            length, tokens = self.context * _LONGEST_TOKEN, len(text) // _LONGEST_TOKEN + 1
        if tokens <= self.context:
            return text
        if self.request.truncate is None or not may_cut:
            self.check(tokens, "at least ")
        return text[:length] if keeps_start else text[-length:]

    def fit(self, token_ids: list[int], keeps_images: Callable[[list[int], list[int]], bool] | None) -> list[int]:
        """Returns the tokens to run. `keeps_images(all, kept)` says whether a truncation leaves every image whole."""
        if (keep := self.request.truncate) is not None:
            if keep != -1 and not 1 <= keep <= self.context:
                raise InputError(f"{_FIELD} must be -1, or from 1 to the context's {self.context}, not {keep}.", _FIELD)
            keep = self.room if keep == -1 else min(keep, self.room)
            kept = token_ids[:keep] if self.request.pooling else token_ids[-keep:]
            if token_ids and token_ids[-1] in self.closing_ids:
                kept[-1] = token_ids[-1]
            if keeps_images and not keeps_images(token_ids, kept):
                raise InputError(f"{_FIELD} would cut into an image: the prompt has {len(token_ids):,} tokens.", _FIELD)
            token_ids = kept
        if not token_ids:
            raise InputError("The prompt is empty.")
        self.check(len(token_ids))
        return token_ids
