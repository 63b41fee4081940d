"""What the routes share, and one request's view of it."""

import asyncio
import contextvars
import json
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import fastapi
from fastapi.routing import APIRoute
from starlette.responses import Response

from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.core.errors import shorten, summary
from vlm.core.interest import caller_has_left
from vlm.core.outputs import RequestOutput
from vlm.core.requests import Request
from vlm.frontend.client import EngineClient, open_client
from vlm.inputs.access import Access
from vlm.runners.generate.recipe import Recipe, engine_recipe, recipe_digest
from vlm.runners.protocols.context import Context, check_nesting, nested_too_deep
from vlm.runners.protocols.conversations import ConversationStore
from vlm.runners.protocols.schemas import Body
from vlm.runners.serve.file_store import FileStore
from vlm.runners.serve.gate import HttpExchange
from vlm.runners.serve.host import EngineHost, LoadedModels, RequestGroup
from vlm.runners.serve.keys import ApiKey
from vlm.runners.serve.metrics import Metrics
from vlm.runners.serve.owners import current_owner
from vlm.runners.serve.responses import ApiError

Result = TypeVar("Result")
_READERS = 64  # mostly they wait for image URLs
_LARGE_BODY = 64 * 1024


@dataclass(frozen=True)
class Served:
    """A model that the server is to have."""

    client: EngineClient
    settings: Settings
    names: tuple[str, ...]


class Service:
    """One model's engine, settings and queue."""

    def __init__(self, served: Served, hub: "Hub") -> None:
        self.client, self.settings, self.names, self.options = served.client, served.settings, served.names, hub.options
        client, settings, options = served.client, served.settings, hub.options
        self.adapters = settings.named_adapters  # those that a request may pick, with their paths
        self.worker_names = self.names if options.served_model_name else (Path(settings.model).name,)  # FastChat's
        self.started = int(time.time())
        folder = options.allowed_local_media_path
        local = Path(folder).expanduser().resolve() if folder else None
        access = Access(local, options.allowed_media_domains, hub.files.named_path)
        self.context = Context(
            lambda: self.client.facts(), lambda ids: self.client.detokenize(ids), settings, options, access
        )
        self.metrics = Metrics(client, self.names[0])
        self.host = EngineHost(
            client, self.names[0], self.metrics, options.max_waiting_requests, hub.memory, self._identify
        )
        self.off_loop, self._memory = hub.off_loop, hub.memory
        self.recipe = Recipe()  # as of the last load, whatever the files have become since
        self._digests: dict[str | None, str] = {}
        if self.host.is_loaded:
            self._identify()

    def digest(self, adapter: str | None = None) -> str:
        """Returns a text that changes when the answers of the model or of one adapter may. It is empty until loaded."""
        return self._digests.get(adapter) or self._digests.get(None, "")

    def _identify(self) -> None:
        self.recipe = engine_recipe(self.settings)
        base = self.recipe | {"sampling": self.settings.sampling}
        adapters = {
            name: recipe_digest(base | {"lora_modules": own}) for name, own in base.get("lora_modules", {}).items()
        }
        base.pop("lora_modules", None)
        self._digests |= adapters | {None: recipe_digest(base)}

    async def load_adapter(self, name: str, path: str) -> None:
        """The adapters are stacked into the model's layers, so it is loaded again. A bad one is refused before that."""
        adapters = self.adapters | {name: path}
        settings = replace(self.settings, lora_modules=tuple(f"{one}={own}" for one, own in adapters.items()))
        client = await self.off_loop(open_client, settings)
        change, undo = (
            partial(self._use, *each)
            for each in ((client, settings, adapters), (self.client, self.settings, self.adapters))
        )
        await asyncio.shield(self._memory.reload(self.host, change, undo))

    def _use(self, client: EngineClient, settings: Settings, adapters: dict[str, str]) -> None:
        self.client = self.host.client = client
        self.settings, self.adapters = settings, adapters
        self.metrics.follow(client)

    async def read(self, body: Body, work: Callable[[], Result]) -> Result:
        """Runs `work`, which reads the body, on another thread if it may have images to fetch."""
        self.host.check_room()  # before any image is fetched
        return await self.off_loop(work) if body.has_parts() else work()


