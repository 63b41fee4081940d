"""Checks a table's cells against the PDF's words: their text, and their rows and columns."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from vlm.core.errors import shorten
from vlm.inputs.ink import Box
from vlm.inputs.pdf_words import Word
from vlm.runners.ocr.blocks import Block, Cell, Repair
from vlm.runners.ocr.matching import (
    around,
    centre,
    digits,
    flat_key,
    is_clean,
    line_height,
    lines_of,
    phrases_of,
    similarity,
    text_of,
)

Places = dict[int, list[Word]]  # the words of each cell that has been found, by its index


def check_table(block: Block, words: Sequence[Word], may_repair: bool) -> list[Word]:
    """`words` are those in the table's box. Returns any that lie outside its rows, as a caption does."""
    cells, lines, may_repair = block.cells, lines_of(words), may_repair and is_clean(words)
    places = _locate(cells, lines)
    exact, spare = len(places), [word for word in words if not any(word in own for own in places.values())]
    changed = dict(_nearest(cells, places, spare))
    places |= changed
    lost = [cell.text for index, cell in enumerate(cells) if _key(cell.text) and index not in places]
    spare = [word for word in spare if _key(word.text) and not any(word in own for own in changed.values())]
    stray = _stray(cells, places)
    block.confidence = round(exact / max(1, len(places) + len(lost) + len(spare)), 3)
    is_simple = all(cell.width == cell.height == 1 for cell in cells) and all(
        len(lines_of(own)) == 1 for own in places.values()
    )
    if (lost or spare or stray) and may_repair and is_simple and (grid := _grid(lines)):
        was, block.cells, block.confidence = _shown(block), grid, 1
        block.repairs.append(Repair(was, _shown(block)))
        return []
    for text in [text for text in lost if not digits(text)]:  # such as a header that stands on end
        found = [next((word for word in spare if _key(word.text) == _key(part)), None) for part in text.split()]
        if all(found):
            lost.remove(text)
            spare = [word for word in spare if word not in found]
    _, top, _, bottom = around([word.box for own in places.values() for word in own] or [(0, 0, 1, 1)])
    outside = [] if lost else [word for word in spare if not top <= centre(word.box, 1) <= bottom]
    spare = [word for word in spare if word not in outside]
    for index, own in changed.items():
        if may_repair and not (stray or lost):
            block.repairs.append(Repair(cells[index].text, text_of(own)))
            cells[index].text = text_of(own)
        else:
            block.doubt(
                "differs", f'The model read "{shorten(cells[index].text)}" where the PDF has "{shorten(text_of(own))}".'
            )
    if stray:
        block.doubt("table", stray)
    if lost:
        block.doubt("invented", f'These cells are not in the PDF: "{shorten(" | ".join(lost), 200)}".')
    if spare:
        block.doubt("missed", f'The table lacks: "{shorten(text_of(spare), 200)}".')
    if not block.doubts:
        block.confidence = 1
    return outside


def _key(text: str) -> str:
    """Leaves out the dots that lead the eye to a page number."""
    return "" if set(own := flat_key(text)) <= set(".·…") else own.rstrip(".")


def _shown(block: Block) -> str:
    return "\n".join("\t".join(row) for row in block.grid())


def _spellings(wanted: str, lines: list[list[Word]]) -> Iterator[list[Word]]:
    """Yields each run of words that spells a cell. It may go on in a lower line, under its own words."""

    def go_on(own: list[Word], rest: str, line: int, place: int) -> Iterator[list[Word]]:
        word = lines[line][place]
        if not rest.startswith(piece := flat_key(word.text)) and rest != _key(word.text):
            return
        own, rest = [*own, word], rest[len(piece) :].removeprefix("-" if word.goes_on else "")
        if not rest:
            yield own
            return
        if place + 1 < len(lines[line]):
            yield from go_on(own, rest, line, place + 1)
        left, _, right, bottom = around([one.box for one in own])
        for lower in range(line + 1, min(len(lines), line + 4)):
            for index, below in enumerate(lines[lower]):
                height = line_height([*own, below])
                if below.box[0] < right and left - 8 * height < below.box[2] and below.box[1] - bottom < 1.5 * height:
                    yield from go_on(own, rest, lower, index)

    for line, words in enumerate(lines):
        for place in range(len(words)):
            yield from go_on([], wanted, line, place)


