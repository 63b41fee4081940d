"""One step of a model, as plain data."""

from collections.abc import Sequence

from msgspec import Struct


class Span(Struct, frozen=True):
    """Compute tokens [start, end) of a sequence whose keys and values live in `blocks`.

    Block 0 and state 0 belong to no sequence. They stand in for what is gone, and take the writes of padding.
    """

    start: int
    end: int
    blocks: Sequence[int]
    window_blocks: Sequence[int] = ()  # the windowed layers' table, if they have a pool
    states: tuple[int, int] = (0, 0)  # the recurrent state to continue from, and where to leave the new one
    ahead: Sequence[range] = ()  # bidirectional spans that end within these tokens
    adapter: int = 0  # 0 is the base model

    def __len__(self) -> int:
        return self.end - self.start

    def visible_ends(self) -> list[int]:
        """Returns, for each token, the position after the last that it sees."""
        ends = list(range(self.start + 1, self.end + 1))
        for span in self.ahead:
            first = max(span.start, self.start)
            ends[first - self.start : span.stop - self.start] = [span.stop] * (span.stop - first)
        return ends