class Hub:
    """Every model's service, and what they share."""

    def __init__(self, models: Sequence[Served], options: ServerSettings, keys: Sequence[ApiKey] = ()) -> None:
        self.options, self.keys, self.memory = options, keys, LoadedModels(options.max_loaded_models)
        self.files = FileStore(options, models[0].names[0])
        self.worker_slots = asyncio.Semaphore(options.limit_worker_concurrency or options.max_waiting_requests * 2)
        self.worker_waiting = 0
        # Ollama's clients cannot say that they will not go on, so theirs must not push out the others.
        self.responses, self.contexts = (ConversationStore(options.response_store_size) for _ in range(2))
        self.parsing, self.adapting = asyncio.Lock(), asyncio.Lock()
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix="vlm-read")
        self.services = [Service(served, self) for served in models]
        self._other_names = {n: one for one in self.services for n in (*one.worker_names, one.settings.model)}

    @property
    def names(self) -> dict[str, Service]:
        """Each of several models also goes by its own name."""
        return (self._other_names if len(self.services) > 1 else {}) | dict(self.listed())

    def listed(self) -> list[tuple[str, Service]]:
        return [(name, service) for service in self.services for name in (*service.names, *service.adapters)]

    def has_failed(self) -> bool:
        return any(service.client.failure() for service in self.services)

    async def off_loop(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Runs work on another thread, and tells it if this task is cancelled."""
        context, has_left = contextvars.copy_context(), threading.Event()
        context.run(caller_has_left.set, has_left)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._readers, context.run, work, *arguments)
        finally:
            has_left.set()


class Call:
    """One request to a route. Its service is the first model's until it has picked one."""

    def __init__(self, hub: Hub, exchange: HttpExchange) -> None:
        self.hub, self.service, self._exchange = hub, hub.services[0], exchange
        self.id, self.body_size = exchange.id, len(exchange.body)
        self.adapter: str | None = None

    def model_name(self, body: Body) -> str:
        """Picks the body's model, and returns the name to answer under."""
        asked, names = body.model, [name for name, _ in self.hub.listed()]
        # Where there is a choice, a misspelt name must not get another model's answer.
        options = self.hub.options
        has_choice = options.served_model_name or len(names) > 1 or options.allow_runtime_lora_updating
        if asked and asked not in self.hub.names and has_choice:
            raise ApiError(404, f"There is no model '{shorten(asked)}'. This server has {', '.join(names)}.", "model")
        self.pick_model(asked)
        self.service.context.note_unused(body)
        return asked if asked in self.hub.names else names[0]

    def pick_model(self, name: str | None) -> None:
        """Makes this call's requests go to the model or the adapter of that name, if there is one."""
        self.service = self.hub.names.get(name or "", self.service)
        self.adapter = name if name in self.service.adapters else None
        self._exchange.model = self.adapter or self.service.names[0]

    async def submit(self, requests: Sequence[Request], streaming: bool) -> RequestGroup:
        group = await self.service.host.submit(list(map(self._own, requests)), streaming)
        self._exchange.groups.append(group)
        if streaming:
            await group.accepted()
        return group

    def _own(self, request: Request) -> Request:
        """Gives a request this call's adapter, and its key's own cache: a hit would tell what another has asked."""
        params, options = request.params, self.hub.options
        if len(self.hub.keys) > 1 and not options.share_cache_between_keys:
            params = copy(params)
            params.cache_salt = f"{current_owner.get()}/{params.cache_salt or ''}"
        return replace(request, adapter=self.adapter, params=params)

    async def run(self, requests: Sequence[Request]) -> list[RequestOutput]:
        return await (await self.submit(requests, streaming=False)).finished()


async def _call(request: fastapi.Request) -> Call:
    return Call(request.app.state.hub, request.scope["exchange"])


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
        body, hub = await self.body(), self.app.state.hub
        max_nesting = hub.services[0].settings.max_nesting
        if len(body) > _LARGE_BODY:
            async with hub.parsing:  # it holds the GIL, so more at once would only starve the loop
                return await hub.off_loop(_parse, body, max_nesting)
        return _parse(body, max_nesting)


class _JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[fastapi.Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: fastapi.Request) -> Response:
            return await handler(_JsonRequest(request.scope, request.receive))

        return handle


def new_router() -> fastapi.APIRouter:
    """Returns a router whose routes read the body that the gate has collected."""
    return fastapi.APIRouter(route_class=_JsonRoute)
