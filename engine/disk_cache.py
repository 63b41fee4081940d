"""The vision tower's output on disk, for later runs. Several processes may share the folder."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load, save

from vlm.core.errors import SettingsError
from vlm.models.batch import Features

logger = logging.getLogger(__name__)

_SUFFIX = ".vlm-features"  # no other file in the folder is ever touched
_CHECKSUM_BYTES = 32
_AFTER_TRIMMING = 0.9  # so that the folder is not listed for every entry


class DiskCache:
    """Stores each encoder input's features in a file with a checksum, within a budget of bytes."""

    def __init__(self, folder: str, capacity: int, identity: str, device: torch.device) -> None:
        """`identity` is all that the features depend on, other than an input's own key."""
        self._folder, self._capacity, self._identity, self._device = (
            Path(folder).expanduser(),
            capacity,
            identity,
            device,
        )
        self._has_warned = False
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._size = self._trim(capacity)
        except OSError as error:
            raise SettingsError(f"Cannot use the encoder_cache_dir {folder}: {error.strerror}.") from None

    def get(self, key: bytes) -> Features | None:
        path = self._path(key)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        if _checksum(path, data[_CHECKSUM_BYTES:]) != data[:_CHECKSUM_BYTES]:
            return None  # damaged, or still being written
        with suppress(OSError):
            os.utime(path)
        return {name: rows.to(self._device) for name, rows in load(data[_CHECKSUM_BYTES:]).items()}

    def put(self, key: bytes, features: Features) -> None:
        path, data = self._path(key), save({name: rows.cpu().contiguous() for name, rows in features.items()})
        try:
            self._size += path.write_bytes(_checksum(path, data) + data)
            if self._size > self._capacity:
                self._size = self._trim(int(self._capacity * _AFTER_TRIMMING))
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Encodings are not being saved in %s: %s.", self._folder, error.strerror)

    def _path(self, key: bytes) -> Path:
        return self._folder / (hashlib.sha256(self._identity.encode() + key).hexdigest() + _SUFFIX)

    def _trim(self, limit: int) -> int:
        """Removes the least recently used entries, and returns the size of the rest."""
        entries = []
        for path in self._folder.glob("*" + _SUFFIX):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total <= limit:
                break
            path.unlink(missing_ok=True)
            total -= size
        return total


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()
