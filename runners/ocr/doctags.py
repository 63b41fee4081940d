"""Reads DocTags, the markup that granite-docling answers in, with docling-core."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

# docling-core takes whatever lies between two angle brackets for a tag, so a page's own are hidden from it.
_OPENING, _CLOSING = "\ue000", "\ue001"
_BRACKETED = re.compile(r"<[^<>]*>|[<>]")
_NUMBERED_TAG = re.compile(r"</?(loc|key|value|link|section_header_level)_\d+>")
_BLOCK = re.compile(r"<(?P<kind>\w+)>(?P<body>.*?)(?:</(?P=kind)>|$)", re.DOTALL)
_BOX = re.compile(r"<loc_(\d+)>" * 4)


@dataclass(frozen=True)
class _Block:
    kind: str
    body: str
    box: tuple[int, ...]  # left, top, right and bottom

    def shares(self, other: "_Block", axis: int) -> bool:
        """Says whether the two have some columns (axis 0) or some lines (axis 1) in common."""
        both = self.box and other.box
        return bool(both) and self.box[axis] < other.box[axis + 2] and other.box[axis] < self.box[axis + 2]


class DocTagsPage:
    """One page's answer. If it was cut short, the block that it ends in is kept as far as it goes."""

    def __init__(self, answer: str) -> None:
        from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

        text = _BRACKETED.sub(_tag_or_hidden, answer)
        text = re.sub(rf"</?doctag>|{_OPENING}/?\w*$", "", text.strip())
        blocks = [_Block(found["kind"], found["body"], _box(found["body"])) for found in _BLOCK.finditer(text)]
        if not blocks and text.strip():  # it answered in plain text
            blocks = [_Block("text", text, ())]
        tags = "".join(f"<{block.kind}>{_closed(block)}</{block.kind}>" for block in _headings_in_place(blocks))
        self._document = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([tags], None))
        for item in (
            *self._document.texts,
            *(cell for table in self._document.tables for cell in table.data.table_cells),
        ):
            item.text = item.text.replace(_OPENING, "<").replace(_CLOSING, ">")

    def markdown(self) -> str:
        return str(self._document.export_to_markdown())

    def html(self) -> str:
        page = str(self._document.export_to_html())
        return page.partition("<body>")[2].rpartition("</body>")[0].strip()

    def text(self) -> str:
        return "\n\n".join(block["text"] for block in self.blocks() if block["text"] and "page_" not in block["type"])

    def blocks(self) -> list[dict[str, Any]]:
        """Returns each block with its box, as shares of the page. Running headers and footers are among them."""
        from docling_core.types.doc.document import ContentLayer

        blocks = []
        for item, _ in self._document.iterate_items(included_content_layers=set(ContentLayer), traverse_pictures=True):
            box = [round(side, 3) for side in item.prov[0].bbox.as_tuple()] if item.prov else None
            block = {"type": item.label.value, "box": box, "text": getattr(item, "text", "")}
            if table := getattr(item, "data", None):
                block["rows"] = rows = [[cell.text for cell in row] for row in table.grid]
                block["text"] = "\n".join("\t".join(row) for row in rows)
            blocks.append(block)
        return blocks


@cache
def _tags() -> frozenset[str]:
    from docling_core.types.doc.tokens import DocumentToken

    return frozenset(DocumentToken.get_special_tokens())


def _tag_or_hidden(found: re.Match[str]) -> str:
    is_tag = found[0] in _tags() or _NUMBERED_TAG.fullmatch(found[0])
    return found[0] if is_tag else found[0].replace("<", _OPENING).replace(">", _CLOSING)


def _box(body: str) -> tuple[int, ...]:
    return tuple(map(int, found.groups())) if (found := _BOX.search(body)) else ()


def _closed(block: _Block) -> str:
    """Ends the last item of a list, or the last row of a table, if the answer did not."""
    if block.body.count("<list_item>") > block.body.count("</list_item>"):
        return block.body + "</list_item>"
    return block.body + "<nl>" if block.kind == "otsl" and not block.body.rstrip().endswith(">") else block.body


def _headings_in_place(blocks: list[_Block]) -> list[_Block]:
    """The model reads headings that stand side by side one after the other. Each is moved to its own column."""
    ordered = list(blocks)
    for before, heading in pairwise(blocks):
        is_pair = all(block.kind.startswith("section_header") for block in (before, heading))
        if is_pair and heading.shares(before, 1) and not heading.shares(before, 0):
            later = ordered[ordered.index(heading) + 1 :]
            if below := next((one for one in later if one.shares(heading, 0) and one.box[1] > heading.box[1]), None):
                ordered.remove(heading)
                ordered.insert(ordered.index(below), heading)
    return ordered
