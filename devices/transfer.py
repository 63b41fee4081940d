"""Moves small tensors to and from a device without waiting for it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

HOST_TYPES = ("cpu",)
_QUEUED_TYPES = ("cuda", "npu")  # a copy joins their queue only from pinned memory. Any other waits for all before it
_ALIGNMENT = 64


class _Parcel:
    """Arrays that go to the device in one copy."""

    def __init__(self, device: torch.device, capacity: int) -> None:
        self.device, self.capacity = device, capacity
        self.overwrites: list[tuple[Tensor, Tensor]] = []
        self._start()

    def _start(self) -> None:
        self._buffer = torch.empty(self.capacity, dtype=torch.uint8, device=self.device)
        self._parts: list[tuple[int, Any]] = []
        self._used = 0

    def add(self, array: Any) -> Tensor:
        """Returns the tensor that will hold the array."""
        if self._used + array.nbytes > self.capacity:
            self.send()
            self.capacity = 2 * (self._used + array.nbytes)
            self._start()
        start, self._used = self._used, self._used + array.nbytes + -array.nbytes % _ALIGNMENT
        self._parts.append((start, array))
        return self._buffer[start : start + array.nbytes].view(_torch_dtype(array.dtype)).view(array.shape)

    def send(self) -> None:
        if self._parts:
            joined = np.empty(min(self._used, self.capacity), np.uint8)
            for start, array in self._parts:
                joined[start : start + array.nbytes] = array.ravel().view(np.uint8)
            _copy(self._buffer[: len(joined)], joined)


class _Gathering(threading.local):
    parcel: _Parcel | None = None
    capacity = 2**20  # it grows with the largest parcel so far


_gathering = _Gathering()


@contextmanager
def one_upload(device: torch.device) -> Iterator[None]:
    """Makes one copy of all that is uploaded within, at the end. Until then, nothing may compute with the results."""
    if device.type in HOST_TYPES or _gathering.parcel:
        yield
        return
    parcel = _gathering.parcel = _Parcel(device, _gathering.capacity)
    try:
        yield
    finally:
        _gathering.parcel, _gathering.capacity = None, parcel.capacity
    parcel.send()
    for target, source in parcel.overwrites:
        target.copy_(source)


def upload(values: Any, device: torch.device, dtype: Any = None) -> Tensor:
    array = np.asarray(values, dtype)
    if parcel := _gathering.parcel:
        return parcel.add(array)
    return _staged(array, device).to(device, non_blocking=device.type in _QUEUED_TYPES)


def overwrite(target: Tensor, values: Any) -> None:
    """Fills the front of a buffer whose address a graph has recorded."""
    if parcel := _gathering.parcel:
        parcel.overwrites.append((target[: len(values)], parcel.add(np.asarray(values))))
    else:
        _copy(target[: len(values)], np.asarray(values))


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Queues a copy to the host. The result waits for that copy, and not for any work that is queued later."""
    if tensor.device.type not in _QUEUED_TYPES:
        return tensor.cpu
    copy = torch.empty(tensor.shape, dtype=tensor.dtype).pin_memory().copy_(tensor, non_blocking=True)
    done = torch.get_device_module(tensor.device).Event()
    done.record()

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait


def is_free_to_read(tensor: Tensor) -> bool:
    return tensor.device.type in HOST_TYPES


def _staged(array: Any, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())  # torch has no read-only tensors
    return tensor.pin_memory() if device.type in _QUEUED_TYPES else tensor


def _copy(target: Tensor, array: Any) -> None:
    target.copy_(_staged(array, target.device), non_blocking=target.device.type in _QUEUED_TYPES)


@cache
def _torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
