"""One step of a model, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """Compute tokens [start, end) of a sequence whose keys and values live in `blocks`."""

    start: int
    end: int
    blocks: list[int]

    def __len__(self) -> int:
        return self.end - self.start
