"""The routes of FastChat's worker protocol. Errors travel in the body, under HTTP 200."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.responses import Response, StreamingResponse

from vlm.core.errors import VlmError
from vlm.core.events import Token
from vlm.core.requests import Pooling, Request
from vlm.runners.protocols.conv_templates import IMAGE_PLACEHOLDER, OWN_TEMPLATE, named_template
from vlm.runners.protocols.fastchat import CountBody, EmbeddingsBody, WorkerBody, read_params, read_prompt, write_frame
from vlm.runners.protocols.pooling import encode_states
from vlm.runners.protocols.reading import raw_prompts
from vlm.runners.protocols.schemas import Json
from vlm.runners.serve.responses import ApiError, json_response, to_bytes, worker_failure
from vlm.runners.serve.service import Call, CallDependency, Hub, new_router

router = new_router()


def worker_status(hub: Hub) -> Json:
    names = (name for one in hub.services for name in (*one.worker_names, *one.adapters))
    unfinished = sum(service.host.unfinished for service in hub.services)
    return {"model_names": tuple(names), "speed": 1, "queue_length": unfinished + hub.worker_waiting}


@asynccontextmanager
async def _slot(hub: Hub) -> AsyncIterator[None]:
    hub.worker_waiting += 1
    try:
        await hub.worker_slots.acquire()
    finally:
        hub.worker_waiting -= 1
    try:
        yield
    finally:
        hub.worker_slots.release()


async def _frames(body: WorkerBody, call: Call, streaming: bool) -> AsyncIterator[Json]:
    call.pick_model(body.model)
    service = call.service
    service.context.note_unused(body)
    try:
        async with _slot(call.hub):
            params = read_params(service.context, body)
            prompt = await service.off_loop(read_prompt, service.context, body.prompt, body.images)
            group = await call.submit([Request("", prompt, params)], streaming)
            async for batch in group.batches():
                if any(isinstance(event, Token) for _, event in batch) and not group.results[0].error:
                    yield write_frame(body, group.results[0])
    except (VlmError, ApiError) as error:
        yield worker_failure(error)


@router.post("/worker_generate_stream")
async def generate_stream(body: WorkerBody, call: CallDependency) -> Response:
    return StreamingResponse(to_bytes(frame) + b"\0" async for frame in _frames(body, call, streaming=True))


@router.post("/worker_generate")
async def generate(body: WorkerBody, call: CallDependency) -> Response:
    return json_response([frame async for frame in _frames(body, call, streaming=False)][-1])


@router.post("/worker_get_embeddings")
async def embeddings(body: EmbeddingsBody, call: CallDependency) -> Response:
    call.pick_model(body.model)
    try:
        async with _slot(call.hub):
            pooling = Pooling("embed", normalize=True, fallback_method="mean")
            results = await call.run([Request("", prompt, pooling=pooling) for prompt in raw_prompts(body.input)])
    except (VlmError, ApiError) as error:
        return json_response(worker_failure(error))
    vectors = [encode_states(result.pooled, body.encoding_format or "float") for result in results]
    return json_response({"embedding": vectors, "token_num": sum(result.usage.prompt_tokens for result in results)})


@router.post("/count_token")
async def count_token(body: CountBody, call: CallDependency) -> Response:
    call.pick_model(body.model)

    def tokens() -> Any:
        text_only = read_prompt(call.service.context, body.prompt.replace(IMAGE_PLACEHOLDER, ""), [])
        return call.service.client.tokenize(Request("", text_only))

    try:
        return json_response({"count": len(await call.service.off_loop(tokens)), "error_code": 0})
    except VlmError as error:
        return json_response(worker_failure(error))


@router.post("/worker_get_status")
async def status(call: CallDependency) -> Response:
    return json_response(worker_status(call.hub))


@router.post("/model_details")
async def model_details(call: CallDependency) -> Response:
    return json_response({"context_length": call.service.client.facts().context})


@router.post("/worker_get_conv_template")
async def conv_template(call: CallDependency) -> Response:
    name = call.service.options.conv_template
    if not name and call.service.client.facts().has_chat_template:
        return json_response({"conv": OWN_TEMPLATE})
    return json_response({"conv": named_template(name or "vicuna_v1.1")})
