"""The engine as seen from the event loop: groups of requests, the queue's limit, and loading and unloading."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial

from vlm.core.errors import DeviceError, VlmError
from vlm.core.events import Accepted, EngineFacts, Event, Finished, Token
from vlm.core.outputs import RequestOutput, record
from vlm.core.requests import Request
from vlm.frontend.client import EngineClient
from vlm.runners.serve.metrics import Metrics, Tracker
from vlm.runners.serve.responses import ApiError

logger = logging.getLogger(__name__)

_LOADER = ThreadPoolExecutor(1, "vlm-load")  # a loop that ends would wait for its own threads


class _Doorbell:
    """Has the event loop call functions for other threads. One system call serves all that pile up meanwhile."""

    def __init__(self) -> None:
        self._loop, self._is_rung = asyncio.get_running_loop(), False
        self._due: deque[Callable[[], None]] = deque()

    def ring(self, function: Callable[[], None]) -> None:
        self._due.append(function)
        if not self._is_rung and not self._loop.is_closed():
            self._is_rung = True
            self._loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._is_rung = False
        for _ in range(len(self._due)):
            self._due.popleft()()


class RequestGroup:
    """The engine requests behind one HTTP request. If one fails, all do."""

    def __init__(self, host: "EngineHost", requests: Sequence[Request], streaming: bool) -> None:
        self.results = [RequestOutput(request.id) for request in requests]
        self._host, self._doorbell, self._streaming = host, host.doorbell, streaming
        self._trackers = [Tracker(host.metrics, request.params.max_tokens) for request in requests]
        self._woken, self._wake_is_due = asyncio.Event(), False
        self._events: deque[tuple[int, Event]] = deque()

    def on_event(self, index: int, event: Event) -> None:
        """Queues an event, on the engine's thread. Waking the loop slows the engine, so it does so only if needed."""
        is_awaited = self._streaming
        if isinstance(event, Token):
            self._trackers[index].add_token(event)
        else:
            self._trackers[index].add(event)
            if isinstance(event, Finished):
                self._doorbell.ring(self._host.count_finished)
                is_awaited = True
        self._events.append((index, event))
        if is_awaited and not self._wake_is_due:
            self._wake_is_due = True
            self._doorbell.ring(self._woken.set)

    async def accepted(self) -> None:
        """Returns once no prompt can be refused any more, so that a refusal can still be an HTTP status."""
        while True:
            events = [event for _, event in self._events.copy()]
            for event in events:
                _raise_failure(event)
            if sum(isinstance(event, Accepted) for event in events) == len(self.results):
                return
            await self._news()

    async def batches(self) -> AsyncIterator[list[tuple[int, Event]]]:
        """Yields whatever has happened since the last batch, each event with the index of its request."""
        unfinished = len(self.results)
        while unfinished:
            if not self._events:
                await self._news()
            batch = [self._events.popleft() for _ in range(len(self._events))]
            for index, event in batch:
                record(self.results[index], event)
            unfinished -= len(endings := [event for _, event in batch if isinstance(event, Finished)])
            yield batch
            for event in endings:
                _raise_failure(event)

    async def finished(self) -> list[RequestOutput]:
        async for _ in self.batches():
            pass
        return self.results

    def abort(self) -> None:
        for result in self.results:
            if not result.finished:
                self._host.client.abort(result.request_id)

    def fail(self, error: VlmError) -> None:
        """Ends the HTTP request now, without waiting for the engine."""
        self._events.append((0, Finished(error)))
        self._woken.set()

    async def _news(self) -> None:
        await self._woken.wait()
        self._woken.clear()
        self._wake_is_due = False


def _raise_failure(event: Event) -> None:
    if isinstance(event, Finished) and (event.error or event.aborted):
        raise event.error or VlmError("The engine stopped before the answer was complete.")


