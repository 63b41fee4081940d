"""Result rows as JSONL, CSV, Excel and Parquet files."""

import base64
import csv
import io
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vlm.core.errors import VlmError
from vlm.core.text import count
from vlm.inputs.cells import Shown, disarmed
from vlm.inputs.image_columns import is_embedded_image
from vlm.runners.generate.notes import Result

logger = logging.getLogger(__name__)

Rows = Callable[[], Iterable[Result]]  # a table takes two passes: one for its columns, one for its cells
_COLUMNS = ("id", "text", "finish_reason", "error", "prompt_tokens", "completion_tokens", "cached_tokens", "more")
_OWN_COLUMNS = ("item", "reasoning", "expected", "correct", "wrong_fields", "boxes", "source", "pages", "heading")
_VECTOR_COLUMNS = ("embedding", "model", "made_with")  # in Parquet, which can hold a vector
_SPREAD = ("json", "probabilities", "field_probabilities", "input")  # each of their fields gets a column
_EXCEL_ROWS, _EXCEL_LETTERS = 2**20 - 1, 2**15 - 1
_ROWS_IN_A_GROUP = 100


def public_row(row: Result) -> Result:
    """Returns the row as it is written. A batch file's line is answered in its own format."""
    if "batch" in row:
        return dict(row["batch"])
    return row | {name: _for_json(row[name]) for name in ("input", "expected") if name in row}


def item_rows(row: Result, name: str | None) -> list[Result]:
    """Returns a row for each item of the answer's list of this name. One with no items stays, as a row without any."""
    answer = row.get("json")
    items = answer.get(name) if isinstance(answer, dict) else answer if name == "." else None
    if not name or not isinstance(items, list):
        return [row]
    others = {key: value for key, value in answer.items() if key != name} if isinstance(answer, dict) else {}
    start, shown, rows = ("", "item", []) if name == "." else (f"{name}.", name, [])
    for index, item in enumerate(items):
        known, own = row.get("field_probabilities", {}).items(), re.compile(rf"{re.escape(start)}{index}(?=\.|$)")
        kept = {
            own.sub(lambda _: shown, path, 1): p for path, p in known if own.match(path) or not path.startswith(start)
        }
        rows.append(
            row | {"item": index + 1, "json": others | {shown: item}} | ({"field_probabilities": kept} if kept else {})
        )
    return rows or [row | {"item": None, "json": others}]


