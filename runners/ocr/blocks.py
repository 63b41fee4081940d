"""What has been read on a page: its blocks, and what is doubted about each."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from vlm.inputs.ink import Box

FURNITURE = ("page_header", "page_footer")
TABLES = ("table", "document_index")
PICTURES = ("picture", "chart")
DoubtKind = Literal["missed", "invented", "differs", "table", "unsure"]
Token = tuple[int, float]  # where a token's text ends in the answer, and its probability


class Doubt(Struct, frozen=True):
    """A reason to look at the page."""

    kind: DoubtKind
    message: str


class Repair(Struct, frozen=True):
    """A change that was taken from the PDF's own text."""

    was: str
    now: str


class Cell(Struct, omit_defaults=True):
    """A table's cell, at its first row and column."""

    text: str
    row: int
    column: int
    height: int = 1
    width: int = 1
    is_header: bool = False


class Block(Struct, omit_defaults=True):
    """A heading, a paragraph, a table or the like. In its text, $^{2}$ is a superscript and $_{2}$ a subscript."""

    type: str  # as docling names them
    text: str = ""
    box: Box | None = None  # on the upright page
    cells: list[Cell] = []
    level: int = 0  # of a heading, or how deep a list's item is
    marker: str = ""  # a numbered item's number, or the language of code
    markdown: str | None = None  # as the model wrote it, if it answers in Markdown
    confidence: float | None = None
    doubts: list[Doubt] = []
    repairs: list[Repair] = []
    unsure: list[tuple[str, float]] = []  # its least likely words, until it has been checked

    def grid(self) -> list[list[str]]:
        """Returns a table's rows. A merged cell's text is in each place that it covers."""
        height = max((cell.row + cell.height for cell in self.cells), default=0)
        rows = [[""] * max(cell.column + cell.width for cell in self.cells) for _ in range(height)]
        for cell in self.cells:
            for row in rows[cell.row : cell.row + cell.height]:
                row[cell.column : cell.column + cell.width] = [cell.text] * cell.width
        return rows

    @property
    def content(self) -> str:
        """All its text, in reading order."""
        return " ".join(filter(None, (self.text, *(cell.text for cell in self.cells))))

    def doubt(self, kind: DoubtKind, message: str) -> None:
        self.doubts.append(Doubt(kind, message))


class ReadPage(Struct, omit_defaults=True):
    """A page's blocks in reading order, and how it was made upright."""

    blocks: list[Block] = []
    number: int = 1
    size: tuple[int, int] = (0, 0)  # in pixels, as it came
    turn: int = 0
    skew: float = 0
    problem: str | None = None  # why it failed or is incomplete

    @property
    def is_doubtful(self) -> bool:
        return any(block.doubts for block in self.blocks)


def tokens_in(tokens: Sequence[Token], start: int, end: int) -> Iterator[tuple[int, int, float]]:
    """Yields the start, the end and the probability of each token that has a part in this stretch of the answer."""
    for (before, _), (after, probability) in zip([(0, 1.0), *tokens], tokens, strict=False):
        if before < end and (start < after or start == before):
            yield before, after, probability


def mean_logprob(tokens: Sequence[Token]) -> float:
    return sum(math.log(max(probability, 1e-9)) for _, probability in tokens) / max(1, len(tokens))
