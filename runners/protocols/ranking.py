"""The bodies that score texts against each other: rerank, as Cohere and Jina have it, and vLLM's score."""

from collections.abc import Sequence

from pydantic import AliasChoices, Field

from vlm.core.errors import InputError
from vlm.core.outputs import RequestOutput
from vlm.core.requests import Pooling, RawPrompt, Request
from vlm.runners.protocols.context import Context, usage_of
from vlm.runners.protocols.schemas import Body, Json, Part


class Passage(Part):
    """A document to rank."""

    text: str


class RerankBody(Body):
    """The body of /v1/rerank."""

    query: str
    documents: list[str | Passage] = Field(min_length=1)
    top_n: int = Field(0, ge=0)
    return_documents: bool = True
    truncate_prompt_tokens: int | None = None


class ScoreBody(Body):
    """The body of /score."""

    text_1: str | list[str] = Field(validation_alias=AliasChoices("text_1", "queries"))
    text_2: str | list[str] = Field(validation_alias=AliasChoices("text_2", "documents"))
    truncate_prompt_tokens: int | None = None


class _Pairs:
    """A cross-encoder reads each pair together. Any other model embeds each text, and the score is their cosine."""

    def __init__(self, pairs: list[tuple[str, str]], truncate: int | None, context: Context) -> None:
        self._pairs, self._truncate, self._is_crossed = pairs, truncate, context.facts().scores_pairs
        self._texts = list(dict.fromkeys(text for pair in pairs for text in pair))

    def requests(self) -> list[Request]:
        if self._is_crossed:
            asked = [(text, Pooling("score", query=query)) for query, text in self._pairs]
        else:
            asked = [(text, Pooling("embed", normalize=True)) for text in self._texts]
        return [Request("", RawPrompt(text), pooling=pooling, truncate=self._truncate) for text, pooling in asked]

    def _scores(self, results: Sequence[RequestOutput]) -> list[float]:
        if self._is_crossed:
            return [float(result.pooled[0]) for result in results]
        vectors = {text: result.pooled for text, result in zip(self._texts, results, strict=True)}
        return [float(vectors[first] @ vectors[second]) for first, second in self._pairs]


class Rerank(_Pairs):
    """Translates one body of /v1/rerank."""

    id_prefix, kind = "rerank", "list"

    def __init__(self, body: RerankBody, context: Context) -> None:
        texts = [one if isinstance(one, str) else one.text for one in body.documents]
        super().__init__([(body.query, text) for text in texts], body.truncate_prompt_tokens, context)
        self._body = body
        self.blame: dict[str | None, str] = {None: "documents"}

    def response(self, results: Sequence[RequestOutput]) -> Json:
        ranked = sorted(enumerate(self._scores(results)), key=lambda entry: -entry[1])[: self._body.top_n or None]
        entries = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": self._pairs[index][1]}} if self._body.return_documents else {})
            for index, score in ranked
        ]
        return {"results": entries, "usage": usage_of(results)}


class Score(_Pairs):
    """Translates one body of /score."""

    id_prefix, kind = "score", "list"

    def __init__(self, body: ScoreBody, context: Context) -> None:
        firsts, seconds = ([given] if isinstance(given, str) else given for given in (body.text_1, body.text_2))
        if not seconds or len(firsts) not in (1, len(seconds)):
            raise InputError("text_2 needs at least one text, and text_1 one text or as many as text_2.", "text_2")
        pairs = list(zip(firsts * (len(seconds) // len(firsts)), seconds, strict=True))
        super().__init__(pairs, body.truncate_prompt_tokens, context)
        self.blame: dict[str | None, str] = {None: "text_2"}

    def response(self, results: Sequence[RequestOutput]) -> Json:
        data = [{"index": i, "object": "score", "score": score} for i, score in enumerate(self._scores(results))]
        return {"data": data, "usage": usage_of(results)}
