"""Attaches to a kept engine, and starts one if there is none. It imports no torch."""

import itertools
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, VlmError
from vlm.core.events import EngineFacts, Finished, Listener, ModelFacts
from vlm.core.requests import Image, RawPrompt, Request
from vlm.inputs.sources import file_bytes
from vlm.runners.kept.sockets import dial, engine_settings, socket_folder, socket_path, turn

logger = logging.getLogger(__name__)

_TRIES = 3  # an engine may be leaving just as we arrive
_BACKLOG = 4096


def _launch(path: Path) -> Connection | None:
    """The socket listens before the engine is up, so a second caller waits in its backlog."""
    with socket.create_server(str(path), family=socket.AF_UNIX, backlog=_BACKLOG) as listener:
        path.chmod(0o600)
        # None of the caller's streams: $(vlm ...) would wait for the engine to close them.
        with path.with_suffix(".log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vlm.runners.kept", str(listener.fileno()), str(path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()
        return dial(path)


def stop_all() -> int:
    """Returns how many there were, once they are gone."""
    folder = socket_folder()
    with turn(folder):
        connections = [connection for path in folder.glob("*.sock") if (connection := dial(path))]
    for connection in connections:
        with connection, suppress(EOFError, OSError):
            connection.send(None)
            connection.recv()
    return len(connections)


class AttachedClient:
    def __init__(self, settings: Settings, keep_alive: float) -> None:
        self._settings = settings = engine_settings(settings)
        self._path = socket_path(settings)
        self._lock, self._sending, self._numbers = threading.Lock(), threading.Lock(), itertools.count()
        self._calls: dict[int, Future[Any]] = {}
        self._listeners: dict[str, Listener] = {}
        self._failure: VlmError | None = None
        self._connection = self._attach(keep_alive)
        threading.Thread(target=self._listen, name="vlm-attached", daemon=True).start()

    def facts(self) -> ModelFacts:
        return self._call("facts")  # type: ignore[no-any-return]

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return str(self._call("detokenize", token_ids))

    def check(self, request: Request) -> None:
        self._call("check", self._with_bytes(request))

    def start(self) -> None:
        self._call("start")

    def engines(self) -> list[EngineFacts]:
        return list(self._call("engines"))

    def failure(self) -> VlmError | None:
        return self._failure

    def submit(self, request: Request, listener: Listener) -> None:
        try:
            request = self._with_bytes(request)
        except InputError as error:
            listener(Finished(error))
            return
        self._send(self._listeners, request.id, listener, (None, "submit", request))

    def abort(self, request_id: str) -> None:
        with self._sending, suppress(OSError):
            self._connection.send((None, "abort", request_id))

    def close(self) -> None:
        """The engine aborts what this caller leaves."""
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as line:
            line.shutdown(socket.SHUT_RDWR)

    def _attach(self, keep_alive: float) -> Connection:
        for _ in range(_TRIES):
            with turn(self._path.parent):
                connection = dial(self._path) or _launch(self._path)
            assert connection
            with suppress(EOFError, OSError):
                connection.send((self._settings, keep_alive))
                while (reply := connection.recv()) and reply[0] == "log":
                    logger.log(reply[1], "%s", reply[2])
                if reply[0] == "refused":
                    raise reply[1]
                if reply[0] == "welcome":
                    return connection
            connection.close()
        raise VlmError(f"The kept engine did not start. Its log is {self._path.with_suffix('.log')}.")

    def _with_bytes(self, request: Request) -> Request:
        """A path could mean another file there. Only videos, which may be huge, stay on disk."""

        def read(image: Image) -> Image:
            is_file = isinstance(image.content, Path) and not image.video_format
            return replace(image, content=file_bytes(image, self._settings)) if is_file else image

        prompt = request.prompt
        if isinstance(prompt, RawPrompt):
            return replace(request, prompt=replace(prompt, images=tuple(map(read, prompt.images))))
        messages = (
            replace(m, parts=tuple(p if isinstance(p, str) else read(p) for p in m.parts)) for m in prompt.messages
        )
        return replace(request, prompt=replace(prompt, messages=tuple(messages)))

    def _call(self, method: str, *arguments: object) -> Any:
        number, result = next(self._numbers), Future[Any]()
        self._send(self._calls, number, result, (number, method, *arguments))
        return result.result()

    def _send(self, waiting: dict[Any, Any], key: object, waiter: object, message: object) -> None:
        with self._lock:
            if self._failure:
                raise self._failure
            waiting[key] = waiter
        with self._sending, suppress(OSError):  # the listening thread notices, and tells the waiter
            self._connection.send(message)

    def _listen(self) -> None:
        failure = VlmError("The kept engine was stopped, or has crashed. Run the command again.")
        with suppress(EOFError, OSError):
            while not self._failure:
                match self._connection.recv():
                    case ("event", request_id, event):
                        (self._listeners.pop if isinstance(event, Finished) else self._listeners.get)(request_id)(event)  # type: ignore[misc]
                    case ("result", number, VlmError() as error):
                        self._calls.pop(number).set_exception(error)
                    case ("result", number, value):
                        self._calls.pop(number).set_result(value)
                    case ("log", level, text):
                        logger.log(level, "%s", text)
                    case ("failed", error):
                        self._failure = failure = error
        with self._lock:
            self._failure = failure
        for call in self._calls.values():
            call.set_exception(failure)
        for listener in self._listeners.values():
            listener(Finished(failure))
