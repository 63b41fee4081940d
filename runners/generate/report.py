"""A job's rows as one page to look through, with the failures and the mistakes first."""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from vlm.core.errors import InputError
from vlm.runners.generate.files import has_content, replacing
from vlm.runners.generate.notes import Notes, Result
from vlm.runners.generate.output import keep_copy

_MARK = "<!doctype html><!-- vlm report -->"
_SEAL = re.compile(rb"<!-- job ([0-9a-f]{16}), sha256 ([0-9a-f]{64}) -->\n\Z")  # the page's last line
_REPORT_HEAD = """
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>vlm report</title>
<style>
:root { color-scheme: light dark; }
body { max-width: 60rem; margin: 1rem auto; padding: 0 1rem; font: 16px/1.5 system-ui, sans-serif; }
article { display: flex; gap: 1rem; padding: .75rem 0; border-top: 1px solid #8885; }
article > div:first-child:not(:only-child) { flex: none; width: 240px; max-width: 35%; }
img { width: 100%; max-height: 240px; object-fit: contain; object-position: top; }
h2 { margin: 0; font-size: .9rem; opacity: .7; overflow-wrap: anywhere; }
p { margin: .25rem 0; white-space: pre-wrap; overflow-wrap: anywhere; }
.failed .answer, .wrong .answer { color: #d93025; }
.aside { font-size: .9rem; opacity: .7; }
table { display: block; overflow-x: auto; border-collapse: collapse; }
.drawn { position: relative; display: table; } .drawn img { display: block; width: auto; max-width: 100%; }
.drawn span { position: absolute; outline: 2px solid #1a73e8; font-size: .7rem; line-height: 1.2; white-space: nowrap; }
.drawn span.marked { outline-color: #d93025; } .drawn span.faint { outline: 1px solid #1a73e866; }
.drawn b { color: #fff; background: #1a73e8; }
.drawn .marked b { background: #d93025; position: absolute; right: 100%; }
td, th { padding: .1rem .6rem; text-align: right; }
</style>
"""


class ReportFile:
    """A page that ends with its job's name and its own digest, since a job without an output has no ledger."""

    def __init__(self, path: Path, job: object, overwrite: bool) -> None:
        self._path, self._overwrite = path, overwrite
        self._job = hashlib.sha256(ascii(job).encode()).hexdigest()[:16]

    def check(self) -> bool:
        """Raises unless the file may be replaced. Says whether it is from a release that sealed no report."""
        if self._overwrite or not has_content(self._path):
            return False
        page = self._path.read_bytes()
        seal = _SEAL.search(page, max(0, len(page) - 200))
        if page.startswith(f"{_MARK}\n".encode()):
            return True
        if not page.startswith(_MARK.encode()):
            problem = "is not a report of vlm's"
        elif not seal or hashlib.sha256(page[: seal.start()]).hexdigest() != seal[2].decode():
            problem = "has been edited"
        elif seal[1].decode() != self._job:
            problem = "is another job's report"
        else:
            return False
        raise InputError(f"{self._path} {problem}. Move it away, or pick another --report.")

    def write(self, pieces: Iterable[str]) -> None:
        running = hashlib.sha256()
        with replacing(self._path) as draft, draft.open("wb") as file:
            for piece in pieces:
                running.update(encoded := piece.encode(errors="backslashreplace"))
                file.write(encoded)
            file.write(f"<!-- job {self._job}, sha256 {running.hexdigest()} -->\n".encode())
            if self.check():
                keep_copy(self._path)


def report_opening(about: list[str]) -> Iterator[str]:
    yield f"{_MARK}<!-- sealed -->{_REPORT_HEAD}<h1>vlm report</h1>"
    yield from map(_paragraph, about)


def drawn_boxes(image: str, boxes: Iterable[tuple[Sequence[float], str, bool]]) -> str:
    """Lays boxes over an image's element. Each has its edges as shares, a label, and whether it is a warning."""
    spans = []
    for (left, top, right, bottom), label, is_marked in boxes:
        place = f"left:{left:.1%};top:{top:.1%};width:{right - left:.1%};height:{bottom - top:.1%}"
        kind = "marked" if is_marked else "" if label else "faint"
        spans.append(f'<span class="{kind}" style="{place}"><b>{escape(label)}</b></span>')
    return f'<div class="drawn">{image}{"".join(spans)}</div>'


def report_page(
    about: list[str], tables: list[list[list[str]]], rows: Callable[[], Iterable[tuple[Result, Notes]]]
) -> Iterator[str]:
    """`about` has the opening paragraphs, and each table has a header."""
    yield from report_opening(about)
    for table in tables:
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


def _with_boxes(image: str, row: Result) -> str:
    boxes = []
    for found in row.get("boxes", ()):
        edges = found.get("box") or found["point"] * 2
        shares = [edge / size for edge, size in zip(edges, row["image_size"] * 2, strict=True)]
        boxes.append((shares, found["label"] or " ", False))
    return drawn_boxes(image, boxes) if boxes else image


def _article(row: Result, notes: Notes, kind: str) -> str:
    encoded = (base64.b64encode(thumbnail).decode() for thumbnail in notes.thumbnails)
    each = [f'<img alt="" src="data:image/jpeg;base64,{image}">' for image in encoded]
    images = "".join([*each[:-1], *(_with_boxes(last, row) for last in each[-1:])])
    ending = "" if row["finish_reason"] in ("stop", "error") else f" (ended by {row['finish_reason']})"
    parts = [_paragraph(notes.prompt, "aside")] if notes.prompt else []
    for answer in () if row["error"] else row.get("choices", [row]):
        parts += [_paragraph(answer["reasoning"], "aside")] if "reasoning" in answer else []
        parts.append(_paragraph(answer["text"].strip(), "answer"))
    if row["error"]:
        parts.append(_paragraph(row["error"]["message"], "answer"))
    if "stale" in row:
        parts.append(_paragraph(f"This answer is from before its input changed. {row['stale']}", "aside"))
    if shares := row.get("probabilities"):
        best = sorted(shares, key=shares.get, reverse=True)[:5]
        parts.append(_paragraph(", ".join(f"{label} {shares[label]:.0%}" for label in best), "aside"))
    if unsure := {name: p for name, p in row.get("field_probabilities", {}).items() if p < 0.5}:
        parts.append(_paragraph("Unsure of " + ", ".join(f"{name} {p:.0%}" for name, p in unsure.items()), "aside"))
    if wrong := row.get("wrong_fields"):
        parts.append(_paragraph(f"Wrong: {', '.join(wrong)}", "answer"))
    if row.get("correct") is False:
        wanted = row["expected"]
        text = wanted if isinstance(wanted, str) else json.dumps(wanted, ensure_ascii=False, default=str)
        parts.append(_paragraph(f"Expected: {text}"))
    body = f"<div><h2>{escape(row['id'])}{ending}</h2>{''.join(parts)}</div>"
    return f'<article class="{kind}">{f"<div>{images}</div>" if images else ""}{body}</article>\n'
