"""Orders a search's hits with a cross-encoder, and answers a question from them."""

import math
import re
from collections import Counter
from typing import Any

from vlm.core.errors import InputError, VlmError
from vlm.core.outputs import RequestOutput
from vlm.core.requests import ChatPrompt, Message, Pooling, RawPrompt, Request
from vlm.core.sampling import SamplingParams
from vlm.frontend.client import JobClient
from vlm.runners.generate.drive import run_all

Hit = dict[str, Any]
_WORD = re.compile(r"\d(?:[\d.,]*\d)?|[\u3000-\u9fff]|[^\W\d]+")
_DRAWN = 0.4  # an answer with no more of its new words from the passages does not rest on them
_CITED = 0.5  # of the best passage's support


def passage(hit: Hit) -> str:
    return "\n\n".join(filter(None, (hit.get("heading"), hit["text"])))


def place(hit: Hit) -> str:
    """Names a hit's document and pages, or else its heading."""
    pages, source = hit.get("pages"), hit.get("source") or hit["id"]
    if not pages:
        return f"{source}, {hit['heading']}" if hit.get("heading") else str(source)
    return f"{source}, page {pages[0]}" if len(pages) == 1 else f"{source}, pages {pages[0]}-{pages[-1]}"


def reranked(client: JobClient, query: str, hits: list[Hit]) -> list[Hit]:
    if not client.facts().scores_pairs:
        raise InputError("--reranker needs a cross-encoder, such as ms-marco-minilm.")
    pooling = Pooling("score", query=query)
    requests = [Request(str(n), RawPrompt(passage(hit)), pooling=pooling, truncate=-1) for n, hit in enumerate(hits)]
    scored = (
        hit | {"score": float(checked(result).pooled[0])}
        for hit, result in zip(hits, run_all(client, requests), strict=True)
    )
    return sorted(scored, key=lambda hit: -hit["score"])


def checked(result: RequestOutput) -> RequestOutput:
    if result.error or result.cancelled:
        raise result.error or VlmError("The engine stopped before it had answered.")
    return result


def question_request(question: str, hits: list[Hit], params: SamplingParams) -> Request:
    """The best passage comes last, next to the question."""
    passages = "\n\n---\n\n".join(map(passage, reversed(hits)))
    text = f"{passages}\n\n---\n\nAnswer this question from the passages above, briefly. {question}"
    return Request("answer", ChatPrompt((Message("user", (text,)),)), params, may_think=True)


def support(question: str, answer: str, hits: list[Hit]) -> tuple[list[Hit], list[str]]:
    """Returns the hits that an answer draws on, by the words that they share, and its numbers that none has.

    A model's own citations are often wrong, and a small one gives none.
    """
    asked, each = _words(question), [_words(passage(hit)) for hit in hits]
    spread, said = Counter(word for words in each for word in words), _words(answer)
    invented = sorted(word for word in said - asked if word[0].isdigit() and not spread[word])
    if sum(len(word) for word in said - asked if spread[word]) <= _DRAWN * sum(map(len, said - asked)):
        return [], invented
    weights = {
        word: math.log(1 + len(hits) / spread[word]) * (1 + (word not in asked))
        for word in said | asked
        if spread[word]
    }
    cited, least = list[Hit](), 0.0
    while weights and len(cited) < len(hits):  # each further hit must add what the others lack
        scores = [sum(weights.get(word, 0) for word in words) for words in each]
        best = scores.index(max(scores))
        if scores[best] < least and not any(word[0].isdigit() for word in (each[best] & weights.keys())):
            break
        least = least or _CITED * scores[best]
        cited.append(hits[best])
        weights = {word: weight for word, weight in weights.items() if word not in each[best] | asked}
    return cited, invented


def _words(text: str) -> set[str]:
    return {word.replace(",", "") for word in _WORD.findall(text.casefold())}
