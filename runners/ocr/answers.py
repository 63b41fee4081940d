"""Turns a model's answer about a page into blocks, whichever markup it is in."""

import re
from collections.abc import Iterator, Sequence
from html.parser import HTMLParser
from itertools import accumulate
from typing import Any

from vlm.runners.ocr.blocks import Block, Cell, Token, tokens_in
from vlm.runners.ocr.doctags import Spanned, has_table, read_cells, read_doctags

_FENCED = re.compile(r"\s*```(?:markdown|md)\n(.*?)(?:\n```\s*)?", re.DOTALL)
_HTML_TABLE = re.compile(r"\s*<table\b.*</table>\s*", re.DOTALL | re.IGNORECASE)
_OTSL = re.compile(r"(?:<(?:[feulx]cel|ched)>[^\n]*\n?)+")
_CELL_TAG = re.compile(r"<(?:[feulx]cel|nl)>")
_TAG = re.compile(r"</?\w+>")
_TYPES = {"heading_open": "section_header", "fence": "code", "code_block": "code", "table_open": "table"}
_TYPES |= {"bullet_list_open": "list", "ordered_list_open": "list"}
_MOST_SPAN, _NOTED = 1000, 0.9


def read_answer(answer: str, markup: str, tokens: Sequence[Token] = (), is_whole: bool = True) -> list[Block]:
    """Each block's confidence is the probability of its least likely token."""
    if markup == "doctags":
        spanned = read_doctags(answer, is_whole)
    else:
        start, end = fenced.span(1) if (fenced := _FENCED.fullmatch(answer)) else (0, len(answer))
        spanned = list(_prose_and_tables(answer, start, end, markup))
    for block, start, end in spanned:
        scored = [(probability, _word_at(answer, a, b)) for a, b, probability in tokens_in(tokens, start, end)]
        scored = sorted(pair for pair in scored if pair[1])
        block.confidence = round(scored[0][0], 3) if scored else None
        block.unsure = [(word, probability) for probability, word in scored if probability < _NOTED]
    return [block for block, _, _ in spanned if block.content or block.type != "text"]


def _word_at(answer: str, start: int, end: int) -> str:
    """Returns the word that a token is a part of, the tag if it lays out a table, or nothing for any other tag."""
    if _TAG.fullmatch(piece := answer[start:end].strip()):
        return piece if _CELL_TAG.fullmatch(piece) else ""
    before, after = (
        re.search(r"[^\s<>]*$", answer[max(0, start - 40) : start]),
        re.match(r"[^\s<>]*", answer[end : end + 40]),
    )
    if re.search(r"</?\w*$", answer[max(0, start - 30) : start]) or piece.startswith("<"):  # a tag of several tokens
        return ""
    return (
        (before[0] if before and not answer[start : start + 1].isspace() else "") + piece + (after[0] if after else "")
    ) * bool(piece)


def _prose_and_tables(answer: str, start: int, end: int, markup: str) -> Iterator[Spanned]:
    """PaddleOCR-VL writes a table in OTSL, whatever else it answers in."""
    tables = [found.span() for found in _OTSL.finditer(answer, start, end) if has_table(found[0])]
    for first, last in [*tables, (end, end)]:
        prose = answer[start:first]
        for block, a, b in markdown_blocks(prose) if markup == "markdown" else _paragraphs(prose):
            yield block, start + a, start + b
        if first < last:
            yield Block("table", cells=read_cells(answer[first:last].replace("\\n", "\n"))), first, last
        start = last


def _paragraphs(text: str) -> Iterator[Spanned]:
    return ((Block("text", found[0].strip()), *found.span()) for found in re.finditer(r"(?:.*\S.*\n?)+", text))


def markdown_parser() -> Any:
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark", {"html": False}).enable("table").disable("reference")


def markdown_blocks(text: str) -> Iterator[Spanned]:
    """Cuts Markdown into its outermost blocks. Each keeps its source, and has its words as `text` or `cells`."""
    parsed, ends = (
        markdown_parser().parse(text),
        [0, *accumulate(len(line) for line in re.findall(r"[^\r\n]*(?:\r\n?|\n|$)", text))],
    )
    firsts = [index for index, token in enumerate(parsed) if token.level == 0 and token.map]
    for first, last in zip(firsts, [*firsts[1:], len(parsed)], strict=False):
        opening, own = parsed[first], parsed[first:last]
        source = text[(start := ends[opening.map[0]]) : (end := ends[opening.map[1]])].rstrip()
        block = Block(_TYPES.get(opening.type, "text"), markdown=source)
        if opening.type == "table_open":
            block.cells = list(_markdown_cells(own))
        elif _HTML_TABLE.fullmatch(source) and (cells := _HtmlTable(source).cells):
            block.type, block.cells = "table", cells
        else:
            block.text = "\n".join(filter(None, map(_words, own)))
            block.level = int(opening.tag[1]) - 1 if opening.type == "heading_open" else 0
        yield block, start, end


def _words(token: Any) -> str:
    if token.type in ("softbreak", "hardbreak"):
        return "\n"
    return "".join(map(_words, token.children)) if token.children else str(token.content).rstrip("\n")


def _markdown_cells(tokens: list[Any]) -> Iterator[Cell]:
    row = column = -1
    for token in tokens:
        if token.type == "tr_open":
            row, column = row + 1, 0
        elif token.type == "inline":
            yield Cell(_words(token), row, column, is_header=row == 0)
            column += 1


class _HtmlTable(HTMLParser):
    def __init__(self, source: str) -> None:
        super().__init__()
        self.cells, self._row = list[Cell](), -1
        self.feed(source)
        for cell in self.cells:
            cell.text, cell.height = cell.text.strip(), min(cell.height, max(0, self._row) + 1 - cell.row)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._row += tag == "tr"
        if tag in ("td", "th", "caption"):
            self._row += tag == "caption"
            spans = (dict(attrs).get(name) or "1" for name in ("rowspan", "colspan"))
            height, width = (min(_MOST_SPAN, max(1, int(span))) if span.isdecimal() else 1 for span in spans)
            row, column = max(0, self._row), 0
            for cell in sorted((c for c in self.cells if c.row + c.height > row), key=lambda cell: cell.column):
                column = cell.column + cell.width if cell.column <= column < cell.column + cell.width else column
            self.cells.append(Cell("", row, column, height, width, tag != "td"))
        else:
            self.handle_data({"br": "\n", "sup": "$^{", "sub": "$_{"}.get(tag, ""))

    def handle_endtag(self, tag: str) -> None:
        self.handle_data("}$" if tag in ("sup", "sub") else "")

    def handle_data(self, data: str) -> None:
        if self.cells:
            self.cells[-1].text += data
