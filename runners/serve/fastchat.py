"""FastChat's worker protocol. Errors travel in the body, under HTTP 200."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from starlette.responses import Response, StreamingResponse

from vlm.core.errors import InputError, VlmError
from vlm.core.events import Token
from vlm.core.outputs import RequestOutput
from vlm.core.requests import ChatPrompt, Image, Message, Pooling, Prompt, RawPrompt, Request
from vlm.core.sampling import SamplingParams
from vlm.core.text import count
from vlm.inputs.messages import check_image_count
from vlm.inputs.sources import open_image
from vlm.runners.serve.conv_templates import IMAGE_PLACEHOLDER, OWN_TEMPLATE, as_chatml, named_template, read_turns
from vlm.runners.serve.logprobs import CompletionLogprobs
from vlm.runners.serve.pooling import encode_states
from vlm.runners.serve.reading import checked_params, raw_prompts
from vlm.runners.serve.responses import ApiError, Json, json_response, to_bytes
from vlm.runners.serve.schemas import Body
from vlm.runners.serve.service import Call, CallDependency, Service, new_router

router = new_router()

_INTERNAL_ERROR, _OUT_OF_MEMORY, _OVERLOADED = 50001, 50002, 42903
_GREEDY_BELOW = 1e-5


class WorkerBody(Body):
    prompt: str
    images: list[str] = []  # noqa: RUF012 (pydantic copies it)
    echo: bool = True
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: float = -1
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    logprobs: int | None = None
    best_of: int | None = None
    use_beam_search: bool | None = None


class CountBody(Body):
    prompt: str


class EmbeddingsBody(Body):
    input: list[str]
    encoding_format: str | None = None


def worker_status(service: Service) -> Json:
    names = service.options.served_model_name or (Path(service.settings.model).name,)
    return {"model_names": names, "speed": 1, "queue_length": service.host.unfinished + service.worker_waiting}


def _failure(error: VlmError | ApiError) -> Json:
    reason = error.detail if isinstance(error, ApiError) else str(error)
    is_full = isinstance(error, ApiError) and error.status_code == 429
    is_memory = not isinstance(error, InputError) and "memory" in reason.lower()
    code = _OVERLOADED if is_full else _OUT_OF_MEMORY if is_memory else _INTERNAL_ERROR
    return {"text": f"The request failed.\n\n({reason})", "error_code": code}


@asynccontextmanager
async def _slot(service: Service) -> AsyncIterator[None]:
    service.worker_waiting += 1
    try:
        await service.worker_slots.acquire()
    finally:
        service.worker_waiting -= 1
    try:
        yield
    finally:
        service.worker_slots.release()


def _with_images(text: str, images: list[Image]) -> list[str | Image]:
    """Takes its images from the front of the list."""
    *before, last = text.split(IMAGE_PLACEHOLDER)
    own = [images.pop(0) for _ in before]
    return [part for part in chain(*zip_longest([*map(str.strip, before), last], own)) if part]


def _prompt(service: Service, text: str, sources: list[str]) -> Prompt:
    if (places := text.count(IMAGE_PLACEHOLDER)) != len(sources):
        raise InputError(
            f"The prompt has {count(places, f'{IMAGE_PLACEHOLDER} placeholder')} for {count(len(sources), 'image')}."
        )
    check_image_count(len(sources), service.settings)
    images = [open_image(source, service.settings, None, service.access) for source in sources]
    turns = read_turns(text)
    if turns and (service.options.conv_template or "").endswith("chatml"):
        text = as_chatml(turns)
    elif turns:
        messages = tuple(Message(role, tuple(_with_images(said, images)) or ("",)) for role, said in turns)
        continues = messages[-1].role == "assistant"
        return ChatPrompt(messages, not continues, continues)
    marker = service.client.facts().image_marker or ""
    parts = _with_images(text, list(images))
    return RawPrompt("".join(part if isinstance(part, str) else marker for part in parts), tuple(images))


def _params(service: Service, body: WorkerBody) -> SamplingParams:
    fields = body.model_dump(include=set(WorkerBody.model_fields) - {"model", "prompt", "images", "echo"})
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    fields |= {
        "temperature": 0 if body.temperature <= _GREEDY_BELOW else body.temperature,
        "top_p": max(body.top_p, _GREEDY_BELOW),
        "stop": list(filter(None, stops)),
    }
    return checked_params(service, fields)


def _frame(body: WorkerBody, result: RequestOutput) -> Json:
    (output,), usage = result.outputs, result.usage
    return {
        "text": body.prompt * body.echo + output.text,
        "error_code": 0,
        "usage": {name: getattr(usage, name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")},
        "logprobs": CompletionLogprobs().add(output.token_ids, output.logprobs) if output.logprobs else None,
        "finish_reason": output.finish_reason,
    }


async def _frames(body: WorkerBody, call: Call, streaming: bool) -> AsyncIterator[Json]:
    service = call.service
    service.note_unused(body)
    try:
        async with _slot(service):
            params = _params(service, body)
            prompt = await service.off_loop(_prompt, service, body.prompt, body.images)
            job = await call.submit([Request("", prompt, params)], streaming)
            async for batch in job.batches():
                if any(isinstance(event, Token) for _, event in batch) and not job.results[0].error:
                    yield _frame(body, job.results[0])
    except (VlmError, ApiError) as error:
        yield _failure(error)


@router.post("/worker_generate_stream")
async def generate_stream(body: WorkerBody, call: CallDependency) -> Response:
    return StreamingResponse(to_bytes(frame) + b"\0" async for frame in _frames(body, call, streaming=True))


@router.post("/worker_generate")
async def generate(body: WorkerBody, call: CallDependency) -> Response:
    return json_response([frame async for frame in _frames(body, call, streaming=False)][-1])


@router.post("/worker_get_embeddings")
async def embeddings(body: EmbeddingsBody, call: CallDependency) -> Response:
    try:
        async with _slot(call.service):
            pooling = Pooling("embed", normalize=True, fallback_method="mean")
            results = await call.run([Request("", prompt, pooling=pooling) for prompt in raw_prompts(body.input)])
    except (VlmError, ApiError) as error:
        return json_response(_failure(error))
    vectors = [encode_states(result.pooled, body.encoding_format or "float") for result in results]
    return json_response({"embedding": vectors, "token_num": sum(result.usage.prompt_tokens for result in results)})


@router.post("/count_token")
async def count_token(body: CountBody, call: CallDependency) -> Response:
    def tokens() -> Any:
        text_only = _prompt(call.service, body.prompt.replace(IMAGE_PLACEHOLDER, ""), [])
        return call.service.client.tokenize(Request("", text_only))

    try:
        return json_response({"count": len(await call.service.off_loop(tokens)), "error_code": 0})
    except VlmError as error:
        return json_response(_failure(error))


@router.post("/worker_get_status")
async def status(call: CallDependency) -> Response:
    return json_response(worker_status(call.service))


@router.post("/model_details")
async def model_details(call: CallDependency) -> Response:
    return json_response({"context_length": call.service.client.facts().context})


@router.post("/worker_get_conv_template")
async def conv_template(call: CallDependency) -> Response:
    name = call.service.options.conv_template
    if not name and call.service.client.facts().has_chat_template:
        return json_response({"conv": OWN_TEMPLATE})
    return json_response({"conv": named_template(name or "vicuna_v1.1")})
