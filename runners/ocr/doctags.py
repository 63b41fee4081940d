"""Reads DocTags, the markup that granite-docling answers in, and OTSL, its markup for tables.

A page may have words that look like tags. So a tag counts only where the model would write it: an element opens with
its box, and only its own closing tag ends it. Whatever is left over is text.
"""

import itertools
import re
from collections.abc import Iterator

from vlm.inputs.ink import Box
from vlm.runners.ocr.blocks import Block, Cell

Spanned = tuple[Block, int, int]  # with where it stands in the answer

_GRID = 500
_LOCATION = r"(?:<loc_\d+>)+"
_GROUPS = "doctag|ordered_list|unordered_list|inline|form|key_value_region|key_value_map"
_ELEMENTS = (
    r"text|title|paragraph|reference|handwritten_text|section_header(?:_level_\d)?|list_item|caption|footnote|formula|"
    r"code|smiles|page_header|page_footer|checkbox_(?:un)?selected|otsl|document_index|picture|chart|(?:key|value)_\d+"
)
_OPENING = re.compile(
    rf"<(?P<closes>/?)(?P<group>{_GROUPS}|page_break)>(?:{_LOCATION})?|<(?P<kind>{_ELEMENTS}|\w+(?=><loc_))>(?P<box>{_LOCATION})?"
)
_BOXED = re.compile(rf"<(?!loc_|/)(\w+)>{_LOCATION}")
_NESTED = re.compile(r"<(caption|footnote)>(.*?)(?:</\1>|$)", re.DOTALL)
_CELL = re.compile(r"<(fcel|ecel|lcel|ucel|xcel|nl|ched|rhed|srow)>")
_CUT_TAG = re.compile(r"</?\w*$")
_LANGUAGE = re.compile(r"<_([^<>]+)_>")
_NAMES = {"otsl": "table", "paragraph": "text", "smiles": "code"}


def has_table(answer: str) -> bool:
    return bool(re.search("<fcel>.*<(nl|fcel)>", answer, re.DOTALL))


def read_cells(body: str) -> list[Cell]:
    """Reads OTSL. A cell is continued to its right by lcel, downwards by ucel, and both ways by xcel."""
    parts, owners, cells = _CELL.split(body), dict[tuple[int, int], Cell](), list[Cell]()
    row = column = 0
    for tag, text in zip(["fcel" if parts[0].strip() else "", *parts[1::2]], map(str.strip, parts[::2]), strict=True):
        if tag == "nl":
            row, column = row + bool(column), 0
        if tag in ("", "nl") and not text:
            continue
        before = {"lcel": (row, column - 1), "ucel": (row - 1, column), "xcel": (row, column - 1)}.get(tag)
        cell = owners.get(before) if before and not text else None
        # A merged cell is a rectangle, which must not grow over its neighbours.
        if cell and (tag != "ucel" or column == cell.column) and (row == cell.row or column < cell.column + cell.width):
            cell.height, cell.width = row - cell.row + 1, max(cell.width, column - cell.column + 1)
        else:
            cells.append(cell := Cell(text, row, column, is_header=tag in ("ched", "rhed", "srow")))
        owners[row, column], column = cell, column + 1
    for cell in cells:
        places = [
            [(r, c) for c in range(cell.column, cell.column + cell.width)]
            for r in range(cell.row, cell.row + cell.height)
        ]
        cell.height = next(
            (n for n, line in enumerate(places) if any(owners.get(at, cell) is not cell for at in line)), cell.height
        )
    return cells


def read_doctags(answer: str, is_whole: bool = True) -> list[Spanned]:
    """Reads a page's answer. If it was cut short, the block that it ends in is kept as far as it goes."""
    return _headings_in_place(_paired(list(_blocks(answer if is_whole else _CUT_TAG.sub("", answer)))))


def _blocks(answer: str) -> Iterator[Spanned]:
    at, lists, inline = 0, list[int | None](), None  # for each open list, its last number
    while at < len(answer):
        found = _OPENING.search(answer, at)
        if stray := re.sub(
            rf"{_LOCATION}|</(?:{_ELEMENTS})>", "", answer[at : (end := found.start() if found else len(answer))]
        ).strip():
            yield Block("table", cells=read_cells(stray)) if has_table(stray) else Block("text", stray), at, end
        if not found:
            break
        at, group = found.end(), found["group"] or ""
        if group.endswith("_list"):
            lists = lists[:-1] if found["closes"] else [*lists, 0 if group == "ordered_list" else None]
        elif group == "inline":
            yield from [(inline[0], inline[1], at)] if inline else ()
            inline = None if found["closes"] else (Block("text", box=_box(found[0])), at)
        if group:
            continue
        end, after = _end(answer, found["kind"], at)
        for block, start, stop in _element(found["kind"], _box(found["box"] or ""), answer, at, end):
            if block.type == "list_item":
                block.level = max(0, len(lists) - 1)
                if lists and lists[-1] is not None:
                    lists[-1] += 1
                    block.marker = str(lists[-1])
            if inline and not block.cells:
                text = f"${block.text}$" if block.type == "formula" else block.text
                inline[0].text = f"{inline[0].text} {text}".lstrip()
                inline[0].box = inline[0].box or block.box
            else:
                yield block, start, stop
        at = after
    yield from [(inline[0], inline[1], at)] if inline else ()


