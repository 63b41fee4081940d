"""Routes that read a prompt and generate nothing: embeddings, pooling and the tokenizer."""

import base64
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from vlm.core.errors import InputError
from vlm.core.requests import Pooling, Prompt, Request, pooling_task
from vlm.core.sampling import SamplingParams
from vlm.runners.serve.reading import chat_prompt, raw_prompts
from vlm.runners.serve.responses import Json, json_response
from vlm.runners.serve.schemas import DetokenizeBody, PoolingBody, PromptBody, Prompts, TokenizeBody
from vlm.runners.serve.service import Call, CallDependency, Service, blaming, new_router, usage_of

router = new_router()


def encode_states(states: Any, encoding_format: str) -> Any:
    return base64.b64encode(states.astype("<f4").tobytes()).decode() if encoding_format == "base64" else states.tolist()


async def _requests(
    service: Service, body: PromptBody, text: Prompts | None, text_field: str, expects_answer: bool, **more: Any
) -> list[Request]:
    prompts: Sequence[Prompt]
    if text is not None and body.messages is None:
        prompts = raw_prompts(text)
    elif text is None and body.messages is not None:
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools or ()]
        prompts = [await chat_prompt(service, body, body.messages, tools, expects_answer)]
    else:
        raise InputError(f"Give either {text_field} or messages.", text_field)
    params = SamplingParams(add_special_tokens=body.add_special_tokens)
    return [Request("", prompt, params, body.mm_processor_kwargs or {}, **more) for prompt in prompts]


async def _pool(body: PoolingBody, call: Call, envelope: Json, task: str, kind: str, key: str) -> Response:
    with blaming("input" if body.messages is None else "messages"):
        pooling = Pooling(pooling_task(task), body.normalize, body.dimensions)
        more = {"pooling": pooling, "truncate": body.truncate_prompt_tokens}
        results = await call.run(await _requests(call.service, body, body.input, "input", False, **more))

    def respond() -> Response:
        data = [
            {"index": i, "object": kind, key: encode_states(r.pooled, body.encoding_format)}
            for i, r in enumerate(results)
        ]
        return json_response(envelope | {"data": data, "usage": usage_of(results)})

    return await call.service.off_loop(respond)


@router.post("/v1/embeddings")
async def embeddings(body: PoolingBody, call: CallDependency) -> Response:
    if body.task not in (None, "embed"):
        raise InputError("This route's task is embed. /pooling has the others.", "task")
    return await _pool(body, call, call.envelope(body, "embd", "list"), "embed", "embedding", "embedding")


@router.post("/pooling")
async def pooling(body: PoolingBody, call: CallDependency) -> Response:
    return await _pool(body, call, call.envelope(body, "pool", "list"), body.task or "token_embed", "pooling", "data")


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, call: CallDependency) -> Response:
    service, client = call.service, call.service.client
    call.envelope(body, "tokn", "tokens")
    with blaming("prompt" if body.messages is None else "messages"):
        (request,) = await _requests(service, body, body.prompt, "prompt", True)
        tokens = await service.off_loop(client.tokenize, request)
    names = client.token_names(tokens) if body.return_token_strs else None
    return json_response(
        {"count": len(tokens), "max_model_len": client.facts().context, "tokens": tokens, "token_strs": names}
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, call: CallDependency) -> Response:
    call.envelope(body, "tokn", "text")
    return json_response({"prompt": await call.service.off_loop(call.service.client.detokenize, body.tokens)})
