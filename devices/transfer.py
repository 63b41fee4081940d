"""Moves small tensors to and from a device without waiting for it."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

HOST_TYPES = ("cpu",)
_QUEUED_TYPES = ("cuda", "npu")  # a copy joins their queue only from pinned memory. Any other waits for all before it
_ALIGNMENT, _USUAL_CAPACITY, _MOST_VIEWS = 64, 2**21, 4096
Frozen = TypeVar("Frozen", bound=Hashable)


class _Current(threading.local):
    staging: "StagingBuffer | None" = None


_current = _Current()


class StagingBuffer:
    """Within `with`, joins all uploads into one copy at the end. Until then, nothing may compute with them.

    The tensors last until the next `with`. Arrays of the same shapes get the same addresses, so a recorded graph can
    read them: `layout` is equal whenever that is so.
    """

    def __init__(self, device: torch.device, capacity: int = _USUAL_CAPACITY) -> None:
        """It grows past `capacity` if it must, which changes every layout."""
        self._device, self._first_capacity, self._memory = device, capacity, torch.empty(0)
        self._views: dict[object, Tensor] = {}
        self._parts: list[tuple[int, Any]] = []
        self.layout: list[Hashable] = []
        self.host_values: list[Any] = []
        self.host_reads: list[int] = []  # the index of each host value that has been asked for, in turn

    def __enter__(self) -> None:
        self._used, self.layout, self.host_values, self.host_reads = 0, [], [], []
        _current.staging = None if self._device.type in HOST_TYPES else self

    def __exit__(self, *error: object) -> None:
        _current.staging = None
        self._send()

    def add(self, parts: Sequence[Any], shape: tuple[int, ...]) -> Tensor:
        """Returns the tensor that will hold these arrays, one after another."""
        dtype = parts[0].dtype
        size = math.prod(shape) * dtype.itemsize
        if (needed := self._used + size + _ALIGNMENT) > (capacity := len(self._memory)):
            self._send()
            capacity, self._used = max(self._first_capacity, 2 * needed), 0
            self._memory, self._views = torch.empty(capacity, dtype=torch.uint8, device=self._device), {}
        start = place = self._used
        for part in parts:
            self._parts.append((place, part))
            place += part.nbytes
        self._used += size + -size % _ALIGNMENT
        self.layout.append(key := (capacity, start, shape, dtype.char))
        if key not in self._views:
            if len(self._views) == _MOST_VIEWS:
                self._views.clear()
            self._views[key] = self._memory[start : start + size].view(_torch_dtype(dtype)).view(shape)
        return self._views[key]

    def _send(self) -> None:
        parts, self._parts, is_queued = self._parts, [], self._device.type in _QUEUED_TYPES
        if parts:
            content = (source := torch.empty(self._used, dtype=torch.uint8, pin_memory=is_queued)).numpy()
            for start, part in parts:
                np.ndarray(part.shape, part.dtype, content, start)[...] = part
            self._memory[: self._used].copy_(source, non_blocking=is_queued)


def upload(values: Any, device: torch.device, dtype: Any = None) -> Tensor:
    array = np.asarray(values, dtype)
    if staging := _current.staging:
        return staging.add((array,), array.shape)
    return _pinned(array, device).to(device, non_blocking=device.type in _QUEUED_TYPES)


def upload_joined(parts: Sequence[Any], room: int, device: torch.device) -> Tensor:
    """Uploads arrays end to end, as one flat tensor. A staged one has `room` elements, the last of them undefined."""
    if staging := _current.staging:
        return staging.add(parts, (room,))
    return upload(parts[0].ravel() if len(parts) == 1 else np.concatenate([part.ravel() for part in parts]), device)


def frozen(value: Frozen) -> Frozen:
    """Adds a Python value to the layout, since a graph would keep it."""
    if staging := _current.staging:
        staging.layout.append(value)
    return value


def on_host(values: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """Stages arguments that an operation takes from the host. A recorder learns of each call of the result."""
    if not (staging := _current.staging):
        return lambda: values
    index, reads = len(staging.host_values), staging.host_reads
    staging.host_values.append(values)

    def read() -> dict[str, Any]:
        reads.append(index)
        return values

    return read


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Queues a copy to the host. The result waits for that copy, and not for any work that is queued later."""
    if tensor.device.type not in _QUEUED_TYPES:
        return tensor.cpu
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
    done = torch.get_device_module(tensor.device).Event()
    done.record()

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait


def is_free_to_read(tensor: Tensor) -> bool:
    return tensor.device.type in HOST_TYPES


def _pinned(array: Any, device: torch.device) -> Tensor:
    if device.type not in _QUEUED_TYPES:
        return torch.from_numpy(array if array.flags.writeable else array.copy())  # torch has no read-only tensors
    tensor = torch.empty(array.shape, dtype=_torch_dtype(array.dtype), pin_memory=True)
    tensor.numpy()[...] = array  # torch's own copy would wake a pool of threads, which takes far longer
    return tensor


@cache
def _torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
