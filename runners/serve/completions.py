"""/v1/completions"""

from collections import defaultdict
from collections.abc import AsyncIterator

from starlette.responses import Response

from vlm.core.events import Token
from vlm.core.requests import Request
from vlm.runners.serve import logprobs
from vlm.runners.serve.host import Job
from vlm.runners.serve.reading import checked_params, constraint_names, raw_prompts, sampling_fields
from vlm.runners.serve.responses import Json, event_stream, json_response
from vlm.runners.serve.schemas import CompletionBody
from vlm.runners.serve.service import CallDependency, Service, blaming, new_router, usage_of

router = new_router()


@router.post("/v1/completions")
async def completions(body: CompletionBody, call: CallDependency) -> Response:
    envelope, service = call.envelope(body, "cmpl", "text_completion"), call.service
    with blaming("prompt", **constraint_names(body)):
        fields = sampling_fields(body) | {"logprobs": body.logprobs}
        # Evaluation harnesses score a text by echoing it with no new tokens.
        echo_only = body.echo and fields.get("max_tokens") == 0
        fields |= {"max_tokens": 1} if echo_only else {}
        wants_prompt_logprobs = "prompt_logprobs" in fields
        if body.echo and body.logprobs is not None:
            fields.setdefault("prompt_logprobs", body.logprobs)
        params = checked_params(service, fields)
        requests = [
            Request("", prompt, params, truncate=body.truncate_prompt_tokens) for prompt in raw_prompts(body.prompt)
        ]
        job = await call.submit(requests, body.stream)
        pieces = _pieces(job, body, service, echo_only, wants_prompt_logprobs)
        if body.stream:
            return event_stream(_chunks(pieces, job, envelope, body, echo_only))
        choices: dict[int, Json] = {}
        async for batch in pieces:
            for piece in batch:
                _extend(choices, piece)
    return json_response(envelope | {"choices": [choices[i] for i in sorted(choices)], "usage": _usage(job, echo_only)})


def _usage(job: Job, echo_only: bool) -> Json:
    usage = usage_of(job.results)
    return usage | {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]} if echo_only else usage


def _extend(choices: dict[int, Json], piece: Json) -> None:
    choice = choices.setdefault(piece["index"], piece)
    if choice is not piece:
        choice.update(
            text=choice["text"] + piece["text"], finish_reason=piece["finish_reason"], stop_reason=piece["stop_reason"]
        )
        for name, column in (piece["logprobs"] or {}).items():
            choice["logprobs"][name] += column


async def _pieces(
    job: Job, body: CompletionBody, service: Service, echo_only: bool, wants_prompt_logprobs: bool
) -> AsyncIterator[list[Json]]:
    """Parts of choices, in order. Streaming sends them; otherwise they are joined."""
    scorers: dict[int, logprobs.CompletionLogprobs] = defaultdict(logprobs.CompletionLogprobs)
    held: list[tuple[int, Token]] = []
    async for batch in job.batches():
        held += [(number, event) for number, event in batch if isinstance(event, Token)]
        # The first answer brings the prompt's scores, and another answer may be ahead of it.
        ready = {number for number, result in enumerate(job.results) if result.outputs[0].token_ids}
        tokens, held = [item for item in held if item[0] in ready], [item for item in held if item[0] not in ready]
        pieces = []
        for number, token in tokens:
            result = job.results[number]
            index = number * len(result.outputs) + token.index
            blank: Json = {"index": index, "text": "", "logprobs": None, "finish_reason": None, "stop_reason": None}
            is_first, scorer = index not in scorers, scorers[index]
            if is_first and wants_prompt_logprobs:
                blank["prompt_logprobs"] = logprobs.for_prompt(result.prompt_logprobs)
            if is_first and body.echo:
                ids, detokenize = result.prompt_token_ids, service.client.detokenize
                is_whole = result.prompt is not None and body.truncate_prompt_tokens is None
                echoed = blank | {"text": result.prompt if is_whole else detokenize(ids)}
                if body.logprobs is not None and result.prompt_logprobs:
                    echoed["logprobs"] = scorer.add(ids, result.prompt_logprobs, detokenize(ids[:1]))
                pieces.append(echoed | {"finish_reason": "length" if echo_only else None})
            if not echo_only:
                scores = scorer.add([token.token_id], [token.logprobs]) if body.logprobs is not None else None
                ending = {"finish_reason": token.finish_reason, "stop_reason": token.stop_reason}
                pieces.append(blank | {"text": token.text, "logprobs": scores} | ending)
        yield pieces


async def _chunks(
    pieces: AsyncIterator[list[Json]], job: Job, envelope: Json, body: CompletionBody, echo_only: bool
) -> AsyncIterator[list[Json]]:
    with_usage = body.stream_options.include_usage
    async for batch in pieces:
        yield [envelope | {"choices": [piece]} | ({"usage": None} if with_usage else {}) for piece in batch]
    if with_usage:
        yield [envelope | {"choices": [], "usage": _usage(job, echo_only)}]
