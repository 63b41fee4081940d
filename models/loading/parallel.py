"""Loads a model's parts side by side, so that reading, stacking and copying to a card overlap."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol, TypeVar

from vlm.devices.base import Device
from vlm.devices.host import host_memory, usable_cores

Part = TypeVar("Part")
_MOST_THREADS = 8
_HOST_COPIES = 4  # of a layer, while it is read, unpacked and stacked


class Start(Protocol):
    """Starts to load a part. The result waits for it."""

    def __call__(self, load: Callable[[], Part]) -> Callable[[], Part]: ...


def at_once(load: Callable[[], Part]) -> Callable[[], Part]:
    part = load()
    return lambda: part


@contextmanager
def loading(device: Device, layer_bytes: int) -> Iterator[Start]:
    """Where the weights stay in the host's memory, parts load in turn: their passing copies would add to the peak."""
    threads = min(_MOST_THREADS, usable_cores(), host_memory().free // max(1, _HOST_COPIES * layer_bytes))
    if device.shares_host_memory or threads < 2:
        yield at_once
        return
    pool = ThreadPoolExecutor(threads, "vlm-load", initializer=device.make_current)
    try:
        yield lambda load: pool.submit(load).result
    finally:
        pool.shutdown(cancel_futures=True)
