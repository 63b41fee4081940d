"""OpenAI's completions."""

from collections import defaultdict
from collections.abc import Sequence

from vlm.core.events import Event, Token
from vlm.core.outputs import CompletionOutput, RequestOutput
from vlm.core.requests import Request
from vlm.runners.protocols import logprobs
from vlm.runners.protocols.context import Context, api_finish_reason, probabilities_of, usage_of
from vlm.runners.protocols.reading import checked_params, constraint_names, raw_prompts, sampling_fields
from vlm.runners.protocols.schemas import CompletionBody, Json


class Completion:
    """Translates one body of /v1/completions, whole or as a stream."""

    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, context: Context) -> None:
        self._body, self._context = body, context
        self.blame: dict[str | None, str] = {None: "prompt"} | constraint_names(body)
        # Evaluation harnesses score a text by echoing it with no new tokens.
        self._echo_only = body.echo and body.model_dump(include={"max_tokens"})["max_tokens"] == 0
        self._wants_prompt_logprobs = False
        self._scorers: dict[int, logprobs.CompletionLogprobs] = defaultdict(logprobs.CompletionLogprobs)
        self._held: list[tuple[int, Token]] = []

    def requests(self) -> list[Request]:
        body = self._body
        fields = sampling_fields(body) | {"logprobs": body.logprobs} | ({"max_tokens": 1} if self._echo_only else {})
        self._wants_prompt_logprobs = "prompt_logprobs" in fields
        if body.echo and body.logprobs is not None:
            fields.setdefault("prompt_logprobs", body.logprobs)
        params = checked_params(self._context, fields, len(prompts := raw_prompts(body.prompt)))
        return [Request("", one, params, truncate=body.truncate_prompt_tokens) for one in prompts]

    def response(self, results: Sequence[RequestOutput]) -> Json:
        pieces = (self._pieces(n, result, output) for n, result in enumerate(results) for output in result.outputs)
        return {"choices": [_joined(*own) for own in pieces], "usage": self.usage(results)}

    def chunks(self, events: Sequence[tuple[int, Event]], results: Sequence[RequestOutput]) -> list[Json]:
        """Returns the chunks for new events, each of which comes with the index of its request."""
        held = self._held + [(number, event) for number, event in events if isinstance(event, Token)]
        self._held, chunks = [], []
        for number, token in held:
            # The first answer brings the prompt's scores, and another answer may be ahead of it.
            if not results[number].outputs[0].token_ids:
                self._held.append((number, token))
                continue
            part = CompletionOutput(token.index, token.text, [token.token_id])
            part.logprobs = [token.logprobs] if token.logprobs else None
            part.finish_reason, part.stop_reason = token.finish_reason, token.stop_reason
            part.probabilities = token.probabilities
            chunks += [{"choices": [piece]} for piece in self._pieces(number, results[number], part)]
        return chunks

    def usage(self, results: Sequence[RequestOutput]) -> Json:
        usage = usage_of(results)
        return usage | {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]} if self._echo_only else usage

    def _pieces(self, number: int, result: RequestOutput, part: CompletionOutput) -> list[Json]:
        """Returns the pieces of a choice for the next part of its answer. Any echo comes before the first part."""
        body, index, pieces = self._body, number * len(result.outputs) + part.index, []
        blank: Json = {"index": index, "text": "", "logprobs": None, "finish_reason": None, "stop_reason": None}
        is_first, scorer = index not in self._scorers, self._scorers[index]
        if is_first and self._wants_prompt_logprobs:
            blank["prompt_logprobs"] = logprobs.for_prompt(result.prompt_logprobs)
        if is_first and body.echo:
            ids, detokenize = result.prompt_token_ids, self._context.detokenize
            is_whole = result.prompt is not None and body.truncate_prompt_tokens is None
            echoed = blank | {"text": result.prompt if is_whole else detokenize(ids)}
            if body.logprobs is not None and result.prompt_logprobs:
                echoed["logprobs"] = scorer.add(ids, result.prompt_logprobs, str(echoed["text"]))
            pieces.append(echoed | {"finish_reason": "length" if self._echo_only else None})
        if not self._echo_only:
            scores = scorer.add(part.token_ids, part.logprobs) if body.logprobs is not None and part.logprobs else None
            ending = {"finish_reason": api_finish_reason(part.finish_reason), "stop_reason": part.stop_reason}
            ending |= probabilities_of(part)
            pieces.append(blank | {"text": part.text, "logprobs": scores} | ending)
        return pieces


def _joined(first: Json, second: Json | None = None) -> Json:
    if second is None:
        return first
    columns = first["logprobs"] and {name: old + second["logprobs"][name] for name, old in first["logprobs"].items()}
    return second | {"text": first["text"] + second["text"], "logprobs": columns}
