"""The client of an engine that another process owns: the daemon's, or a server's. It imports no torch."""

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, VlmError
from vlm.core.events import EngineFacts, Finished, Listener, ModelFacts
from vlm.core.requests import Media, RawPrompt, Request
from vlm.inputs.sources import file_bytes
from vlm.launch import messages
from vlm.launch.supervisor import Link, Supervisor


class RemoteClient:
    """Turns a JobClient's methods into orders on a link, and its reports into return values and events."""

    def __init__(self, link: Link, settings: Settings) -> None:
        self._settings, self._lock, self._numbers = settings, threading.Lock(), itertools.count()
        self._calls: dict[int, Future[Any]] = {}
        self._listeners: dict[str, Listener] = {}
        self._failure: VlmError | None = None
        self._is_closing = False
        self._supervisor = Supervisor(lambda: link, self._handle)

    def facts(self) -> ModelFacts:
        return self._describe().facts

    def engines(self) -> list[EngineFacts]:
        return self._describe().engines

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return str(self._call(messages.Detokenize(list(token_ids))))

    def check(self, request: Request) -> None:
        self._call(messages.Check(self._with_bytes(request)))

    def start(self) -> None:
        self._call(messages.Start())

    def failure(self) -> VlmError | None:
        return self._failure

    def submit(self, request: Request, listener: Listener) -> None:
        try:
            order = messages.Submit(self._with_bytes(request))
        except InputError as error:
            listener(Finished(error))
            return
        with self._lock:
            self._send(order)
            self._listeners[request.id] = listener

    def abort(self, request_id: str) -> None:
        self._supervisor.send(messages.Abort(request_id))

    def close(self) -> None:
        """Hangs up. The engine aborts what this caller leaves."""
        self._is_closing = True
        self._supervisor.close()

    def _describe(self) -> messages.Description:
        description: messages.Description = self._call(messages.Describe())
        return description

    def _call(self, question: messages.Question) -> Any:
        with self._lock:
            self._send(call := messages.Call(next(self._numbers), question))
            self._calls[call.number] = result = Future[Any]()
        return result.result()

    def _send(self, order: messages.Order) -> None:
        if self._failure:
            raise self._failure
        self._supervisor.send(order)

    def _handle(self, report: messages.Report) -> None:
        match report:
            case messages.Events(events):
                for request_id, event in events:
                    with self._lock:
                        is_last = isinstance(event, Finished)
                        listener = self._listeners.pop(request_id) if is_last else self._listeners[request_id]
                    listener(event)
            case messages.Reply(number, value):
                with self._lock:
                    result = self._calls.pop(number)
                result.set_exception(value) if isinstance(value, VlmError) else result.set_result(value)
            case messages.Lost(error):
                with self._lock:
                    self._failure = error
                for result in self._calls.values():
                    result.set_exception(error)
                for listener in self._listeners.values():
                    listener(Finished(aborted=True) if self._is_closing else Finished(error))

    def _with_bytes(self, request: Request) -> Request:
        """Reads the images, since a path could mean another file there. Videos, which may be huge, stay on disk."""

        def read(media: Media) -> Media:
            is_file = isinstance(media.content, Path) and not media.video_format
            return replace(media, content=file_bytes(media, self._settings)) if is_file else media

        prompt = request.prompt
        if isinstance(prompt, RawPrompt):
            return replace(request, prompt=replace(prompt, media=tuple(map(read, prompt.media))))
        turns = (
            replace(m, parts=tuple(p if isinstance(p, str) else read(p) for p in m.parts)) for m in prompt.messages
        )
        return replace(request, prompt=replace(prompt, messages=tuple(turns)))
