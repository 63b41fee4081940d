"""Makes one run of blocks of a document's pages, and joins what a page break has parted."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from vlm.runners.ocr.blocks import FURNITURE, Block, ReadPage

PAGE_START = re.compile("\ue000(\\d+)\ue001")  # within a text, where a page with this number begins
_SENTENCE_END = re.compile(r"([.!?:。！？][\"'”’)\]]*|\}\$)$")
_LOW, _HIGH = 0.7, 0.3  # a table that is parted ends below the first share of its page, and goes on above the second


def joined(pages: Sequence[ReadPage]) -> Iterator[Block]:
    """Yields the blocks without running headers. A block of the type page, or else a PAGE_START, opens each page."""
    held: list[Block] = []  # the last page's final block, and the footnotes after it
    for before, page in zip([None, *pages], pages, strict=False):
        body, mark = [block for block in page.blocks if block.type not in FURNITURE], f"\ue000{page.number}\ue001"
        follows = held and body and before and before.number + 1 == page.number
        if follows and (whole := _paragraph(held[0], body[0], mark) or _table(held[0], body[0], mark)):
            whole.doubts, whole.box = [*held[0].doubts, *body[0].doubts], body[0].box
            body = [whole, *held[1:], *body[1:]]
        else:
            yield from (*held, Block("page", str(page.number)))
        body += [Block("problem", page.problem)] if page.problem else []
        last = max((index for index, block in enumerate(body) if block.type != "footnote"), default=len(body))
        yield from body[:last]
        held = body[last:]
    yield from held


def _paragraph(first: Block, second: Block, mark: str) -> Block | None:
    if first.type not in ("text", "list_item") or second.type != "text" or not (first.text and second.text):
        return None
    if _SENTENCE_END.search(first.text) or not (second.text[0].islower() or first.text.endswith(",")):
        return None

    def join(start: str, rest: str) -> str:
        if re.search(r"[^\W\d]-$", start):  # the mark follows the word, which has to stay whole
            word, _, rest = rest.partition(" ")
            return f"{start[:-1]}{word} {mark}{rest}"
        return f"{start} {mark}{rest}"

    markdown = first.markdown and second.markdown and join(first.markdown, second.markdown)
    return replace(first, text=join(first.text, second.text), markdown=markdown)


def _table(first: Block, second: Block, mark: str) -> Block | None:
    """A table goes on if its header is repeated, or if the next one starts with a row like its last."""
    if not (first.cells and second.cells and first.type == second.type):
        return None
    upper, lower = first.grid(), second.grid()
    is_at_edges = not (first.box and second.box) or (first.box[3] > _LOW and second.box[1] < _HIGH)
    repeats = int(len(lower) > 1 and upper[0] == lower[0] and all(c.height == 1 for c in second.cells if not c.row))
    kinds = [[bool(re.fullmatch(r"\W*\d[\d\W]*", text)) for text in row] for row in (upper[-1], lower[0], upper[0])]
    is_data = any(kinds[0]) and all(a == b for a, b in zip_longest(kinds[0], kinds[1])) and kinds[1] != kinds[2]
    if not (is_at_edges and (repeats or is_data)):
        return None
    more = [replace(cell, row=cell.row + len(upper) - repeats) for cell in second.cells if cell.row >= repeats]
    more = [replace(cell, is_header=False, text=mark * (not index) + cell.text) for index, cell in enumerate(more)]
    return replace(first, cells=[*first.cells, *more], markdown=None)
