"""A document that has been read, as Markdown, HTML, JSON or text."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import msgspec

from vlm.inputs.ink import Pose
from vlm.runners.ocr.blocks import FURNITURE, PICTURES, Block, ReadPage
from vlm.runners.ocr.joining import PAGE_START, joined
from vlm.runners.ocr.markup import as_html, as_markdown, as_text, comment, plain_text

ENDINGS = {"markdown": ".md", "html": ".html", "json": ".json", "text": ".txt"}
Figures = Callable[[Block], str | None]  # gives the address of a picture

_ITEMS = ("list_item", "checkbox_selected", "checkbox_unselected")
_HTML_HEAD = """<!doctype html>
<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { max-width: 48rem; margin: 1rem auto; padding: 0 1rem; font: 16px/1.5 system-ui, sans-serif; }
table { border-collapse: collapse; } td, th { border: 1px solid #8888; padding: .2rem .6rem; } img { max-width: 100%; }
ul, ol { margin: 0; } section + section { border-top: 1px solid #8885; } .problem, .doubt { color: #d93025; }
</style>
"""


def _no_figures(_: Block) -> None:
    return None


def markdown_of(blocks: Sequence[Block], figures: Figures = _no_figures) -> str:
    """Page starts and doubts are comments, which a viewer does not show."""
    parts, depth = list[str](), -1
    for before, block in zip([None, *blocks], blocks, strict=False):
        # An item can be only one level deeper than the one before it.
        depth = min(block.level, depth + 1) if block.type in _ITEMS else -1
        block = msgspec.structs.replace(block, level=depth) if block.type in _ITEMS and block.level != depth else block
        text = comment(f"page {block.text}") if block.type == "page" else as_markdown(block, figures(block))
        if before and before.type == "key" and block.type == "value" and before.text and not before.doubts:
            parts[-1] += f" {text}"
        elif before and before.type in _ITEMS and block.type in _ITEMS and not before.doubts:
            parts[-1] += f"\n{text}"
        else:
            parts.append(text)
        parts += [comment(f"doubt: {doubt.message}") for doubt in block.doubts]
    return PAGE_START.sub(lambda found: comment(f"page {found[1]}"), "\n\n".join(filter(None, parts)))


def body_of(page: ReadPage) -> list[Block]:
    return [block for block in page.blocks if block.type not in FURNITURE]


def html_of(block: Block, figure: str | None = None) -> str:
    return as_html(block, figure) + "".join(f'<p class="doubt">{escape(doubt.message)}</p>' for doubt in block.doubts)


@dataclass(frozen=True)
class OcrResult:
    """A document's pages, as they have been read."""

    source: str
    read: Sequence[ReadPage]
    figures: Figures = _no_figures

    @property
    def pages(self) -> list[dict[str, Any]]:
        """Each page as the JSON has it."""
        return [self._page(page) for page in self.read]

    def markdown(self) -> str:
        """A blank document has no page markers either, so that a script finds it empty."""
        blocks = list(joined(self.read))
        return markdown_of(blocks if any(block.type != "page" for block in blocks) else [], self.figures) + "\n"

    def text(self) -> str:
        def shown(block: Block) -> str:
            text = as_text(block) or ("[Figure]" if block.type in PICTURES else "")
            return {"page": "", "problem": f"[{text}]"}.get(block.type, text)

        return "\n\n".join(filter(None, map(shown, joined(self.read)))) + "\n"

    def html(self) -> str:
        return f"{_HTML_HEAD}<title>{escape(self.source)}</title>\n{''.join(map(self._section, self.read))}"

    def json(self) -> str:
        return json.dumps({"source": self.source, "pages": self.pages}, ensure_ascii=False) + "\n"

    def _section(self, page: ReadPage) -> str:
        blocks = "\n".join(html_of(block, self.figures(block)) for block in body_of(page))
        problem = f'<p class="problem">{escape(page.problem)}</p>' if page.problem else ""
        return f'<section id="page-{page.number}">\n{blocks}{problem}\n</section>\n'

    def _page(self, page: ReadPage) -> dict[str, Any]:
        blocks = [self._block(page, block) for block in page.blocks]
        about = {"size": list(page.size) if any(page.size) else None, "rotation": page.turn + page.skew}
        markdown = markdown_of(body_of(page), self.figures)
        return {"page": page.number, "markdown": markdown, "blocks": blocks, "error": page.problem} | about

    def _block(self, page: ReadPage, block: Block) -> dict[str, Any]:
        box = block.box and Pose(page.turn, page.skew).backward(block.box, page.size)
        text = (
            as_text(block) if block.cells or block.type in ("code", "formula", "list_item") else plain_text(block.text)
        )
        fields: dict[str, Any] = {"type": block.type, "box": box and [round(edge, 3) for edge in box], "text": text}
        fields |= {"rows": [list(map(plain_text, row)) for row in block.grid()]} if block.cells else {}
        fields |= {"image": figure} if (figure := self.figures(block)) else {}
        checks = {"confidence": block.confidence, "doubts": block.doubts, "repairs": block.repairs}
        return fields | dict(msgspec.to_builtins(checks))
