"""The routes behind `vlm generate --server`. They give the engine's own events, so its rows equal a local run's."""

from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from functools import partial

from starlette.responses import Response

from vlm.core import wire
from vlm.core.errors import InputError
from vlm.core.events import Finished
from vlm.core.requests import Pooling, Prompt, Request, pooling_task
from vlm.inputs.messages import read_messages
from vlm.runners.serve.host import Job
from vlm.runners.serve.reading import chat_prompt, checked_params, raw_prompts
from vlm.runners.serve.responses import Json, event_stream, json_response
from vlm.runners.serve.schemas import JobBody
from vlm.runners.serve.service import CallDependency, Service, new_router

router = new_router()


@router.get("/vlm/engine", include_in_schema=False)
async def engine(call: CallDependency) -> Response:
    service, settings = call.service, call.service.settings
    return json_response(
        {
            "version": wire.VERSION,
            "names": [*service.names, settings.model],
            "prompt": settings.prompt,
            "sampling": settings.sampling,
            "recipe": service.recipe,
            "facts": asdict(service.client.facts()),
            "engines": list(map(asdict, service.engines)),
        }
    )


@router.post("/vlm/requests", include_in_schema=False)
async def run(body: JobBody, call: CallDependency) -> Response:
    service = call.service
    pooling = body.task and Pooling(pooling_task(body.task), body.normalize, body.dimensions)
    params, prompt = checked_params(service, body.sampling), await _prompt(service, body)
    request = Request("", prompt, params, body.mm_processor_kwargs or {}, pooling or None, body.truncate_prompt_tokens)
    if body.check_only:
        await service.off_loop(service.client.check, request)
        return json_response({})
    return event_stream(_events(await call.submit([request], streaming=True)))


async def _prompt(service: Service, body: JobBody) -> Prompt:
    if body.prompt is None:
        return await chat_prompt(service, body, body.messages, [], expects_answer=True)
    prompt, *others = raw_prompts(body.prompt)
    if others:
        raise InputError("Give one prompt.", "prompt")
    read = partial(read_messages, settings=service.settings, access=service.access)
    parts = (await service.off_loop(read, [{"role": "user", "content": body.images}]))[0].parts
    return replace(prompt, images=tuple(part for part in parts if not isinstance(part, str)))


async def _events(job: Job) -> AsyncIterator[list[Json]]:
    async for batch in job.batches():
        yield [{"event": wire.write_event(event)} for _, event in batch if not isinstance(event, Finished)]
