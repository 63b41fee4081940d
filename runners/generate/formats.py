"""Result rows as JSONL, as CSV, and as a page to look through."""

import base64
import csv
import io
import json
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

Result = dict[str, Any]
_COLUMNS = ("id", "text", "finish_reason", "error", "prompt_tokens", "completion_tokens", "cached_tokens", "more")
CSV_HEADER = "\ufeff" + ",".join(_COLUMNS) + "\r\n"  # Excel reads UTF-8 only after this mark
REPORT_MARK = "<!doctype html><!-- vlm report -->"
_REPORT_HEAD = """
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>vlm report</title>
<style>
:root { color-scheme: light dark; }
body { max-width: 60rem; margin: 1rem auto; padding: 0 1rem; font: 16px/1.5 system-ui, sans-serif; }
article { display: flex; gap: 1rem; padding: .75rem 0; border-top: 1px solid #8885; content-visibility: auto; }
img { flex: none; width: 240px; max-width: 35%; max-height: 240px; object-fit: contain; object-position: top; }
h2 { margin: 0; font-size: .9rem; opacity: .7; overflow-wrap: anywhere; }
p { margin: .25rem 0; white-space: pre-wrap; overflow-wrap: anywhere; }
.failed p { color: #d93025; }
</style>
"""


def public_row(row: Result) -> Result:
    """Returns the row as it is written. A batch file's line is answered in its own format."""
    return dict(row.get("batch", row))


def as_jsonl(row: Result) -> str:
    return json.dumps(public_row(row), ensure_ascii=False) + "\n"


def as_csv(row: Result) -> str:
    cells = (
        row | row["usage"] | {"text": (row.get("text") or "").lstrip(), "error": (row["error"] or {}).get("message")}
    )
    more = {name: value for name, value in row.items() if name not in (*_COLUMNS, "usage", "json")}
    cells["more"] = json.dumps(more, ensure_ascii=False) if more else None
    line = io.StringIO()
    csv.writer(line).writerow(_inert(cells.get(column)) for column in _COLUMNS)
    return line.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def report_page(summary: str, rows: Iterable[tuple[Result, bytes | None]]) -> Iterator[str]:
    yield f"{REPORT_MARK}{_REPORT_HEAD}<h1>vlm report</h1><p>{escape(summary)}</p>\n"
    for row, thumbnail in rows:
        image = f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(thumbnail).decode()}">' if thumbnail else ""
        ending = "" if row["finish_reason"] in ("stop", "error") else f" (ended by {row['finish_reason']})"
        text = row["error"]["message"] if row["error"] else row["text"].strip()
        opening = '<article class="failed">' if row["error"] else "<article>"
        yield f"{opening}{image}<div><h2>{escape(row['id'])}{ending}</h2><p>{escape(text)}</p></div></article>\n"
