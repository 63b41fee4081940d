"""A segment that one process writes messages into, and another reads them from without copying."""

import logging
import mmap
import os
import secrets
import weakref
from importlib import import_module
from typing import Any

import numpy as np

from vlm.core.text import format_size

logger = logging.getLogger(__name__)

ALIGNMENT = 64
_GROWTH = 2**20
_LEFT_FOR_OTHERS = 0.25  # of /dev/shm. NCCL and data loaders crash when it is full


def create_segment(size: int) -> int | None:
    """Returns a new segment's file descriptor. It has no name, so it ends with the last process that holds it."""
    posix = import_module("_posixshmem")  # SharedMemory would start a tracker process, and keep the name
    name = f"/vlm-{secrets.token_hex(8)}"
    try:
        descriptor: int = posix.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode=0o600)
        posix.shm_unlink(name)
        try:
            os.ftruncate(descriptor, size)
        except OSError:
            os.close(descriptor)
            raise
    except OSError as error:
        logger.warning("Shared memory cannot be used (%s), so the socket is.", error.strerror)
        return None
    return descriptor


class Segment:
    """Shared memory for messages. Each starts with a flag, which the writer sets and the reader clears."""

    def __init__(self, descriptor: int, setting: str) -> None:
        self._descriptor, self._setting = descriptor, setting
        weakref.finalize(self, os.close, descriptor)
        self._memory = mmap.mmap(descriptor, os.fstat(descriptor).st_size)
        self._stretches: list[tuple[int, int]] = []
        self._reserved = 0
        self._has_warned = False

    def claim(self, size: int) -> int | None:
        """Returns the offset of this much free memory, or None. The first fit reuses the warmest pages."""
        size += ALIGNMENT + -size % ALIGNMENT
        if size > len(self._memory):
            self._warn(f"A message of {format_size(size)} is larger than {self._setting}")
            return None
        self._stretches = [(start, end) for start, end in self._stretches if self._memory[start]]
        start = index = 0
        while index < len(self._stretches) and start + size > self._stretches[index][0]:
            start, index = self._stretches[index][1], index + 1
        if start + size > len(self._memory):
            self._warn(f"Unfinished requests fill {self._setting}")
            return None
        if not self._reserve(start + size):
            self._warn("/dev/shm is full or too small (in Docker, raise --shm-size)")
            return None
        self._stretches.insert(index, (start, start + size))
        self._memory[start] = 1
        return start + ALIGNMENT

    def window(self, offset: int, size: int) -> np.ndarray[Any, Any]:
        return np.frombuffer(self._memory, np.uint8, size, offset)

    def borrow(self, offset: int, size: int) -> np.ndarray[Any, Any]:
        """Returns a message's memory to the reader. It is free again once nothing refers to it."""
        window = self.window(offset, size)
        weakref.finalize(window, self._memory.__setitem__, offset - ALIGNMENT, 0)
        return window

    def _reserve(self, end: int) -> bool:
        """Touching a page that /dev/shm has no room for is a SIGBUS. Asking for it first is only an error."""
        if end <= self._reserved or not hasattr(os, "posix_fallocate"):  # macOS backs it with swap
            return True
        more = min(len(self._memory), end + -end % _GROWTH) - self._reserved
        try:
            space = os.fstatvfs(self._descriptor)
            if space.f_blocks and space.f_bavail - more / space.f_frsize < _LEFT_FOR_OTHERS * space.f_blocks:
                return False
            os.posix_fallocate(self._descriptor, self._reserved, more)
        except OSError:
            return False
        self._reserved += more
        return True

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s, so what does not fit goes by socket.", cause)
