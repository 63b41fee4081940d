"""Python objects between a parent and its worker. Nobody else can reach the socket, so pickle is safe on it."""

import pickle
import socket
import struct
import threading
from itertools import accumulate
from typing import Any

import numpy as np

from vlm.launch.workers.shared_memory import ALIGNMENT, Segment

_HEADER = struct.Struct("qq")  # the offset in shared memory, and the number of parts. Their sizes follow
_INLINE = -1


def _starts(sizes: list[int]) -> list[int]:
    """Returns where each part starts, and then the end."""
    return list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))


class Channel:
    """Sends and receives objects over a socket. With segments, the socket only says where each message lies."""

    def __init__(
        self, connection: socket.socket, outgoing: Segment | None = None, incoming: Segment | None = None
    ) -> None:
        self._socket, self._outgoing, self._incoming = connection, outgoing, incoming
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, lend_arrays: bool = False) -> None:
        """Sends a message. The reader does not copy lent arrays, so they occupy the segment while it keeps them."""
        arrays: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, protocol=5, buffer_callback=arrays.append if lend_arrays else None)
        parts = [memoryview(pickled), *(array.raw() for array in arrays)]
        sizes = list(map(len, parts))
        *starts, total = _starts(sizes)
        with self._sending:
            offset = self._outgoing.claim(total) if self._outgoing else None
            if self._outgoing and offset is not None:
                window = self._outgoing.window(offset, total)
                for start, part in zip(starts, parts, strict=True):
                    window[start : start + len(part)] = part
            header = (
                _HEADER.pack(_INLINE if offset is None else offset, len(sizes)) + np.array(sizes, np.int64).tobytes()
            )
            if offset is not None:
                self._socket.sendall(header)
                return
            self._socket.sendall(header + pickled)
            for part in parts[1:]:
                self._socket.sendall(part)

    def receive(self) -> Any:
        """Returns the next message. Raises EOFError or OSError once the other side is gone."""
        offset, count = _HEADER.unpack(self._fill(memoryview(bytearray(_HEADER.size))))
        sizes = self._fill(memoryview(bytearray(8 * count))).cast("q").tolist()
        *starts, total = _starts(sizes)
        shared = self._incoming if offset != _INLINE else None
        memory = (shared.borrow(offset, total) if shared else np.empty(total, np.uint8)).data
        parts = [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        for part in () if shared else parts:
            self._fill(part)
        return pickle.loads(parts[0], buffers=parts[1:])

    def close(self) -> None:
        self._socket.close()

    def _fill(self, buffer: memoryview) -> memoryview:
        rest = buffer
        while len(rest):
            if not (received := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[received:]
        return buffer
