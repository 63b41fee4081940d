"""The routes behind --server and --keep-alive. They give the engine's own events, so rows equal a local run's."""

from collections.abc import AsyncIterator
from dataclasses import replace

import msgspec
from starlette.responses import Response

from vlm.configs.server import PoolingSettings
from vlm.core.errors import InputError, VlmError, summary
from vlm.core.events import Finished
from vlm.core.notices import Notices, caller_notices
from vlm.core.options import options_of
from vlm.core.requests import CALLER_SEPARATOR, Pooling, Prompt, Request
from vlm.frontend.remote import Description
from vlm.inputs.messages import read_messages
from vlm.runners.protocols.context import Context
from vlm.runners.protocols.reading import chat_prompt, checked_params, raw_prompts
from vlm.runners.protocols.schemas import DetokenizeBody, JobBody, Json
from vlm.runners.serve.host import RequestGroup
from vlm.runners.serve.responses import ApiError, event_stream, json_response
from vlm.runners.serve.service import CallDependency, new_router

router = new_router()


@router.get("/vlm/engine", include_in_schema=False)
async def engine(call: CallDependency, model: str = "", load: bool = True) -> Response:
    call.pick_model(model)  # the caller checks the name
    service, settings = call.service, call.service.settings
    try:
        if load:  # its files may have changed since it was unloaded
            await service.host.load()
    except VlmError as error:
        raise ApiError(500, str(error), code=error.type) from error
    facts, names = service.client.facts(), [*service.names, settings.model]
    own = (settings.prompt, settings.sampling, service.recipe, settings.ocr, service.digest(call.adapter))
    about = Description(facts, service.host.engines, names, *own)
    return json_response(_as_json(about))


@router.post("/vlm/requests", include_in_schema=False)
async def run(body: JobBody, call: CallDependency) -> Response:
    call.model_name(body)
    service = call.service
    service.host.check_room()  # before any image is read
    warnings: list[str] = []
    caller_notices.set(Notices(warnings.append))
    pooling = _pooling(body.pooling) if body.pooling else None
    params, prompt = (
        checked_params(service.context, body.sampling),
        await service.off_loop(_prompt, service.context, body),
    )
    name = CALLER_SEPARATOR + body.id if body.id else ""
    request = Request(name, prompt, params, body.mm_processor_kwargs or {}, pooling, body.truncate_prompt_tokens)
    request = replace(request, may_think=body.may_think, grammar_after=body.grammar_after)
    if body.check_only:
        await service.off_loop(service.client.check, request)
        return json_response({"warnings": warnings})
    group = await call.submit([request], streaming=True)
    if body.digest not in (
        None,
        service.digest(),
        service.digest(call.adapter),
    ):  # asked now, since this request may have loaded new weights
        raise ApiError(409, "The server's model has changed.")
    return event_stream(_events(group, warnings))


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, call: CallDependency) -> Response:
    call.model_name(body)
    return json_response({"prompt": await call.service.off_loop(call.service.client.detokenize, body.tokens)})


def _pooling(given: Json) -> Pooling:
    try:
        pooling, options = msgspec.convert(given, Pooling), options_of(PoolingSettings)
        config = pooling.config and {name: options[name].type.parse(value) for name, value in pooling.config.items()}
        options["method"].type.parse(pooling.fallback_method)
    except (KeyError, ValueError) as error:
        raise InputError(f"pooling cannot be read: {summary(error)}.", "pooling") from None
    return replace(pooling, config=config)


def _prompt(context: Context, body: JobBody) -> Prompt:
    if body.prompt is None:
        return chat_prompt(context, body, body.messages, [], expects_answer=True)
    prompt, *others = raw_prompts(body.prompt)
    if others:
        raise InputError("Give one prompt.", "prompt")
    parts = read_messages([{"role": "user", "content": body.images}], context.settings, None, context.access)[0].parts
    return replace(prompt, media=tuple(part for part in parts if not isinstance(part, str)))


async def _events(group: RequestGroup, warnings: list[str]) -> AsyncIterator[list[Json]]:
    async for batch in group.batches():
        if warnings:
            yield [{"warnings": [warnings.pop(0) for _ in list(warnings)]}]
        yield [_as_json(event) for _, event in batch if not isinstance(event, Finished)]  # the stream's end says that


def _as_json(message: object) -> Json:
    return dict(msgspec.to_builtins(message, str_keys=True, enc_hook=lambda array: array.tolist()))
