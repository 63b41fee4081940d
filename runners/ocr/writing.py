"""A document's answers as one Markdown, HTML, JSON or text file."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape, unescape
from typing import Any

from vlm.core.errors import summary
from vlm.runners.generate.notes import Result
from vlm.runners.ocr.doctags import DocTagsPage

ENDINGS = {"markdown": ".md", "html": ".html", "json": ".json", "text": ".txt"}
_CUT_SHORT = {"length": "it reached max_tokens or the end of the context", "repetition": "the model fell into a loop"}
_FENCED = re.compile(r"\s*```(?:markdown|md)\n(.*?)(?:\n```\s*)?", re.DOTALL)
_TABLE_TAG = re.compile(
    r"&lt;(/?(?:table|thead|tbody|tr|th|td|br|sub|sup)(?: (?:colspan|rowspan|border)=(?:&quot;)?\d+(?:&quot;)?)*)&gt;"
)
_HTML_HEAD = """<!doctype html>
<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { max-width: 48rem; margin: 1rem auto; padding: 0 1rem; font: 16px/1.5 system-ui, sans-serif; }
table { border-collapse: collapse; } td, th { border: 1px solid #8888; padding: .2rem .6rem; }
section + section { border-top: 1px solid #8885; } .problem { color: #d93025; }
</style>
"""


class MarkdownPage:
    """One page's answer in Markdown, where a table may be in HTML."""

    def __init__(self, answer: str) -> None:
        self._text = (fenced[1] if (fenced := _FENCED.fullmatch(answer)) else answer).strip()

    def markdown(self) -> str:
        return self._text

    def html(self) -> str:
        """All HTML in the answer stays text, but for a table's own tags."""
        from markdown_it import MarkdownIt

        page = MarkdownIt("commonmark", {"html": False}).enable("table").render(self._text)
        return _TABLE_TAG.sub(lambda tag: f"<{unescape(tag[1])}>", page).strip()

    def text(self) -> str:
        cells = re.sub(r"</t[dh]>\s*(?=<t[dh])", "\t", self.html())
        rows = re.sub(r"\s*</tr>\s*|<br>", "\n", re.sub(r"\s*</?t(head|body)>\s*|<tr>\s*", "", cells))
        return unescape(re.sub(r"<[^>]*>", "", re.sub(r"</(p|h\d|ul|ol)>", "\n", rows))).strip()

    def blocks(self) -> None:
        return None


class TextPage(MarkdownPage):
    """One page's answer in plain text."""

    def html(self) -> str:
        return "\n".join(f"<p>{escape(part).replace(chr(10), '<br>')}</p>" for part in self._text.split("\n\n"))

    def text(self) -> str:
        return self._text


_READERS: dict[str, Callable[[str], DocTagsPage | MarkdownPage]] = {
    "doctags": DocTagsPage,
    "markdown": MarkdownPage,
    "text": TextPage,
}


@dataclass(frozen=True)
class ReadPage:
    """What the model made of a page, and what went wrong."""

    number: int
    content: DocTagsPage | MarkdownPage
    problem: str | None


def read_page(number: int, row: Result, answer_format: str) -> ReadPage:
    if row["error"]:
        return ReadPage(number, TextPage(""), f"Page {number} failed: {row['error']['message']}")
    cause = _CUT_SHORT.get(row["finish_reason"])
    problem = cause and f"Page {number} is incomplete: {cause}."
    try:
        return ReadPage(number, _READERS[answer_format](row["text"]), problem)
    except Exception as error:  # a model may write any markup at all
        return ReadPage(
            number, TextPage(row["text"]), f"Page {number} is left as the model wrote it: {summary(error)}."
        )


def write_document(name: str, pages: Sequence[ReadPage], to: str) -> str:
    if to == "json":
        return json.dumps({"source": name, "pages": list(map(_as_json, pages))}, ensure_ascii=False) + "\n"
    if to == "html":
        return f"{_HTML_HEAD}<title>{escape(name)}</title>\n{''.join(map(_as_html, pages))}"
    parts: list[str] = []
    for page in pages:
        parts.append(page.content.markdown() if to == "markdown" else page.content.text())
        if page.problem:
            parts.append(f"> **{escape(page.problem, quote=False)}**" if to == "markdown" else f"[{page.problem}]")
    return "\n\n".join(filter(None, parts)) + "\n"


def _as_json(page: ReadPage) -> dict[str, Any]:
    content = page.content
    return {"page": page.number, "markdown": content.markdown(), "blocks": content.blocks(), "error": page.problem}


def _as_html(page: ReadPage) -> str:
    problem = f'<p class="problem">{escape(page.problem)}</p>' if page.problem else ""
    return f'<section id="page-{page.number}">\n{page.content.html()}{problem}\n</section>\n'
