"""The vision tower's output for units it has seen, within a budget of bytes."""

from collections.abc import Hashable, Iterable
from typing import Any

from vlm.core.lru import ByteCache
from vlm.engine.sequence import Sequence
from vlm.models.prepared import PlacedUnit


class EncoderCache(ByteCache[Any]):
    def __init__(self, capacity: int, enabled: bool) -> None:
        super().__init__(capacity if enabled else 0)
        self._enabled = enabled

    def key(self, sequence: Sequence, placed: PlacedUnit) -> Hashable:
        # Turned off, it shares nothing, but still carries a unit from one chunk to the next.
        return placed.unit.key if self._enabled else (sequence, placed.start)

    def trim_around(self, running: Iterable[Sequence]) -> None:
        """Between steps. A unit that a sequence is in the middle of stays, even past the budget."""
        if self.size > self.capacity:
            self.trim({self.key(s, placed) for s in running for placed in s.units_in(s.computed, s.computed)})
