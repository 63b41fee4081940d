"""What `--input` names, as a stream of rows: folders, globs, images, documents and tables."""

import glob
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vlm.core.errors import InputError
from vlm.inputs.documents import Page, PageChoice, pages_of
from vlm.inputs.tables import read_table

_IMAGES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".avif", ".heic", ".heif", ".jp2", ".ppm", ".qoi"}
_VIDEOS = {".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".mpg", ".mpeg", ".flv", ".ogv", ".wmv", ".3gp"}
_DOCUMENTS = {".pdf", ".tif", ".tiff"}
_TABLES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt"}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
_LOOK_AHEAD = 100


@dataclass(frozen=True)
class Row:
    """One row of a job's input, and where it came from."""

    id: str
    where: str  # for messages: the file, and the line if it has lines
    fields: dict[str, Any] | InputError  # by lower-case name
    folder: Path = Path()  # what its relative paths start from
    is_batch: bool = False  # a line of an OpenAI batch file, which is answered in that format


def read_rows(inputs: Sequence[str], pages: PageChoice) -> Iterator[Row]:
    for given in inputs:
        is_empty = True
        for row in _rows_of(given, pages):
            is_empty = False
            # Each input numbers its rows, and names its files, from its own start.
            has_own_id = isinstance(row.fields, dict) and ("custom_id" if row.is_batch else "id") in row.fields
            is_ambiguous = len(inputs) > 1 and not has_own_id and (given == "-" or Path(given).expanduser().exists())
            is_named_after_it = row.id.startswith(Path(given).name) and Path(given).is_file()
            start = Path(given).parent if is_named_after_it else Path(given)
            yield replace(row, id=(start / row.id).as_posix()) if is_ambiguous else row
        if is_empty:
            raise InputError(f"{'stdin' if given == '-' else given} holds no images, documents, pages or rows.")


def _rows_of(given: str, pages: PageChoice) -> Iterator[Row]:
    path = Path(given).expanduser()
    if given == "-":
        yield from _table_rows(sys.stdin.buffer, "stdin", "", Path())
    elif path.is_dir():
        for file in _walk(path, set()):
            yield from _file_rows(file, file.relative_to(path).as_posix(), pages)
    elif path.is_file() and path.suffix.lower() in _IMAGES | _VIDEOS | _DOCUMENTS:
        yield from _file_rows(path, path.name, pages)
    elif path.exists():
        if path.is_file() and path.suffix.lower() not in _TABLES:
            kinds = "an image, a video, a PDF, or a .jsonl, .csv, .tsv or .txt file"
            raise InputError(f"{given} is not {kinds}. Save a spreadsheet as CSV.")
        try:
            stream = path.open("rb")
        except OSError as error:
            raise InputError(f"Cannot read {given}: {error.strerror}.") from None
        with stream:
            yield from _table_rows(stream, given, path.suffix.lower(), path.parent if path.is_file() else Path())
    elif glob.escape(given) != given:
        for name in sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 (Path.glob takes no absolute pattern)
            if _is_wanted(Path(name)):
                yield from _file_rows(Path(name), Path(name).as_posix(), pages)
    else:
        raise InputError(f"There is no file or folder {given}.")


def _is_wanted(path: Path) -> bool:
    return path.suffix.lower() in _IMAGES | _VIDEOS | _DOCUMENTS and not path.name.startswith(".") and not path.is_dir()


def _walk(folder: Path, ancestors: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:  # a link that leads back up
        return
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208 (names are far smaller than paths)
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for name in names:
        if _is_wanted(path := folder / name):
            yield path
        elif path.is_dir() and not name.startswith(".") and name not in _SYSTEM_FOLDERS:
            yield from _walk(path, ancestors | {real})


def _file_rows(path: Path, name: str, choice: PageChoice) -> Iterator[Row]:
    name = name.encode(errors="backslashreplace").decode()  # a file's name need not be Unicode
    try:
        pages: list[Page] | None = pages_of(path, path.name, choice) if path.suffix.lower() in _DOCUMENTS else None
    except InputError as error:
        yield Row(name, name, error)
        return
    if pages is None:
        yield Row(name, name, {"video" if path.suffix.lower() in _VIDEOS else "image": path})
    for page in pages or ():
        yield Row(own := f"{name}#page={page.number}", own, {"image": page})


def _is_batch_line(fields: dict[str, Any], suffix: str) -> bool:
    return "body" in fields and not {"custom_id", "url"}.isdisjoint(fields) and suffix not in (".csv", ".tsv")


def _table_rows(stream: Any, name: str, suffix: str, folder: Path) -> Iterator[Row]:
    lines, opening, is_batch = iter(read_table(stream, name, suffix)), [], False
    # A damaged line is answered in the format of the last good one, or at the start, of the first.
    for line, fields in islice(lines, _LOOK_AHEAD):
        opening.append((line, fields))
        if isinstance(fields, dict):
            is_batch = _is_batch_line(fields, suffix)
            break
    for number, (line, fields) in enumerate(chain(opening, lines), start=1):
        own = None
        if isinstance(fields, dict):
            is_batch = _is_batch_line(fields, suffix)
            own = fields.get("custom_id" if is_batch else "id")
        row_id = str(number if own is None else own).encode(errors="backslashreplace").decode()
        yield Row(row_id, f"{name}:{line}", fields, folder, is_batch)
