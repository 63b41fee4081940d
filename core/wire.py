"""Events as JSON, between `vlm serve` and `--server`."""

import base64
from typing import Any

from vlm.core.events import Accepted, Encoding, Event, Logprob, Pooled, Prefilled, Token, TokenLogprobs

VERSION = 1


def _write_scores(scores: TokenLogprobs | None) -> list[list[Any]] | None:
    return (
        scores and [[i, e.logprob, e.rank, base64.b64encode(e.token_bytes).decode()] for i, e in scores.items()]
    ) or None


def _read_scores(rows: list[list[Any]] | None) -> TokenLogprobs | None:
    entries = [(i, logprob, rank, base64.b64decode(raw)) for i, logprob, rank, raw in rows or ()]
    return {i: Logprob(logprob, rank, raw.decode(errors="replace"), raw) for i, logprob, rank, raw in entries} or None


def write_event(event: Event) -> list[Any]:
    """Any but Finished."""
    match event:
        case Accepted():
            return ["accepted", event.prompt, event.prompt_token_ids, event.n]
        case Encoding():
            return ["encoding", event.done, event.total]
        case Prefilled():
            scores = None if event.prompt_logprobs is None else list(map(_write_scores, event.prompt_logprobs))
            return ["prefilled", event.cached_tokens, scores, event.seconds]
        case Pooled():
            return ["pooled", event.states.tolist()]
        case Token():
            scored = _write_scores(event.logprobs)
            return ["token", event.index, event.token_id, event.text, scored, event.finish_reason, event.stop_reason]
    raise ValueError("the end of a request is the end of its stream")


def read_event(written: list[Any]) -> Event:
    match written:
        case ["accepted", prompt, token_ids, n]:
            return Accepted(prompt, token_ids, n)
        case ["encoding", done, total]:
            return Encoding(done, total)
        case ["prefilled", cached, scores, seconds]:
            return Prefilled(cached, scores and list(map(_read_scores, scores)), seconds)
        case ["pooled", states]:
            import numpy as np

            return Pooled(np.array(states, np.float32))
        case ["token", index, token_id, text, scores, finish_reason, stop_reason]:
            return Token(index, token_id, text, _read_scores(scores), finish_reason, stop_reason)
    raise ValueError("it sent an unknown event")
