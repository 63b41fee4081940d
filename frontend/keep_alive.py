"""Finds, starts and stops keep-alive daemons. They trust whoever reaches them, so only their user may.

A daemon listens on PID.daemon. While it takes new commands, HASH.sock links to that, with the hash of its settings.
"""

import fcntl
import hashlib
import logging
import os
import pickle
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vlm.configs.settings import DEFAULT_PROMPT, Settings
from vlm.core.errors import VlmError, of_type
from vlm.frontend.connection import Connection, Unreachable

logger = logging.getLogger(__name__)

_TRIES = 3  # a daemon may be leaving just as we arrive
_BACKLOG = 4096
_LONGEST_FOLDER = 80  # a socket's whole path has about 100 bytes
# Variables that decide which devices and which files an engine finds.
_SURROUNDINGS = (
    "CUDA_VISIBLE_DEVICES",
    "ASCEND_RT_VISIBLE_DEVICES",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_ENDPOINT",
    "VLLM_USE_MODELSCOPE",
    "MODELSCOPE_CACHE",
    "MODELSCOPE_ENDPOINT",
)


def attach(settings: Settings, keep_alive: float) -> Connection:
    """Connects to the daemon that has these settings. It stays for `keep_alive` seconds after that is closed."""
    link = _link_for(settings := engine_settings(settings))
    for _ in range(_TRIES):
        with _turn(link.parent):
            path = link.resolve() if _is_listening(link) else _launch(link, settings)
        session = (connection := Connection(path)).stream(f"/vlm/attach?keep_alive={keep_alive}", {})
        verdict = _log_until_verdict(session)
        if "failure" in verdict:
            raise of_type(verdict["type"])(verdict["failure"])
        if verdict.get("is_current"):
            threading.Thread(target=_log_until_verdict, args=(session,), name="vlm-log", daemon=True).start()
            return connection
    raise VlmError(f"The keep-alive daemon did not start. Its log is {link.with_suffix('.log')}.")


def kept_engines() -> list[dict[str, Any]]:
    """Describes this user's daemons. One that does not answer has no model."""
    import httpx
    import psutil

    engines = []
    for path in sorted(filter(_is_listening, socket_folder().glob("*.daemon"))):
        about: dict[str, Any] = {
            "pid": int(path.stem),
            "model": None,
            "devices": [],
            "commands": 0,
            "seconds_left": None,
        }
        with suppress(psutil.Error):
            family = [process := psutil.Process(int(path.stem)), *process.children()]
            about["memory_bytes"] = sum(member.memory_info().rss for member in family)
            with suppress(httpx.HTTPError), httpx.Client(transport=httpx.HTTPTransport(uds=str(path))) as client:
                about |= client.get("http://vlm/vlm/status").raise_for_status().json()
            engines.append(about)
    return engines


def stop_engines(pids: Container[int] | None) -> int:
    """Stops these of this user's daemons, or all. Returns how many there were, once they are gone."""
    with _turn(folder := socket_folder()):
        chosen = [path for path in folder.glob("*.daemon") if pids is None or int(path.stem) in pids]
        for path in (running := list(filter(_is_listening, chosen))):
            os.kill(int(path.stem), signal.SIGKILL)  # it holds nothing worth saving
        while any(map(_is_listening, running)):
            time.sleep(0.02)
        for path in [
            path
            for path in folder.iterdir()
            if not _is_listening(path.with_suffix(".sock") if path.suffix == ".log" else path)
        ]:
            path.unlink()
    return len(running)


def retire(path: Path) -> None:
    """Removes the link to a daemon's socket, and its log."""
    with suppress(OSError), _turn(path.parent):
        for link in (link for link in path.parent.glob("*.sock") if link.resolve() == path.resolve()):
            link.unlink()
            link.with_suffix(".log").unlink()


def forget(path: Path) -> None:
    retire(path)
    path.unlink(missing_ok=True)


def socket_folder() -> Path:
    bases = (os.environ.get(name, "") for name in ("XDG_RUNTIME_DIR", "TMPDIR"))
    usable = (base for base in bases if 0 < len(os.fsencode(base)) < _LONGEST_FOLDER - 16 and os.access(base, os.W_OK))
    folder = Path(next(usable, "/tmp"), f"vlm-{os.getuid()}").absolute()
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise VlmError(f"Cannot make {folder}: {error.strerror}. Set XDG_RUNTIME_DIR to another folder.") from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise VlmError(f"{folder} is not a folder that only you can open. Remove it, or set XDG_RUNTIME_DIR.")
    return folder


def engine_settings(settings: Settings) -> Settings:
    """Returns only what concerns the engine, and with paths that hold from any folder."""
    caches = (settings.encoder_cache_dir, settings.weight_cache_dir)

    def absolute(value: str) -> str:
        path = Path(value).expanduser()
        return str(path.resolve()) if os.path.exists(path) or value in caches else value  # noqa: PTH110

    names = ("model", "tokenizer", "draft_model", "chat_template", "encoder_cache_dir", "weight_cache_dir")
    paths: dict[str, Any] = {name: absolute(value) for name in names if (value := getattr(settings, name))}
    return replace(settings.with_adapters_at(absolute), **paths, config=None, server={}, prompt=DEFAULT_PROMPT)


def _link_for(settings: Settings) -> Path:
    installed = Path(__file__).stat().st_mtime_ns  # an upgrade must not talk to the old code
    identity = (asdict(settings), sys.prefix, installed, [os.environ.get(name) for name in _SURROUNDINGS])
    return socket_folder() / f"{hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]}.sock"


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Locks the folder, while a socket is made, removed or looked for."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def _launch(link: Path, settings: Settings) -> Path:
    """Starts a daemon, and returns its socket. That listens at once, so a second command waits in its backlog."""
    for stale in (link.resolve(), link):
        stale.unlink(missing_ok=True)
    with socket.create_server(str(link), family=socket.AF_UNIX, backlog=_BACKLOG) as listener:
        link.chmod(0o600)
        # None of the caller's streams: $(vlm ...) would wait for the engine to close them.
        with link.with_suffix(".log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vlm.runners.serve.daemon", str(listener.fileno()), str(link)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
    link.symlink_to(path := link.replace(link.with_name(f"{process.pid}.daemon")))
    threading.Thread(target=process.communicate, args=(pickle.dumps((settings, path)),), daemon=True).start()
    return path


def _log_until_verdict(session: Iterator[dict[str, Any]]) -> dict[str, Any]:
    with suppress(Unreachable):
        for line in session:
            if "log" not in line:
                return line
            logger.log(line["level"], "%s", line["log"])
    return {}