def _locate(cells: list[Cell], lines: list[list[Word]]) -> Places:
    """Finds the cells whose text is there. Those that stand once come first, and tell where the others should be."""
    starts = {phrase[0] for line in lines for phrase in phrases_of(line, line_height(line))}
    ends = {phrase[-1] for line in lines for phrase in phrases_of(line, line_height(line))}
    by_text = {
        text: list(_spellings(text, lines)) for text in {_key(cell.text) for cell in cells} if text and len(text) < 2000
    }
    found = {index: by_text.get(_key(cell.text), []) for index, cell in enumerate(cells)}
    places, taken = Places(), set[Word]()
    for index in sorted(
        found, key=lambda index: (len(found[index]) > 1, -len(cells[index].text) * (len(found[index]) == 1))
    ):
        if free := [own for own in found[index] if taken.isdisjoint(own)]:
            bands = _bands(cells[index], cells, places)
            places[index] = own = min(
                free,
                key=lambda own: (
                    _distance(around([w.box for w in own]), bands),
                    len(lines_of(own)),
                    (own[0] not in starts) + (own[-1] not in ends),
                ),
            )
            taken.update(own)
    return places


def _bands(cell: Cell, cells: list[Cell], places: Places) -> list[tuple[float, float] | None]:
    """Returns how far the other cells of its column reach sideways, and those of its row up and down."""
    bands: list[tuple[float, float] | None] = []
    for axis in (0, 1):
        mates = [
            w.box for index, own in places.items() if _extent(cells[index], axis) == _extent(cell, axis) for w in own
        ]
        bands.append((around(mates)[axis], around(mates)[axis + 2]) if mates else None)
    return bands


def _extent(cell: Cell, axis: int) -> tuple[int, int]:
    return (cell.row, cell.row + cell.height) if axis else (cell.column, cell.column + cell.width)


def _distance(box: Box, bands: list[tuple[float, float] | None]) -> float:
    return sum(max(0, band[0] - box[axis + 2], box[axis] - band[1]) for axis, band in enumerate(bands) if band)


def _nearest(cells: list[Cell], places: Places, spare: list[Word]) -> Iterator[tuple[int, list[Word]]]:
    """Yields the cells that were misread, each with the words that stand where its row and its column meet."""
    phrases = [phrase for line in lines_of(spare) for phrase in phrases_of(line, line_height(line))]
    for index, cell in enumerate(cells):
        if index in places or not _key(cell.text) or not all(bands := _bands(cell, cells, places)):
            continue
        there = [phrase for phrase in phrases if not _distance(around([word.box for word in phrase]), bands)]
        if (own := [word for phrase in there for word in phrase]) and (
            similarity(cell.text, own) >= 0.5 or len(own) == 1
        ):
            phrases = [phrase for phrase in phrases if phrase not in there]
            yield index, own


def _stray(cells: list[Cell], places: Places) -> str | None:
    """Names two cells whose order in the table is not that on the page."""
    boxes = [(cells[index], around([word.box for word in own])) for index, own in sorted(places.items())]
    for pair in combinations(boxes, 2):
        for axis, name in enumerate(("column", "row")):
            (one, box), (other, later) = sorted(pair, key=lambda entry: _extent(entry[0], axis))
            if _extent(one, axis)[1] <= _extent(other, axis)[0] and centre(box, axis) >= centre(later, axis) - 0.002:
                return f'"{shorten(one.text)}" or "{shorten(other.text)}" is in the wrong {name}.'
            is_mate = _extent(one, axis) == _extent(other, axis) and _extent(one, axis)[1] == _extent(one, axis)[0] + 1
            if is_mate and any(
                _lies_between(box, later, third, axis) for cell, third in boxes if _is_apart(cell, one, axis)
            ):
                return f'"{shorten(one.text)}" and "{shorten(other.text)}" are not in one {name} on the page.'
    return None


def _is_apart(cell: Cell, other: Cell, axis: int) -> bool:
    (start, end), (low, high) = _extent(cell, axis), _extent(other, axis)
    return end - start == 1 and (end <= low or high <= start)


def _lies_between(one: Box, other: Box, third: Box, axis: int) -> bool:
    """Says whether the third is level with one of two boxes that are not level with each other."""
    if one[axis] < other[axis + 2] and other[axis] < one[axis + 2]:
        return False
    return any(
        box[axis] < centre(third, axis) < box[axis + 2] and third[axis] < centre(box, axis) < third[axis + 2]
        for box in (one, other)
    )


def _grid(lines: list[list[Word]]) -> list[Cell] | None:
    """Lays the words out anew, if there is only one way to: every line is a row, and blank bands part the columns."""
    height = line_height([word for line in lines for word in line])
    rows = [[(around([word.box for word in own]), own) for own in phrases_of(line, height)] for line in lines]
    rights: list[float] = []
    for box in sorted(box for row in rows for box, _ in row):
        rights[-1:] = [max(rights[-1], box[2])] if rights and box[0] < rights[-1] else [*rights[-1:], box[2]]
    cells = []
    for number, row in enumerate(rows):
        texts = {sum(right < box[2] for right in rights): text_of(own) for box, own in row}
        if len(texts) < max(2, len(row), len(rights) / 2) or (number and 0 not in texts):
            return None
        cells += [Cell(texts.get(column, ""), number, column, is_header=not number) for column in range(len(rights))]
    return cells if len(rows) > 1 else None
