"""Log-probabilities in each route's wire format."""

import codecs
from collections.abc import Sequence

from vlm.core.events import Logprob, TokenLogprobs
from vlm.runners.protocols.schemas import Json


def _best(logprobs: TokenLogprobs, top: int) -> list[Logprob]:
    return sorted(logprobs.values(), key=lambda entry: entry.rank)[: None if top < 0 else top]


def for_chat(token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs], top: int) -> Json:
    def shown(entry: Logprob) -> Json:
        return {"token": entry.decoded_token, "logprob": entry.logprob, "bytes": list(entry.token_bytes)}

    content = [
        shown(entries[token_id]) | {"top_logprobs": list(map(shown, _best(entries, top)))}
        for token_id, entries in zip(token_ids, logprobs, strict=True)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Writes the older format, whose offsets run on from chunk to chunk."""

    def __init__(self) -> None:
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character may take several tokens

    def add(self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs | None], echo: str = "") -> Json:
        """Returns the columns for these tokens. A prompt's come with its text, and the first has no log-probability."""
        pieces = [
            entries[token_id].token_bytes if entries else b""
            for token_id, entries in zip(token_ids, logprobs, strict=True)
        ]
        if logprobs and not logprobs[0]:  # its bytes are those of the text that the others leave over
            whole, rest = echo.encode(errors="replace"), b"".join(pieces)
            pieces[0] = whole[: max(0, len(whole) - len(rest))]
            self._offset -= rest == b" " + whole  # SentencePiece's first space
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, entries, piece in zip(token_ids, logprobs, pieces, strict=True):
            columns["tokens"].append(piece.decode(errors="replace"))
            columns["token_logprobs"].append(entries and entries[token_id].logprob)
            # Parts of characters all read the same, and then the likeliest stays.
            best = {e.decoded_token: e.logprob for e in reversed(_best(entries, -1))} if entries else None
            columns["top_logprobs"].append(best)
            if piece and not 0x80 <= piece[0] < 0xC0:  # a character that was left open ends before it
                self._offset += len(self._decoder.decode(b"", final=True))
            columns["text_offset"].append(max(0, self._offset))
            self._offset += len(self._decoder.decode(piece))
        return columns


def for_prompt(logprobs: Sequence[TokenLogprobs | None] | None) -> list[Json | None] | None:
    """Returns vLLM's prompt_logprobs."""

    def shown(entries: TokenLogprobs) -> Json:
        return {
            str(i): {"logprob": e.logprob, "rank": e.rank, "decoded_token": e.decoded_token} for i, e in entries.items()
        }

    return None if logprobs is None else [None if entries is None else shown(entries) for entries in logprobs]
