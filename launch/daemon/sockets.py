"""Where daemons listen. They speak pickle, so nobody but their user may be able to reach them."""

import fcntl
import hashlib
import os
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from msgspec import Struct

from vlm.configs.settings import DEFAULT_PROMPT, Settings
from vlm.core.errors import VlmError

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


class Attach(Struct, frozen=True):
    """A caller's first message. The Reply is True, an error, or False if the daemon is out of date and leaving."""

    settings: Settings
    keep_alive: float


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

    names = ("model", "tokenizer", "chat_template", "encoder_cache_dir", "weight_cache_dir")
    paths: dict[str, Any] = {name: absolute(value) for name in names if (value := getattr(settings, name))}
    return replace(settings.with_adapters_at(absolute), **paths, config=None, server={}, prompt=DEFAULT_PROMPT)


def socket_path(settings: Settings) -> Path:
    installed = Path(__file__).stat().st_mtime_ns  # an upgrade must not talk to the old code
    identity = (asdict(settings), sys.prefix, installed, [os.environ.get(name) for name in _SURROUNDINGS])
    return socket_folder() / f"{hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]}.sock"


@contextmanager
def turn(folder: Path) -> Iterator[None]:
    """Locks the folder, while a socket is made, removed or connected to."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def dial(path: Path) -> Connection | None:
    """Connects to a daemon. If none listens there, it removes what a dead one left, and returns None."""
    with socket.socket(socket.AF_UNIX) as line:
        try:
            line.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):
            path.unlink(missing_ok=True)
            return None
        return Connection(line.detach())
