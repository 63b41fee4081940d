"""A least-recently-used cache whose limit is in bytes."""

from collections import OrderedDict
from collections.abc import Container, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class ByteCache(Generic[Value]):
    """Holds values with their sizes. They leave only in `trim`, so the owner decides when it is safe to lose them."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def __getitem__(self, key: Hashable) -> Value:
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def touch(self, key: Hashable) -> None:
        if key in self._entries:
            self._entries.move_to_end(key)

    def put(self, key: Hashable, value: Value, size: int) -> None:
        self.size += size - self._entries.pop(key, (value, 0))[1]
        self._entries[key] = (value, size)

    def discard(self, key: Hashable) -> None:
        if key in self._entries:
            self.size -= self._entries.pop(key)[1]

    def trim(self, keep: Container[Hashable] = ()) -> list[Hashable]:
        """Evicts the oldest entries until the rest fit, and returns their keys."""
        excess, leaving = self.size - self.capacity, []
        for key, (_, size) in self._entries.items():
            if excess <= 0:
                break
            if key not in keep:
                leaving.append(key)
                excess -= size
        for key in leaving:
            self.size -= self._entries.pop(key)[1]
        return leaving
