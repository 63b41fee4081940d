"""Reads a safetensors file's bytes without torch. The library's own reader would keep other threads waiting."""

import json
import os
import weakref
from pathlib import Path
from typing import NamedTuple

Stamp = tuple[int, int, int]
_LONGEST_HEADER = 2**28


def file_stamp(status: os.stat_result) -> Stamp:
    """Returns what changes when a file is replaced or written to."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class Entry(NamedTuple):
    """One tensor of a file."""

    dtype: str  # as the file names it
    shape: list[int]
    offset: int


class TensorFile:
    """An open file, which any number of threads may read. Nothing is mapped, so no page counts as our memory."""

    def __init__(self, path: Path) -> None:
        self._descriptor = descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self.stamp, length = file_stamp(os.fstat(descriptor)), int.from_bytes(os.pread(descriptor, 8, 0), "little")
        header = json.loads(os.pread(descriptor, min(length, _LONGEST_HEADER), 8))
        self.entries = {
            name: Entry(entry["dtype"], entry["shape"], 8 + length + entry["data_offsets"][0])
            for name, entry in header.items()
            if name != "__metadata__"
        }

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while len(buffer):
            if not (count := os.preadv(self._descriptor, [buffer[: 2**30]], offset)):
                raise EOFError("it ends within a tensor")
            buffer, offset = buffer[count:], offset + count
