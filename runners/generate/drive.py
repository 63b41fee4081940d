"""Runs one request as a stream, or many at once. Leaving early, as on Ctrl-C, aborts what is unfinished."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from vlm.core.errors import InputError
from vlm.core.events import Encoding, Event, Finished
from vlm.core.outputs import RequestOutput, record
from vlm.core.requests import Request
from vlm.frontend.client import JobClient

_TICK_SECONDS = 0.25
_CHECKERS = 4
# Work that takes several requests. It yields each, is sent its result, and returns a result row.
Steps = Generator[Request, RequestOutput, dict[str, Any]]


def advance(steps: Steps, result: RequestOutput | None) -> Request | dict[str, Any]:
    """Returns the next request, or the row. The first call has no result."""
    try:
        return next(steps) if result is None else steps.send(result)
    except StopIteration as end:
        return dict(end.value)


def check_all(client: JobClient, requests: Sequence[Request]) -> None:
    """Raises for the first bad request, naming its index."""

    def check(index: int) -> None:
        try:
            client.check(requests[index])
        except InputError as error:
            raise InputError(f"Prompt {index}: {error}") from None

    with ThreadPoolExecutor(_CHECKERS) as pool:
        for _ in pool.map(check, range(len(requests))):
            pass


def stream(client: JobClient, request: Request) -> Generator[Event | None, None, None]:
    """Yields the request's events, with a None now and then while there are none."""
    events: SimpleQueue[Event] = SimpleQueue()
    client.submit(request, events.put)
    event: Event | None = None
    try:
        while not isinstance(event, Finished):
            event = _next(events)
            yield event
    finally:
        if not isinstance(event, Finished):
            client.abort(request.id)


def run_all(
    client: JobClient,
    requests: Sequence[Request],
    watch: Callable[[Event | None], None] = lambda _: None,
    at_once: int | None = None,
) -> list[RequestOutput]:
    """Results in input order. `watch` is called on this thread, with each Encoding and Finished, and with ticks."""
    results = [RequestOutput(request.id) for request in requests]
    news: SimpleQueue[Event] = SimpleQueue()

    def listen(result: RequestOutput, event: Event) -> None:
        record(result, event)
        if isinstance(event, Encoding | Finished):  # waking this thread for every token would slow the engine
            news.put(event)

    submitted = finished = 0
    try:
        while finished < len(requests):
            while submitted < min(len(requests), finished + (at_once or len(requests))):
                client.submit(requests[submitted], partial(listen, results[submitted]))
                submitted += 1
            event = _next(news)
            finished += isinstance(event, Finished)
            watch(event)
    finally:
        for result in results[:submitted]:
            if not result.finished:
                client.abort(result.request_id)
    return results


def _next(events: SimpleQueue[Event]) -> Event | None:
    try:
        return events.get(timeout=_TICK_SECONDS)
    except Empty:
        return None
