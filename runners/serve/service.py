"""What the routes share, and one request's view of it."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import fastapi
from fastapi.routing import APIRoute
from starlette.responses import Response

from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.core.errors import shorten, summary
from vlm.core.outputs import RequestOutput
from vlm.core.requests import Request
from vlm.inputs.access import Access
from vlm.launch.client import EngineClient
from vlm.runners.generate.recipe import engine_recipe
from vlm.runners.protocols.context import Context, check_nesting, nested_too_deep
from vlm.runners.protocols.responses_reply import ResponseStore
from vlm.runners.protocols.schemas import Body
from vlm.runners.serve.gate import Exchange
from vlm.runners.serve.host import EngineHost, RequestGroup
from vlm.runners.serve.metrics import Metrics
from vlm.runners.serve.responses import ApiError

Result = TypeVar("Result")
_READERS = 64  # mostly they wait for image URLs
_LARGE_BODY = 64 * 1024


class Service:
    """The engine, the settings and the queues behind every route."""

    def __init__(self, client: EngineClient, settings: Settings, options: ServerSettings) -> None:
        self.client, self.settings, self.options = client, settings, options
        self.names, self.adapters = options.served_model_name or (settings.model,), tuple(settings.named_adapters)
        self.recipe, self.engines = engine_recipe(settings), client.engines()  # as loaded, whatever the files become
        self.started = int(time.time())
        folder = options.allowed_local_media_path
        access = Access(Path(folder).expanduser().resolve() if folder else None, options.allowed_media_domains)
        self.context = Context(client.facts, client.detokenize, settings, options, access)
        self.metrics = Metrics(client, self.names[0])
        self.host = EngineHost(client, self.metrics, options.max_waiting_requests)
        self.worker_slots = asyncio.Semaphore(options.limit_worker_concurrency or options.max_waiting_requests * 2)
        self.worker_waiting = 0
        self.responses = ResponseStore(options.response_store_size)
        self.parsing = asyncio.Lock()
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix="vlm-read")

    async def off_loop(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._readers, work, *arguments)

    def model_name(self, asked: str | None) -> str:
        names = (*self.names, *self.adapters)
        # With adapters, a misspelt name must not get the base model's answer.
        if asked and (self.options.served_model_name or self.adapters) and asked not in names:
            raise ApiError(404, f"There is no model '{shorten(asked)}'. This server has {', '.join(names)}.", "model")
        return asked if asked in names else self.names[0]

    async def read(self, body: Body, work: Callable[[], Result]) -> Result:
        """Runs `work`, which reads the body, on another thread if it may have images to fetch."""
        self.host.check_room()  # before any image is fetched
        return await self.off_loop(work) if body.has_parts() else work()


class Call:
    """One request to a route."""

    def __init__(self, request: fastapi.Request) -> None:
        self.service: Service = request.app.state.service
        self._exchange: Exchange = request.scope["exchange"]
        self.id, self.body_size = self._exchange.id, len(self._exchange.body)
        self.adapter: str | None = None

    def model_name(self, body: Body) -> str:
        """Checks the body's model, and returns the name to answer under."""
        name = self.service.model_name(body.model)
        self.service.context.note_unused(body)
        self.pick_adapter(name)
        return name

    def pick_adapter(self, model: str | None) -> None:
        """Makes this call's requests use the adapter of that name, if there is one."""
        self.adapter = model if model in self.service.adapters else None

    async def submit(self, requests: Sequence[Request], streaming: bool) -> RequestGroup:
        group = await self.service.host.submit([replace(one, adapter=self.adapter) for one in requests], streaming)
        self._exchange.groups.append(group)
        if streaming:
            await group.accepted()
        return group

    async def run(self, requests: Sequence[Request]) -> list[RequestOutput]:
        return await (await self.submit(requests, streaming=False)).finished()


async def _call(request: fastapi.Request) -> Call:
    return Call(request)


CallDependency = Annotated[Call, fastapi.Depends(_call)]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _parse(body: bytes, max_nesting: int) -> Any:
    try:
        document = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise nested_too_deep(max_nesting) from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {summary(error)}.") from None
    check_nesting(document, max_nesting)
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
    """Returns a router whose routes read the body that the gate has collected."""
    return fastapi.APIRouter(route_class=_JsonRoute)