class EngineHost:
    """Admits one model's requests up to the queue's limit, and loads the model when it is needed."""

    def __init__(
        self,
        client: EngineClient,
        name: str,
        metrics: Metrics,
        max_waiting: int,
        memory: "LoadedModels",
        on_load: Callable[[], None],
    ) -> None:
        self._on_load = on_load
        self.client, self.name, self.metrics, self._max_waiting = client, name, metrics, max_waiting
        self._ids, self._memory = itertools.count(), memory
        self.unfinished, self.unloaded_waiting, self.last_active = 0, 0, time.monotonic()
        self.engines: list[EngineFacts] = client.engines()  # as of its last load
        self.is_loaded, self.is_loading, self.has_failed_to_load = bool(self.engines), False, False
        memory.hosts.append(self)

    @cached_property
    def doorbell(self) -> _Doorbell:
        return _Doorbell()

    def why_not_ready(self) -> str | None:
        """A model that was unloaded to save memory counts as ready, or no request would come to load it."""
        if not self.is_loaded:
            return "is loading" if self.is_loading or not self.engines else None
        if self.client.failure():
            return "has stopped"
        return None if self.client.is_responsive() else "does not respond, or is restarting"

    def check_room(self, requests: int = 1) -> None:
        if requests > self._max_waiting:
            raise ApiError(
                400, f"The request has {requests} inputs, and the limit is {self._max_waiting} (max_waiting_requests)."
            )
        if self.unfinished - self.client.stats().running + requests > self._max_waiting:
            raise ApiError(429, "Too many requests are waiting. Try again shortly.", headers={"Retry-After": "1"})

    async def submit(self, requests: Sequence[Request], streaming: bool) -> RequestGroup:
        self.check_room(len(requests))
        self.unfinished += len(requests)
        unsent = len(requests)
        try:
            await self.load(unsent)
            numbered = [replace(request, id=f"{next(self._ids)}{request.id}") for request in requests]
            group = RequestGroup(self, numbered, streaming)
            for index, request in enumerate(numbered):
                self.client.submit(request, partial(group.on_event, index))
                unsent -= 1
            return group
        except VlmError as error:
            raise ApiError(503, str(error)) from error
        finally:
            self.count_finished(unsent)

    async def load(self, requests: int = 0) -> None:
        """Loads the model if need be, for this many requests that already count as unfinished."""
        if not self.is_loaded or self._memory.is_leaving(self):
            await self._memory.load(self, requests)

    async def start(self) -> None:
        self.is_loading = True
        try:
            for work in (self.client.start, self._on_load):
                await asyncio.get_running_loop().run_in_executor(_LOADER, work)
        finally:
            self.is_loading = False
        self.is_loaded, self.engines, self.last_active = True, self.client.engines(), time.monotonic()
        self.has_failed_to_load = False

    async def stop(self) -> None:
        self.is_loaded = False
        await asyncio.to_thread(self.client.close)

    def count_finished(self, requests: int = 1) -> None:
        self.unfinished -= requests
        self.last_active = time.monotonic()


class LoadedModels:
    """Loads one model at a time. To make room, it unloads the one that was used longest ago, once that is idle."""

    def __init__(self, most_loaded: int | None) -> None:
        self.hosts: list[EngineHost] = []
        self._most_loaded, self._turn = most_loaded, asyncio.Lock()
        self._leaving: EngineHost | None = None

    def is_leaving(self, host: EngineHost) -> bool:
        """Says whether a model is being left to finish its requests. New ones then wait, or it might never."""
        return self._leaving is host

    async def load(self, host: EngineHost, requests: int) -> None:
        # The requests stop counting as waiting once it is their turn, or the next turn could unload their model.
        host.unloaded_waiting += requests
        try:
            await self._turn.acquire()
        finally:
            host.unloaded_waiting -= requests
        loading = asyncio.create_task(self._load(host))
        loading.add_done_callback(lambda _: self._turn.release())
        await asyncio.shield(loading)  # a client that hangs up must not leave it half done

    async def reload(self, host: EngineHost, change: Callable[[], None], undo: Callable[[], None]) -> None:
        """Lets a model finish its requests, and loads it again with a change. New requests wait meanwhile."""
        async with self._turn:
            await self._unload(host)
            change()
            try:
                await self._load(host)
            except VlmError:
                undo()
                await self._load(host)
                raise

    async def unload_when_idle(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(min(1.0, seconds / 4))
            async with self._turn:
                for host in self.hosts:
                    if host.is_loaded and not host.unfinished and time.monotonic() - host.last_active > seconds:
                        await host.stop()
                        logger.info("Unloaded the model %s after %g idle seconds.", host.name, seconds)

    async def _load(self, host: EngineHost) -> None:
        while not host.is_loaded:
            others = [other for other in self.hosts if other.is_loaded]
            if len(others) < (self._most_loaded or len(self.hosts)):
                try:
                    await host.start()
                    return
                except VlmError as error:
                    host.has_failed_to_load = True
                    await host.stop()
                    if not (others and isinstance(error, DeviceError)):
                        raise
            await self._unload(oldest := min(others, key=lambda other: (other.unfinished > 0, other.last_active)))
            logger.info("Unloaded the model %s, to make room for %s.", oldest.name, host.name)

    async def _unload(self, host: EngineHost) -> None:
        self._leaving = host
        try:
            while host.unfinished > host.unloaded_waiting:
                await asyncio.sleep(0.05)
            await host.stop()
        finally:
            self._leaving = None
