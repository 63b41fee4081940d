"""A job's rows as one page to look through, with the failures and the mistakes first."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from html import escape

from vlm.runners.generate.notes import Notes, Result

REPORT_MARK = "<!doctype html><!-- vlm report -->"
_REPORT_HEAD = """
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>vlm report</title>
<style>
:root { color-scheme: light dark; }
body { max-width: 60rem; margin: 1rem auto; padding: 0 1rem; font: 16px/1.5 system-ui, sans-serif; }
article { display: flex; gap: 1rem; padding: .75rem 0; border-top: 1px solid #8885; content-visibility: auto; }
article > div:first-child:not(:only-child) { flex: none; width: 240px; max-width: 35%; }
img { width: 100%; max-height: 240px; object-fit: contain; object-position: top; }
h2 { margin: 0; font-size: .9rem; opacity: .7; overflow-wrap: anywhere; }
p { margin: .25rem 0; white-space: pre-wrap; overflow-wrap: anywhere; }
.failed .answer, .wrong .answer { color: #d93025; }
.aside { font-size: .9rem; opacity: .7; }
table { display: block; overflow-x: auto; border-collapse: collapse; }
td, th { padding: .1rem .6rem; text-align: right; }
</style>
"""


def report_page(
    about: list[str], table: list[list[str]], rows: Callable[[], Iterable[tuple[Result, Notes]]]
) -> Iterator[str]:
    """`about` has the opening paragraphs, and `table` any figures, under a header."""
    yield f"{REPORT_MARK}{_REPORT_HEAD}<h1>vlm report</h1>"
    yield from map(_paragraph, about)
    if table:
        tags = ["th", *["td"] * (len(table) - 1)]
        lines = ("".join(f"<{tag}>{escape(c)}</{tag}>" for c in row) for tag, row in zip(tags, table, strict=True))
        yield f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"
    for kind in ("failed", "wrong", "fine"):
        shown = ((notes.on(row), notes) for row, notes in rows())
        yield from (_article(row, notes, kind) for row, notes in shown if _kind(row) == kind)


def _kind(row: Result) -> str:
    return "failed" if row["error"] else "wrong" if row.get("correct") is False else "fine"


def _paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{escape(text)}</p>' if style else f"<p>{escape(text)}</p>"


def _article(row: Result, notes: Notes, kind: str) -> str:
    encoded = (base64.b64encode(thumbnail).decode() for thumbnail in notes.thumbnails)
    images = "".join(f'<img alt="" src="data:image/jpeg;base64,{image}">' for image in encoded)
    ending = "" if row["finish_reason"] in ("stop", "error") else f" (ended by {row['finish_reason']})"
    parts = [_paragraph(notes.prompt, "aside")] if notes.prompt else []
    for answer in () if row["error"] else row.get("choices", [row]):
        parts += [_paragraph(answer["reasoning"], "aside")] if "reasoning" in answer else []
        parts.append(_paragraph(answer["text"].strip(), "answer"))
    if row["error"]:
        parts.append(_paragraph(row["error"]["message"], "answer"))
    if shares := row.get("probabilities"):
        best = sorted(shares, key=shares.get, reverse=True)[:5]
        parts.append(_paragraph(", ".join(f"{label} {shares[label]:.0%}" for label in best), "aside"))
    if row.get("correct") is False:
        wanted = row["expected"]
        text = wanted if isinstance(wanted, str) else json.dumps(wanted, ensure_ascii=False, default=str)
        parts.append(_paragraph(f"Expected: {text}"))
    body = f"<div><h2>{escape(row['id'])}{ending}</h2>{''.join(parts)}</div>"
    return f'<article class="{kind}">{f"<div>{images}</div>" if images else ""}{body}</article>\n'
