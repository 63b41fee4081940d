"""What the routes share, and one request's view of it."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import fastapi
from fastapi.routing import APIRoute
from starlette.responses import Response

from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.core.errors import InputError, shorten, summary
from vlm.core.outputs import RequestOutput
from vlm.core.requests import Request
from vlm.inputs.access import Access
from vlm.runners.client import EngineClient
from vlm.runners.generate.recipe import engine_recipe
from vlm.runners.serve.gate import Exchange
from vlm.runners.serve.host import EngineHost, Job
from vlm.runners.serve.metrics import Metrics
from vlm.runners.serve.responses import ApiError, Json
from vlm.runners.serve.schemas import Body

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_READERS = 64  # mostly they wait for image URLs
_LARGE_BODY = 64 * 1024
_MOST_FIELDS_LOGGED = 256


class Service:
    def __init__(self, client: EngineClient, settings: Settings, options: ServerSettings) -> None:
        self.client, self.settings, self.options = client, settings, options
        self.names = options.served_model_name or (settings.model,)
        self.recipe, self.engines = engine_recipe(settings), client.engines()  # as loaded, whatever the files become
        self.started = int(time.time())
        folder = options.allowed_local_media_path
        self.access = Access(Path(folder).expanduser().resolve() if folder else None, options.allowed_media_domains)
        self.metrics = Metrics(client, self.names[0])
        self.host = EngineHost(client, self.metrics, options.max_waiting_requests)
        self.worker_slots = asyncio.Semaphore(options.limit_worker_concurrency or options.max_waiting_requests * 2)
        self.worker_waiting = 0
        self.parsing = asyncio.Lock()
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix="vlm-read")
        self._logged_fields: set[str] = set()

    async def off_loop(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._readers, work, *arguments)

    def model_name(self, asked: str | None) -> str:
        if asked and self.options.served_model_name and asked not in self.names:
            raise ApiError(
                404, f"There is no model '{shorten(asked)}'. This server has {', '.join(self.names)}.", "model"
            )
        return asked if asked in self.names else self.names[0]

    def note_unused(self, body: Body) -> None:
        for name in set(body.unused_fields()) - self._logged_fields:
            if len(self._logged_fields) < _MOST_FIELDS_LOGGED:
                self._logged_fields.add(name)
                logger.warning("Requests have the field %r, which is accepted and has no effect.", shorten(name, 40))


class Call:
    """One request to a route."""

    def __init__(self, request: fastapi.Request) -> None:
        self.service: Service = request.app.state.service
        self._exchange: Exchange = request.scope["exchange"]

    def envelope(self, body: Body, id_prefix: str, kind: str) -> Json:
        """Checks the model's name, and gives the fields that open every answer."""
        name = self.service.model_name(body.model)
        self.service.note_unused(body)
        return {"id": f"{id_prefix}-{self._exchange.id}", "object": kind, "created": int(time.time()), "model": name}

    async def submit(self, requests: Sequence[Request], streaming: bool) -> Job:
        job = await self.service.host.submit(requests, streaming)
        self._exchange.jobs.append(job)
        if streaming:
            await job.accepted()
        return job

    async def run(self, requests: Sequence[Request]) -> list[RequestOutput]:
        return await (await self.submit(requests, streaming=False)).finished()


async def _call(request: fastapi.Request) -> Call:
    return Call(request)


CallDependency = Annotated[Call, fastapi.Depends(_call)]


@contextmanager
def blaming(field: str, **renamed: str) -> Iterator[None]:
    """Names `field` in input errors that name none, and other fields as this route's clients spell them."""
    try:
        yield
    except InputError as error:
        error.field = renamed.get(error.field, error.field) if error.field else field
        raise


def usage_of(results: Sequence[RequestOutput]) -> Json:
    prompt = sum(result.usage.prompt_tokens for result in results)
    completion = sum(result.usage.completion_tokens for result in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(result.num_cached_tokens for result in results)},
    }


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _parse(body: bytes, max_nesting: int) -> Any:
    too_deep = ApiError(400, f"The body is nested more than {max_nesting} deep (max_nesting).")
    try:
        document = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {summary(error)}.") from None
    level = [document]
    for _ in range(max_nesting):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return document


class _JsonRequest(fastapi.Request):
    async def body(self) -> bytes:
        return bytes(self.scope["exchange"].body)

    async def json(self) -> Any:
        body, service = await self.body(), self.app.state.service
        if len(body) > _LARGE_BODY:
            async with service.parsing:  # it holds the GIL, so more at once would only starve the loop
                return await service.off_loop(_parse, body, service.settings.max_nesting)
        return _parse(body, service.settings.max_nesting)


class _JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[fastapi.Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: fastapi.Request) -> Response:
            return await handler(_JsonRequest(request.scope, request.receive))

        return handle


def new_router() -> fastapi.APIRouter:
    """Its routes read the body that the gate has collected."""
    return fastapi.APIRouter(route_class=_JsonRoute)
