"""The engine as seen from the event loop: groups of requests, the queue's limit, and unloading when idle."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial

from vlm.core.errors import VlmError
from vlm.core.events import Accepted, Event, Finished, Listener
from vlm.core.outputs import RequestOutput, record
from vlm.core.requests import Request
from vlm.launch.client import EngineClient
from vlm.runners.serve.metrics import Metrics
from vlm.runners.serve.responses import ApiError

logger = logging.getLogger(__name__)


class RequestGroup:
    """The engine requests behind one HTTP request. If one fails, all do."""

    def __init__(self, client: EngineClient, requests: Sequence[Request], streaming: bool) -> None:
        self.results = [RequestOutput(request.id) for request in requests]
        self._client, self._streaming = client, streaming
        self._loop, self._woken, self._wake_is_due = asyncio.get_running_loop(), asyncio.Event(), False
        self._events: deque[tuple[int, Event]] = deque()

    def on_event(self, index: int, event: Event) -> None:
        """Queues an event, on the engine's thread. Waking the loop slows the engine, so it does so only if needed."""
        self._events.append((index, event))
        if (self._streaming or isinstance(event, Finished)) and not self._wake_is_due:
            self._wake_is_due = True
            self._loop.call_soon_threadsafe(self._woken.set)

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
                unfinished -= isinstance(event, Finished)
            yield batch
            for _, event in batch:
                _raise_failure(event)

    async def finished(self) -> list[RequestOutput]:
        async for _ in self.batches():
            pass
        return self.results

    def abort(self) -> None:
        for result in self.results:
            if not result.finished:
                self._client.abort(result.request_id)

    async def _news(self) -> None:
        await self._woken.wait()
        self._woken.clear()
        self._wake_is_due = False


def _raise_failure(event: Event) -> None:
    if isinstance(event, Finished) and (event.error or event.aborted):
        raise event.error or VlmError("The engine stopped before the answer was complete.")


class EngineHost:
    """Admits requests up to the queue's limit, and loads the model again after it was idle."""

    def __init__(self, client: EngineClient, metrics: Metrics, max_waiting: int) -> None:
        self._client, self._metrics, self._max_waiting = client, metrics, max_waiting
        self._ids = itertools.count()
        self.unfinished = 0
        self._last_active = time.monotonic()
        self._is_loaded, self._loading = True, asyncio.Lock()

    def check_room(self, requests: int = 1) -> None:
        if requests > self._max_waiting:
            raise ApiError(
                400, f"The request has {requests} inputs, and the limit is {self._max_waiting} (max_waiting_requests)."
            )
        if self.unfinished - self._client.stats().running + requests > self._max_waiting:
            raise ApiError(429, "Too many requests are waiting. Try again shortly.", headers={"Retry-After": "1"})

    async def submit(self, requests: Sequence[Request], streaming: bool) -> RequestGroup:
        self.check_room(len(requests))
        self.unfinished += len(requests)
        unsent = len(requests)
        try:
            if not self._is_loaded:
                await asyncio.shield(self._load())  # a client that hangs up must not leave it half done
            numbered = [replace(request, id=str(next(self._ids))) for request in requests]
            group, loop = RequestGroup(self._client, numbered, streaming), asyncio.get_running_loop()
            for index, request in enumerate(numbered):
                listeners = (self._metrics.track(request), partial(group.on_event, index))
                self._client.submit(request, partial(self._relay, loop, listeners))
                unsent -= 1
            return group
        except VlmError as error:
            raise ApiError(503, str(error)) from error
        finally:
            self._count_finished(unsent)

    async def unload_when_idle(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(min(1.0, seconds / 4))
            if self._is_loaded and not self.unfinished and time.monotonic() - self._last_active > seconds:
                async with self._loading:
                    self._is_loaded = False
                    await asyncio.to_thread(self._client.close)
                logger.info("Unloaded the model after %g idle seconds.", seconds)

    async def _load(self) -> None:
        async with self._loading:
            if not self._is_loaded:
                await asyncio.to_thread(self._client.start)
                self._is_loaded, self._last_active = True, time.monotonic()

    def _relay(self, loop: asyncio.AbstractEventLoop, listeners: Sequence[Listener], event: Event) -> None:
        if loop.is_closed():
            return
        if isinstance(event, Finished):
            loop.call_soon_threadsafe(self._count_finished, 1)
        for listener in listeners:
            listener(event)

    def _count_finished(self, requests: int) -> None:
        self.unfinished -= requests
        self._last_active = time.monotonic()
