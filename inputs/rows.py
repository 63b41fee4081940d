"""What `--input` names, as a stream of rows: folders, globs, images, documents and tables."""

import glob
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.text import count
from vlm.inputs.documents import PageChoice, pages_of
from vlm.inputs.kinds import kind_of
from vlm.inputs.sheets import SHEET_ENDINGS, read_sheet
from vlm.inputs.tables import Record, read_table

_TABLES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", *SHEET_ENDINGS}
_CELLS = {".csv", ".tsv", *SHEET_ENDINGS}
_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
_LOOK_AHEAD = 100


@dataclass(frozen=True)
class Row:
    """One row of a job's input, and where it came from."""

    id: str
    where: str  # for messages: the file, and the line if it has lines
    fields: dict[str, Any] | InputError  # by lower-case name
    folder: Path = Path()  # what its relative paths start from
    is_batch: bool = False  # a line of an OpenAI batch file, which is answered in that format


@dataclass(frozen=True)
class Reading:
    """How a job's inputs are read. It also counts the files that a folder or a glob has, and that are not read."""

    settings: Settings
    pages: PageChoice = PageChoice()  # noqa: RUF009 (it is frozen)
    encoding: str | None = None
    columns: frozenset[str] = frozenset()  # those that the prompt or --expect names, by which a header is known
    is_ours: Callable[[Path], bool] = lambda _: False  # says whether the job itself wrote a file
    skipped: Counter[str] = field(default_factory=Counter)  # by ending

    def skipped_text(self) -> str:
        kinds = ", ".join(f"{number:,} {ending or 'with no ending'}" for ending, number in self.skipped.most_common(12))
        more = ", and others" if len(self.skipped) > 12 else ""
        return f"Skipped {count(self.skipped.total(), 'file')} that vlm cannot read as media: {kinds}{more}."


def read_rows(inputs: Sequence[str], reading: Reading) -> Iterator[Row]:
    reading.skipped.clear()
    for given in inputs:
        is_empty = True
        for row in _rows_of(given, reading):
            is_empty = False
            # Each input numbers its rows, and names its files, from its own start.
            has_own_id = isinstance(row.fields, dict) and ("custom_id" if row.is_batch else "id") in row.fields
            is_ambiguous = len(inputs) > 1 and not has_own_id and (given == "-" or Path(given).expanduser().exists())
            is_named_after_it = row.id.startswith(Path(given).name) and Path(given).is_file()
            start = Path(given).parent if is_named_after_it else Path(given)
            yield replace(row, id=(start / row.id).as_posix()) if is_ambiguous else row
        if is_empty:
            skipped = f" {reading.skipped_text()}" if reading.skipped else ""
            raise InputError(
                f"{'stdin' if given == '-' else given} holds no images, documents, pages or rows.{skipped}"
            )


def is_table(given: str) -> bool:
    """Says whether an input lists its rows, which may then share images. Any other has one row for each image."""
    path = Path(given).expanduser()
    return given == "-" or (
        path.exists() and not path.is_dir() and (path.suffix.lower() in _TABLES or not path.is_file())
    )


def _rows_of(given: str, reading: Reading) -> Iterator[Row]:
    path = Path(given).expanduser()
    if given == "-":
        lines = read_table(sys.stdin.buffer, "stdin", "", reading.encoding, reading.columns)
        yield from _table_rows(lines, "stdin", "", Path())
    elif path.is_dir():
        for file in _walk(path, set()):
            yield from _file_rows(file, file.relative_to(path).as_posix(), reading)
    elif path.is_file() and not is_table(given):
        if not kind_of(path):
            kinds = "an image, a video, a PDF, a spreadsheet, or a .jsonl, .csv, .tsv, .txt or .parquet file"
            raise InputError(f"{given} is not {kinds}.")
        yield from _file_rows(path, path.name, reading)
    elif path.exists():
        lines = read_records(path, given, reading.encoding, reading.columns)
        yield from _table_rows(lines, given, path.suffix.lower(), path.parent if path.is_file() else Path())
    elif glob.escape(given) != given:
        for name in sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 (Path.glob takes no absolute pattern)
            if not (Path(name).name.startswith(".") or Path(name).is_dir()):
                yield from _file_rows(Path(name), Path(name).as_posix(), reading)
    else:
        raise InputError(f"There is no file or folder {given}.")


def read_records(
    path: Path, name: str, encoding: str | None = None, columns: frozenset[str] = frozenset()
) -> Iterator[Record]:
    """Yields the rows of a table in any format."""
    try:
        stream = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    with stream:
        if (suffix := path.suffix.lower()) in SHEET_ENDINGS:
            yield from read_sheet(path, name, columns)
        else:
            yield from read_table(stream, name, suffix, encoding, columns)


def _walk(folder: Path, ancestors: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:  # a link that leads back up
        return
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208 (names are far smaller than paths)
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for name in names:
        if not (name.startswith(".") or name in _SYSTEM_NAMES):
            yield from _walk(path, ancestors | {real}) if (path := folder / name).is_dir() else [path]


def _file_rows(path: Path, name: str, reading: Reading) -> Iterator[Row]:
    name = name.encode(errors="backslashreplace").decode()  # a file's name need not be Unicode
    if not (kind := kind_of(path)):
        reading.skipped.update([] if reading.is_ours(path) else [Path(name).suffix.lower()])
        return
    try:
        pages = pages_of(path, path.name, reading.pages, reading.settings) if kind == "document" else None
    except InputError as error:
        yield Row(name, name, error)
        return
    # People sort photos into a folder for each label.
    more = {"folder": path.absolute().parent.name} if "folder" in reading.columns else {}
    if pages is None:
        yield Row(name, name, {"video" if kind == "video" else "image": path} | more)
    for page in pages or ():
        yield Row(own := f"{name}#page={page.number}", own, {"image": page} | more)


def _is_batch_line(fields: dict[str, Any], suffix: str) -> bool:
    return "body" in fields and not {"custom_id", "url"}.isdisjoint(fields) and suffix not in _CELLS


def _table_rows(lines: Iterator[Record], name: str, suffix: str, folder: Path) -> Iterator[Row]:
    opening, is_batch = [], False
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
