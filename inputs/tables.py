"""Streams JSONL, CSV and plain lines as people save them. A row that cannot be read comes out as its error."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from vlm.core.errors import InputError, summary

Record = tuple[int, dict[str, Any] | InputError]  # the line that it starts on, and its fields by lower-case name
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 10
_MAIN_COLUMNS = {"prompt", "image", "images", "video", "messages"}
_NOT_UTF8 = "It is not UTF-8 text. Save the file as UTF-8."


def read_table(stream: Any, name: str, suffix: str) -> Iterator[Record]:
    """Yields each row and its line. With no suffix, as on stdin, the first line tells JSONL from text."""
    stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape")
    try:
        lines = enumerate(text, start=1)
        if (first := next(((number, line) for number, line in lines if line.strip()), None)) is None:
            return
        if suffix in (".csv", ".tsv"):
            yield from _read_csv(first, (line for _, line in lines), name)
            return
        is_json = suffix != ".txt" and (bool(suffix) or first[1].lstrip().startswith("{"))
        if is_json and first[1].strip().startswith("["):
            raise InputError(f"{name} is one JSON list. Write one object to a line: jq -c '.[]' {name}")
        for number, line in chain([first], lines):
            if line.strip():
                yield number, _read_line(line.rstrip("\n"), is_json)
    except UnicodeError:
        raise InputError(f"{name} is damaged {text.encoding} text. Save it as UTF-8.") from None
    finally:
        if not stream.closed:
            text.detach()  # the stream is the caller's


def _is_text(text: str) -> bool:
    return text.isascii() or not any("\udc80" <= letter <= "\udcff" for letter in text)


def _fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in pairs if value is not None}


def _read_line(line: str, is_json: bool) -> dict[str, Any] | InputError:
    if not _is_text(line):
        return InputError(_NOT_UTF8)
    if not is_json:
        return {"prompt": line}
    try:
        value = json.loads(line.removeprefix("\ufeff"))  # files joined by cat keep their marks
    except (ValueError, RecursionError) as error:
        return InputError(f"It is not one whole JSON object: {getattr(error, 'msg', 'it is nested too deeply')}.")
    return _fields(value.items()) if isinstance(value, dict) else InputError("It is not a JSON object.")


def _read_csv(first: tuple[int, str], rest: Iterator[str], name: str) -> Iterator[Record]:
    ahead = [first[1], *islice(rest, _MOST_TITLE_LINES)]
    titles = _title_lines(ahead)
    skipped, opening, rest = first[0] - 1 + titles, ahead[titles], chain(ahead[titles + 1 :], rest)
    separator = max(_SEPARATORS, key=opening.count)
    if opening.lower().startswith("sep=") and len(opening) == len("sep=,\n"):  # Excel's hint
        skipped, separator, opening = skipped + 1, opening[4], next(rest, "")
    csv.field_size_limit(2**30)  # a cell may hold a data URI
    reader = csv.reader(chain([opening], rest), delimiter=separator, strict=True, skipinitialspace=True)
    header: list[str] = []
    while True:
        line = skipped + reader.line_num + 1
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            yield (
                line,
                InputError(f"Its quotes do not match, up to line {skipped + reader.line_num}: {summary(error)}."),
            )
            continue
        if not any(map(str.strip, cells)):
            continue
        if not header:
            header = _header(cells, name)
        elif not _is_text("".join(cells)):
            yield line, InputError(_NOT_UTF8)
        elif any(map(str.strip, cells[len(header) :])):
            yield (
                line,
                InputError(f"It has {len(cells)} cells under {len(header)} columns. Quote any with '{separator}'."),
            )
        else:
            padded = zip(header, chain(cells, [""] * len(header)), strict=False)
            yield line, _fields((column, cell) for column, cell in padded if column and (cell or column != "id"))


def _title_lines(lines: list[str]) -> int:
    """Counts the lines above the header. A header names a main column, and is wider than any title."""
    widest = 0
    for number, line in enumerate(lines):
        cells = [name for cell in re.split(f"[{_SEPARATORS}]", line.lower()) if (name := cell.strip().strip('"'))]
        if line.lower().startswith("sep="):
            break
        if _MAIN_COLUMNS.intersection(cells):
            return number if len(cells) > widest else 0
        widest = max(widest, len(cells))
    return 0


def _header(cells: list[str], name: str) -> list[str]:
    header = [cell.strip().lower() for cell in cells]
    if not _is_text("".join(header)):
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.")
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise InputError(f"{name} has two columns named '{repeated[0]}'.")
    return header
