"""Attaches to the keep-alive daemon, and starts one if there is none. It imports no torch."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError
from vlm.launch.daemon.sockets import Attach, dial, engine_settings, socket_folder, socket_path, turn
from vlm.launch.messages import Log, Order, Report

logger = logging.getLogger(__name__)

_TRIES = 3  # a daemon may be leaving just as we arrive
_BACKLOG = 4096


class DaemonLink:
    """A connection to the daemon that has these settings. It stays for `keep_alive` seconds after its last caller."""

    def __init__(self, settings: Settings, keep_alive: float) -> None:
        settings = engine_settings(settings)
        self._connection = _attach(socket_path(settings), Attach(settings, keep_alive))

    def send(self, orders: Sequence[Order]) -> None:
        for order in orders:
            self._connection.send(order)

    def reports(self) -> Iterator[Report]:
        with suppress(EOFError, OSError):
            while True:
                yield self._connection.recv()
        raise VlmError("The keep-alive daemon was stopped, or has crashed. Run the command again.")

    def interrupt(self) -> None:
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as line:
            line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()


def stop_all() -> int:
    """Stops this user's daemons. Returns how many there were, once they are gone."""
    folder = socket_folder()
    with turn(folder):
        connections = [connection for path in folder.glob("*.sock") if (connection := dial(path))]
    for connection in connections:
        with connection, suppress(EOFError, OSError):
            connection.send(None)  # which a daemon of any version understands
            connection.recv()
    return len(connections)


def _attach(path: Path, greeting: Attach) -> Connection:
    for _ in range(_TRIES):
        with turn(path.parent):
            connection = dial(path) or _launch(path)
        assert connection
        with suppress(EOFError, OSError):
            connection.send(greeting)
            while isinstance(reply := connection.recv(), Log):
                logger.log(reply.level, "%s", reply.text)
            if isinstance(reply.value, VlmError):
                raise reply.value
            if reply.value:
                return connection
        connection.close()
    raise VlmError(f"The keep-alive daemon did not start. Its log is {path.with_suffix('.log')}.")


def _launch(path: Path) -> Connection | None:
    """Starts a daemon. The socket listens before it is up, so a second caller waits in its backlog."""
    with socket.create_server(str(path), family=socket.AF_UNIX, backlog=_BACKLOG) as listener:
        path.chmod(0o600)
        # None of the caller's streams: $(vlm ...) would wait for the engine to close them.
        with path.with_suffix(".log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vlm.launch.daemon", str(listener.fileno()), str(path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()
        return dial(path)