def _end(answer: str, kind: str, start: int) -> tuple[int, int]:
    """Finds the end of an element's content, and of its closing tag. The next element ends one that was left open."""
    openings = (found for found in _BOXED.finditer(answer, start) if not _holds(kind, found[1]))
    limit = next((found.start() for found in openings), len(answer))
    closings = [found.start() for found in re.compile(f"</{kind}>").finditer(answer, start, limit)]
    # The page may have the same closing tag among its words, and then more words follow.
    real = (at for at in closings if not (rest := answer[at + len(kind) + 3 : limit].lstrip()) or _OPENING.match(rest))
    if (end := next(real, closings[-1] if closings else None)) is not None:
        return end, end + len(kind) + 3
    group = re.compile(rf"(?:</?(?:{_GROUPS})>\s*)*$").search(answer, start, limit)
    return (end := group.start() if group else limit), end


def _holds(kind: str, inner: str) -> bool:
    is_cell = bool(_CELL.fullmatch(f"<{inner}>"))
    return kind in ("otsl", "document_index", "picture", "chart", "code") and (
        inner in ("caption", "footnote") or is_cell
    )


def _element(kind: str, box: Box | None, answer: str, start: int, end: int) -> Iterator[Spanned]:
    body, notes = answer[start:end], []
    if _holds(kind, "caption"):
        each = ((found, re.sub(_LOCATION, "", found[2]).strip()) for found in _NESTED.finditer(body))
        notes = [(Block(f[1], text, _box(f[2])), start + f.start(), start + f.end()) for f, text in each]
        body = _NESTED.sub("", body)
    body, block = re.sub(_LOCATION, "", body), Block(_NAMES.get(kind, kind), box=box)
    if kind in ("picture", "chart"):
        body = re.sub(r"^\s*(<(?!\w+cel>|[cr]hed>|srow>)\w+>\s*)*", "", body)  # what kind of picture it is
    if kind in ("otsl", "document_index") or (kind in ("picture", "chart") and _CELL.search(body)):
        block.cells = read_cells(body)
    elif kind == "code" and (language := _LANGUAGE.match(body)):
        block.text, block.marker = body[language.end() :].strip("\n"), language[1].lower().replace("unknown", "")
    else:
        block.text = body.strip()
    # The model may call a ticked box empty, and then draw its tick.
    if kind.startswith("checkbox") and (drawn := re.match(r"(?:([☑☒✓✔✗✘])|[☐□])\s*", block.text)):
        block.type, block.text = "checkbox_selected" if drawn[1] else kind, block.text[drawn.end() :]
    if kind.startswith("section_header"):
        block.type, block.level = "section_header", int(kind[-1]) if kind[-1].isdigit() else 1
    # A table's caption stands above it, unless the boxes say otherwise.
    above = [note for note in notes if (note[0].box[1] < box[1] if box and note[0].box else note[0].type == "caption")]
    yield from (*above, (block, start, min([end, *(note[1] for note in notes)])), *(n for n in notes if n not in above))


def _box(text: str) -> Box | None:
    if len(edges := [min(int(number), _GRID) / _GRID for number in re.findall(r"<loc_(\d+)>", text)[:4]]) < 4:
        return None
    return min(edges[::2]), min(edges[1::2]), max(edges[::2]), max(edges[1::2])


def _paired(spanned: list[Spanned]) -> list[Spanned]:
    """Puts each value after the key that links to it."""
    values = {one[0].type.removeprefix("value_"): one for one in spanned if re.fullmatch(r"value_\d+", one[0].type)}
    linked: dict[int, list[Spanned]] = {}
    for block, _, _ in spanned:
        if kind := re.fullmatch(r"(key|value)_\d+", block.type):
            links = re.findall(r"<link_(\d+)>", block.text) if kind[1] == "key" else []
            linked[id(block)] = [values.pop(number) for number in links if number in values]
            block.type, block.text = kind[1], re.sub(r"<link_\d+>", "", block.text).strip()
    moved = {id(value[0]) for own in linked.values() for value in own}
    return [each for one in spanned if id(one[0]) not in moved for each in (one, *linked.get(id(one[0]), ()))]


def _shares(one: Block, other: Block, axis: int) -> bool:
    """Says whether the two have some columns (axis 0) or some lines (axis 1) in common."""
    return bool(one.box and other.box and one.box[axis] < other.box[axis + 2] and other.box[axis] < one.box[axis + 2])


def _headings_in_place(spanned: list[Spanned]) -> list[Spanned]:
    """The model reads headings that stand side by side one after the other. Each is moved to its own column."""
    ordered = list(spanned)
    for (before, _, _), entry in itertools.pairwise(spanned):
        heading = entry[0]
        if (
            before.type == heading.type == "section_header"
            and _shares(heading, before, 1)
            and not _shares(heading, before, 0)
        ):
            later = (one for one in ordered[ordered.index(entry) + 1 :] if _shares(one[0], heading, 0))
            if below := next((one for one in later if one[0].box[1] > heading.box[1]), None):  # type: ignore[index]
                ordered.remove(entry)
                ordered.insert(ordered.index(below), entry)
    return ordered
