"""Memory for weights and the KV cache: on huge pages, and taken from the system only once it is touched."""

import torch
from torch import Tensor

from vlm.devices.cpu.compact import huge_pages

_SLAB_BYTES = 64 * 1024**2
_ALIGNMENT = 128


def untouched_bytes(size: int) -> Tensor:
    """Returns zeros on huge pages. The mapping lasts as long as any view of the tensor."""
    return torch.frombuffer(huge_pages(size), dtype=torch.uint8)


class Arena:
    """Lays matrices end to end, since most are smaller than a huge page."""

    def __init__(self) -> None:
        self._rest = self._before_last = torch.empty(0, dtype=torch.uint8)

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if size > _SLAB_BYTES // 4:
            return untouched_bytes(size).view(dtype)
        if size > len(self._rest):
            self._rest = untouched_bytes(_SLAB_BYTES)
        self._before_last = self._rest
        taken, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        return taken.view(dtype)

    def give_back(self, last: Tensor) -> None:
        if last.data_ptr() == self._before_last.data_ptr():
            self._rest = self._before_last
            last.zero_()
