"""What a run adds to a stored result. It comes from the input each time, so a corrected label needs no new answer."""

from dataclasses import dataclass, field
from typing import Any

from vlm.runners.generate.scoring import Expected, score
from vlm.runners.generate.values import Tolerance

Result = dict[str, Any]


@dataclass
class Notes:
    """What is known of a row besides its result."""

    added: dict[str, Any] = field(default_factory=dict)  # further fields, such as `input`
    expected: Expected | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)
    group: str | None = None  # its value in the column of --by
    prompt: str | None = None  # for the report, as are the thumbnails
    thumbnails: tuple[bytes, ...] = ()

    def on(self, row: Result) -> Result:
        """Returns the row as it is written."""
        if self.expected is None:
            return row | self.added
        shown = self.expected if len(self.expected) > 1 else next(iter(self.expected.values()), None)
        return row | {"expected": shown} | score(row, self.expected, self.tolerance) | self.added