def _for_json(value: Any) -> Any:
    """Returns an input's value as JSON can hold it. An embedded image leaves only its name."""
    if is_embedded_image(value):
        return value.get("path")
    if isinstance(value, dict):
        return {str(name): _for_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if isinstance(value, str | int | float | None) else str(value)


def _as_text(value: Any) -> str:
    return value if isinstance(value := _for_json(value), str) else json.dumps(value, ensure_ascii=False)


def _cells(row: Result, own: tuple[str, ...] = _OWN_COLUMNS) -> dict[tuple[str, ...], Any]:
    """Returns a row's cells, each by its path in the row."""
    usual = row | row["usage"] | {"text": (row.get("text") or "").lstrip()}
    more = {name: value for name, value in row.items() if name not in (*_COLUMNS, "usage", *own, *_SPREAD)}
    usual |= {"error": (row["error"] or {}).get("message"), "more": _as_text(more) if more else None}
    cells: dict[tuple[str, ...], Any] = {(name,): usual.get(name) for name in _COLUMNS}
    for name in _SPREAD[:-1]:
        cells |= dict(_spread((name,), row.get(name)))
    cells |= {(name,): row[name] for name in own if name in row}
    return cells | {("input", name): value for name, value in row.get("input", {}).items()}


def _spread(path: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _spread((*path, name), item)
    elif len(path) > 1:
        yield path, value


def _names(paths: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Names the columns. A field of the answer or the input goes by its own name, unless that is taken."""
    groups = {"json": 1, "probabilities": 2, "input": 4, "field_probabilities": 5}
    ordered = sorted(paths, key=lambda path: groups.get(path[0], 0 if path[0] in _COLUMNS else 3))
    names, taken = {}, {path[0] for path in ordered if len(path) == 1}
    for path in ordered:
        short = ".".join(path[1:])
        is_free = path[0] in ("json", "input") and short.lower() not in taken
        names[path] = short if is_free else ".".join(path)
        taken.add(names[path].lower())
    return names


def _columns(rows: Rows) -> dict[tuple[str, ...], str]:
    usual = ((name,) for name in _COLUMNS)
    return _names(dict.fromkeys(chain(usual, (path for row in rows() for path in _cells(row)))))


def _simple(value: Any) -> Any:
    value = _for_json(value)
    return _as_text(value) if isinstance(value, dict | list) else value


def _jsonl_line(row: Result) -> str:
    return json.dumps(public_row(row), ensure_ascii=False) + "\n"


def _csv_line(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(disarmed(cell) if isinstance(cell, str) else cell for cell in map(_simple, cells))
    return line.getvalue()


def _usual_csv_line(row: Result) -> str:
    return _csv_line(islice(_cells(row).values(), len(_COLUMNS)))


def open_text(path: Path, mode: str) -> Any:
    return path.open(mode, encoding="utf-8", errors="backslashreplace", newline="")


def _write_jsonl(path: Path, rows: Rows) -> None:
    with open_text(path, "w") as file:
        file.writelines(map(_jsonl_line, rows()))


def _write_csv(path: Path, rows: Rows) -> None:
    columns = _columns(rows)
    with open_text(path, "w") as file:
        file.write("\ufeff" + _csv_line(columns.values()))  # Excel reads UTF-8 only after this mark
        file.writelines(_csv_line(map(_cells(row).get, columns)) for row in rows())


def _whole(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _write_excel(path: Path, rows: Rows) -> None:
    import xlsxwriter

    columns, cut = _columns(rows), 0
    with path.open("wb") as file, xlsxwriter.Workbook(file, {"constant_memory": True}) as book:
        sheet, bold = book.add_worksheet("results"), book.add_format({"bold": True})
        style = cache(lambda code: book.add_format({"num_format": code}))
        sheet.freeze_panes(1, 1)
        sheet.set_column(0, 1, 40)
        for column, name in enumerate(columns.values()):
            sheet.write_string(0, column, _whole(name), bold)
        for number, row in enumerate(rows(), start=1):
            if number > _EXCEL_ROWS:
                raise VlmError(f"A sheet holds {_EXCEL_ROWS:,} rows. Write .csv or .parquet.")
            for column, cell in enumerate(map(_simple, map(_cells(row).get, columns))):
                if isinstance(cell, Shown) and cell.code and cell.is_amount:
                    sheet.write_number(number, column, cell.value, style(cell.code))
                elif isinstance(cell, str) or (isinstance(cell, int) and abs(cell) >= 10**15):  # never a formula
                    cut += len(str(cell)) > _EXCEL_LETTERS
                    sheet.write_string(number, column, _whole(str(cell))[:_EXCEL_LETTERS])
                else:
                    sheet.write(number, column, cell)
    if cut:
        logger.warning(
            "%s had to be cut to Excel's %d characters. Other formats keep all.", count(cut, "cell"), _EXCEL_LETTERS
        )


def _amount(value: Any) -> Any:
    return value.value if isinstance(value, Shown) and value.is_amount else value


def _kind(value: Any) -> str:
    value = _amount(value)
    if is_embedded_image(value) or isinstance(value, Path):
        return "image"
    if isinstance(value, list) and value and all(map(is_embedded_image, value)):
        return "images"
    is_plain = isinstance(value, float | bytes) or (isinstance(value, int) and abs(value) < 2**63)
    return type(value).__name__ if is_plain else "str"


def _for_parquet(value: Any, kind: str) -> Any:
    if value is None:
        return None
    if kind == "image" and isinstance(value, Path):
        return {"bytes": value.read_bytes(), "path": _whole(value.name)}
    if kind == "str":
        return _whole(_as_text(value))
    return float(_amount(value)) if kind == "float" else _amount(value)


def _write_parquet(path: Path, rows: Rows) -> None:
    import pyarrow as arrow
    from pyarrow import parquet

    own = (*_OWN_COLUMNS, *_VECTOR_COLUMNS)
    seen: dict[tuple[str, ...], set[str]] = {(name,): set() for name in _COLUMNS}
    for row in rows():
        for column, value in _cells(row, own).items():
            seen.setdefault(column, set()).update(() if value is None else [_kind(value)])
    kinds = {c: "float" if one == {"int", "float"} else min(one) if len(one) == 1 else "str" for c, one in seen.items()}
    kinds |= {("embedding",): "vector"} if ("embedding",) in kinds else {}
    image, names = arrow.struct({"bytes": arrow.binary(), "path": arrow.string()}), _names(kinds)
    types = {"bool": arrow.bool_(), "int": arrow.int64(), "float": arrow.float64(), "str": arrow.string()}
    types |= {
        "bytes": arrow.binary(),
        "image": image,
        "images": arrow.list_(image),
        "vector": arrow.list_(arrow.float32()),
    }
    # This is how Hugging Face datasets know a column for images.
    marks = {"image": {"_type": "Image"}, "images": [{"_type": "Image"}]}
    features = {names[column]: marks[kind] for column, kind in kinds.items() if kind in marks}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    schema, left = arrow.schema({_whole(name): types[kinds[c]] for c, name in names.items()}, metadata), iter(rows())
    with parquet.ParquetWriter(path, schema) as writer:
        while group := [_cells(row, own) for row in islice(left, _ROWS_IN_A_GROUP)]:
            arrays = [[_for_parquet(cells.get(column), kinds[column]) for cells in group] for column in names]
            writer.write_table(arrow.table(arrays, schema=schema))


@dataclass(frozen=True)
class Format:
    """How an output file is written whole, and how a row is added to it while the job runs, if one can be."""

    write: Callable[[Path, Rows], None]
    line: Callable[[Result], str] | None = None


FORMATS = {
    ".jsonl": Format(_write_jsonl, _jsonl_line),
    ".ndjson": Format(_write_jsonl, _jsonl_line),
    ".csv": Format(_write_csv, _usual_csv_line),
    ".xlsx": Format(_write_excel),
    ".parquet": Format(_write_parquet),
}
