"""Scores a page's blocks against its truth."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rapidfuzz.distance import Levenshtein

_FURNITURE = ("page_header", "page_footer")
_WORD = re.compile(r"[-+]?\d+(?:[.,]\d+)*|[^\W\d_]+")


@dataclass(frozen=True)
class Part:
    """A block of a reading, or of the truth."""

    text: str
    rows: list[list[str]] | None = None
    is_marked: bool = False

    @classmethod
    def table(cls, rows: list[list[str]]) -> "Part":
        return cls(" ".join(cell for row in rows for cell in row), rows)


def words(text: str) -> list[str]:
    """Numbers keep their signs and marks. Other punctuation, and letter case, do not count."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").casefold()
    return _WORD.findall(re.sub(r"(?<=\w)-|sm590000", " ", text))  # one truth has a bullet's name in its place


def _spelt(text: str, kind: str) -> str:
    """A tick counts as a part of the first word. In LaTeX, spaces mean nothing."""
    if kind == "checkbox_selected":
        return f"ticked{text}"
    return re.sub(r"(?<=[\d+-]) (?=\d)", "", text) if kind == "formula" else text


def our_parts(page: dict[str, Any]) -> list[Part]:
    """Reads a page of `vlm ocr --to json`."""
    blocks = (block for block in page["blocks"] if block["type"] not in _FURNITURE)
    return [Part(_spelt(block["text"], block["type"]), block.get("rows"), bool(block["doubts"])) for block in blocks]


def docling_parts(document: dict[str, Any], number: int, node: dict[str, Any] | None = None) -> Iterator[Part]:
    """Reads a page of docling's JSON, without its running headers and the words inside its pictures."""
    node = node or document["body"]
    is_picture = node.get("label") == "picture"
    for child in node["captions" if is_picture else "children"]:
        _, kind, index = child["$ref"].split("/")
        item = document[kind][int(index)]
        places = [place for place in item.get("prov", ()) if place["page_no"] == number]
        yield from docling_parts(document, number, item)
        if places and kind == "tables":
            yield Part.table([[cell["text"] for cell in row] for row in item["data"]["grid"]])
        elif places and kind == "texts" and item["label"] not in _FURNITURE:
            text, marker = _spelt(item["text"] or item["orig"], item["label"]), item.get("marker", "")
            text = f"{marker} {text}" if marker[:1].isdecimal() else text
            yield Part(" ".join(text[slice(*one["charspan"])] for one in places) if len(item["prov"]) > 1 else text)


def _cells(part: Part) -> set[tuple[int, int, str]]:
    rows = enumerate(part.rows or ())
    return {(r, c, "".join(own)) for r, row in rows for c, cell in enumerate(row) if (own := words(cell))}


def _numbers(parts: list[Part]) -> Counter[str]:
    return Counter(word for part in parts for word in words(part.text) if word[-1].isdigit())


def is_right(part: Part, truth: list[Part]) -> bool:
    """A table must have every cell in its place. Any other block's words must stand so in the truth."""
    if part.rows and any(one.rows for one in truth):
        return any(_cells(part) == _cells(one) for one in truth)
    whole = " ".join(word for one in truth for word in words(one.text))
    return f" {' '.join(words(part.text))} " in f" {whole} " or not words(part.text)


def score(read: list[Part], truth: list[Part]) -> Counter[str]:
    """A number is wrong if an unmarked block has it and the truth does not, or if it is lost on an unmarked page."""
    ours, theirs = ([word for part in parts for word in words(part.text)] for parts in (read, truth))
    counts = Counter(pages=1, words=len(theirs), edits=Levenshtein.distance(ours, theirs), with_text=int(bool(ours)))
    for table in (part for part in truth if part.rows):
        counts["cells"] += len(_cells(table))
        counts["right cells"] += max((len(_cells(table) & _cells(part)) for part in read), default=0)
    for part in (part for part in read if part.text or part.is_marked):
        kind = "right" if is_right(part, truth) and (part.text or len(ours) >= len(theirs)) else "wrong"
        counts.update([kind, *[f"{kind}, marked"] * part.is_marked])
    invented = _numbers([part for part in read if not part.is_marked]) - _numbers(truth)
    lost = Counter[str]() if any(part.is_marked for part in read) else _numbers(truth) - _numbers(read)
    counts["unmarked numbers"] = max(invented.total(), lost.total())
    return counts
