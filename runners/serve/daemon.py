"""The keep-alive daemon: the server's routes for jobs, on a private socket, until no command has come for a while."""

import asyncio
import gc
import logging
import os
import pickle
import socket
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter
from starlette.responses import Response

from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.devices.host import share_heaps
from vlm.frontend.client import open_client
from vlm.frontend.keep_alive import forget, retire
from vlm.models.loading.identity import identities, is_same
from vlm.runners.protocols.schemas import Json
from vlm.runners.serve import remote_jobs
from vlm.runners.serve.gate import gated_app
from vlm.runners.serve.responses import event_stream, json_response
from vlm.runners.serve.service import Hub, Served

_TICK_SECONDS, _FIRST_WAIT_SECONDS = 0.25, 5.0
# Only its own user can reach it, so it refuses nothing that a local run would take.
_NO_LIMITS: dict[str, Any] = dict.fromkeys(
    ("max_request_size", "max_waiting_requests", "max_total_logprobs"), sys.maxsize
)
_TRUSTING: dict[str, Any] = {"max_logprobs": -1, "trust_request_chat_template": True, "allowed_local_media_path": "/"}


class Daemon(logging.Handler):
    """Keeps one model for the commands that attach, and sends them its log."""

    def __init__(self, settings: Settings, path: Path) -> None:
        super().__init__()
        self._settings, self._path, self._options = settings, path, ServerSettings(**_TRUSTING | _NO_LIMITS)
        self._callers: set[asyncio.Queue[Json]] = set()
        self._hub: Hub | None = None
        self._identities: dict[str, Any] = {}
        self._warnings: list[Json] = []  # of the start, which every caller should hear
        self._opening, self._is_retired = asyncio.Lock(), False
        self._deadline = time.monotonic() + _FIRST_WAIT_SECONDS

    async def run(self, listener: socket.socket) -> None:
        self._loop, router = asyncio.get_running_loop(), APIRouter()
        router.post("/vlm/attach")(self._attach)
        router.get("/vlm/status")(self._status)
        self._app, gated = gated_app([router, remote_jobs.router], self._options)
        logging.getLogger("vlm").addHandler(self)
        logging.getLogger("vlm").setLevel(logging.INFO)
        logging.getLogger("vlm.runners.serve").setLevel(logging.WARNING)
        config = uvicorn.Config(gated, log_config=None, access_log=False, lifespan="off", ws="none")
        serving = asyncio.create_task(uvicorn.Server(config).serve([listener]))
        # A socket may be swept away with its folder. Then nobody could stop the daemon any more.
        while self._callers or not (self._is_retired or time.monotonic() > self._deadline or not self._path.exists()):
            if (await asyncio.wait([serving], timeout=_TICK_SECONDS))[0]:
                break
        forget(self._path)
        os._exit(0)  # workers watch their parent

    def emit(self, record: logging.LogRecord) -> None:
        line = {"level": record.levelno, "log": record.getMessage()}
        if record.levelno >= logging.WARNING and not self._is_loaded():
            self._warnings.append(line)
        for caller in self._callers.copy():
            self._loop.call_soon_threadsafe(caller.put_nowait, line)

    async def _status(self) -> Response:
        engines = self._hub.services[0].host.engines if self._hub else []
        about = {
            "model": self._settings.model,
            "devices": [one.device for one in engines],
            "commands": len(self._callers),
        }
        left = None if self._callers else max(0, round(self._deadline - time.monotonic()))
        return json_response(about | {"seconds_left": left})

    async def _attach(self, keep_alive: float) -> Response:
        return event_stream(self._session(keep_alive))

    async def _session(self, keep_alive: float) -> AsyncIterator[list[Json]]:
        """Lasts as long as the command. It has the log, and one verdict: whether this daemon is still good."""
        earlier, lines = list(self._warnings), asyncio.Queue[Json]()
        self._callers.add(lines)
        admitting = asyncio.create_task(self._admit(lines))
        try:
            yield earlier
            while True:
                yield [await lines.get()]
        finally:
            admitting.add_done_callback(lambda _: self._leave(lines, keep_alive))

    def _leave(self, lines: asyncio.Queue[Json], keep_alive: float) -> None:
        self._callers.discard(lines)
        self._deadline = time.monotonic() + keep_alive
        if self._hub and self._hub.services[0].host.has_failed_to_load:
            self._retire()
        elif self._is_loaded() and is_same(self._identities, loaded := identities(self._settings)):
            self._identities = loaded  # a download has brought the rest

    async def _admit(self, lines: asyncio.Queue[Json]) -> None:
        verdict: Json = {"is_current": False}
        try:
            async with self._opening:
                if not (self._hub or self._is_retired):
                    self._hub = self._app.state.hub = await asyncio.to_thread(self._open)
            if self._hub and not (self._is_retired or self._hub.has_failed()):
                verdict["is_current"] = is_same(self._identities, await asyncio.to_thread(identities, self._settings))
        except Exception as error:
            verdict |= {"failure": str(error), "type": getattr(error, "type", None)}
        if not verdict["is_current"]:
            self._retire()
        lines.put_nowait(verdict)

    def _open(self) -> Hub:
        gc.disable()
        client, self._identities = open_client(self._settings), identities(self._settings)
        gc.freeze()
        gc.enable()
        return Hub([Served(client, self._settings, (self._settings.model,))], self._options)

    def _is_loaded(self) -> bool:
        return bool(self._hub and self._hub.services[0].host.is_loaded)

    def _retire(self) -> None:
        """Makes the next command start a new daemon. This one ends when its own commands have."""
        self._is_retired = True
        retire(self._path)


if __name__ == "__main__":
    share_heaps()
    daemon = Daemon(*pickle.load(sys.stdin.buffer))
    os.chdir("/")  # or the first command's folder could not be unmounted
    asyncio.run(daemon.run(socket.socket(fileno=int(sys.argv[1]))))
