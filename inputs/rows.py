"""What `--input` names, as a stream of rows: folders, globs, images, documents and tables."""

import glob
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, VlmError, summary
from vlm.core.text import count
from vlm.inputs.chunks import chunks_of, is_text_document
from vlm.inputs.documents import FIGURES_ENDING, PageChoice, pages_of
from vlm.inputs.image_columns import ImageColumns, move_images
from vlm.inputs.kinds import kind_of
from vlm.inputs.parquet import read_parquet
from vlm.inputs.sheets import WORKBOOK_ENDINGS, read_workbook
from vlm.inputs.tables import Record, TableOptions, read_table

logger = logging.getLogger(__name__)

_CELLS = {".csv", ".tsv", ".parquet", *WORKBOOK_ENDINGS}
_TABLES = {".jsonl", ".ndjson", ".json", ".txt", *_CELLS}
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
    has_cells: bool = False  # it is a table's, and not a line of JSON or text
    is_wanted: bool = True  # not so a row that --pages or --limit leaves out, whose earlier answer stays in the output
    problem: InputError | None = None  # what it fails with, although its fields could be read
    added: dict[str, Any] = field(default_factory=dict)  # to its row of the output


@dataclass(frozen=True)
class Reading:
    """How a job's inputs are read. It also counts the files that a folder or a glob has, and that are not read."""

    settings: Settings
    pages: PageChoice = PageChoice()  # noqa: RUF009 (it is frozen)
    tables: TableOptions = field(default_factory=TableOptions)
    is_ours: Callable[[Path], bool] = lambda _: False  # says whether the job itself wrote a file
    per: str = "page"  # or document, or chunk. With auto, an input that has only text files is cut into chunks
    skipped: Counter[str] = field(default_factory=Counter)  # by ending
    image_columns: dict[str, dict[str | None, list[str]]] = field(default_factory=dict)  # by table and sheet

    def skipped_text(self) -> str:
        kinds = ", ".join(f"{number:,} {ending or 'with no ending'}" for ending, number in self.skipped.most_common(12))
        more = ", and others" if len(self.skipped) > 12 else ""
        wanted = "text" if self.per == "chunk" else "media"
        hint = (
            " --per chunk reads the text files." if self.per == "auto" and self.skipped.keys() & {".md", ".txt"} else ""
        )
        return f"Skipped {count(self.skipped.total(), 'file')} that vlm cannot read as {wanted}: {kinds}{more}.{hint}"


def read_rows(inputs: Sequence[str], reading: Reading) -> Iterator[Row]:
    reading.skipped.clear()
    for given in inputs:
        is_empty = True
        for row in _rows_of(given, reading):
            is_empty &= not row.is_wanted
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
        lines = read_table(sys.stdin.buffer, "stdin", "", reading.tables.encoding, reading.tables.columns)
        yield from _with_images(_table_rows(lines, "stdin", "", Path()), None, reading)
    elif path.is_dir():
        yield from _files_rows(
            lambda: ((file, file.relative_to(path).as_posix()) for file in _walk(path, set())), reading
        )
    elif path.is_file() and _is_chunked(path, reading):
        yield from _chunk_rows(path, path.name, reading)
    elif path.is_file() and not is_table(given):
        if not kind_of(path):
            kinds = "an image, a video, a PDF, a spreadsheet, or a .jsonl, .csv, .tsv, .txt or .parquet file"
            raise InputError(f"{given} is not {kinds}.")
        yield from _file_rows(path, path.name, reading)
    elif path.exists():
        folder = path.parent if path.is_file() else Path()
        rows = partial(_table_rows, name=given, suffix=path.suffix.lower(), folder=folder)
        if path.is_file() and given not in reading.image_columns:
            reading.image_columns[given] = _survey(rows(read_records(path, given, reading.tables)), given, reading)
            for column in sorted(set().union(*reading.image_columns[given].values()) - {"image", "images"}):
                logger.info(
                    "The images are in the column '%s' of %s. --image-column picks another, or none.", column, given
                )
        yield from _with_images(
            rows(read_records(path, given, reading.tables)), reading.image_columns.get(given), reading
        )
    elif glob.escape(given) != given:
        names = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
        files = (file for file in map(Path, names) if not (file.name.startswith(".") or file.is_dir()))
        yield from _files_rows([(file, file.as_posix()) for file in files].__iter__, reading)
    else:
        raise InputError(f"There is no file or folder {given}.")


def read_records(path: Path, name: str, options: TableOptions) -> Iterator[Record]:
    """Yields the rows of a table in any format."""
    try:
        stream = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    with stream:
        if (suffix := path.suffix.lower()) not in (".parquet", *WORKBOOK_ENDINGS):
            yield from read_table(stream, name, suffix, options.encoding, options.columns)
            return
        try:
            yield from read_parquet(path, name) if suffix == ".parquet" else read_workbook(path, name, options)
        except VlmError:
            raise
        except Exception as error:  # the libraries raise their own kinds on a damaged file
            kind = "Parquet file" if suffix == ".parquet" else "spreadsheet"
            raise InputError(f"Cannot read {name} as a {kind}: {summary(error)}.") from None


def _walk(folder: Path, ancestors: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:  # a link that leads back up
        return
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208 (names are far smaller than paths)
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for name in names:
        has_figures = name.endswith(FIGURES_ENDING) and any(
            (folder / name).with_suffix(e).exists() for e in (".md", ".json")
        )
        if not (name.startswith(".") or name in _SYSTEM_NAMES or has_figures):
            yield from _walk(path, ancestors | {real}) if (path := folder / name).is_dir() else [path]


def _files_rows(files: Callable[[], Iterator[tuple[Path, str]]], reading: Reading) -> Iterator[Row]:
    """Text files beside photos are usually their captions, so they are read only if they are asked for."""
    is_chunked = reading.per == "chunk" or (reading.per == "auto" and not any(kind_of(path) for path, _ in files()))
    for path, name in files():
        if not is_chunked:
            yield from _file_rows(path, name, reading)
        elif reading.is_ours(path):
            continue
        elif is_text_document(path):
            yield from _chunk_rows(path, name, reading)
        else:
            reading.skipped.update([path.suffix.lower()])


def _is_chunked(path: Path, reading: Reading) -> bool:
    """Unless chunks are asked for, a .txt file has a row on each line."""
    return (reading.per == "chunk" or (reading.per == "auto" and path.suffix.lower() != ".txt")) and is_text_document(
        path
    )


def _chunk_rows(path: Path, name: str, reading: Reading) -> Iterator[Row]:
    name = name.encode(errors="backslashreplace").decode()
    try:
        for number, chunk in enumerate(chunks_of(path, name, reading.tables.encoding), start=1):
            about = {"source": chunk.source, "pages": list(chunk.pages), "heading": chunk.heading, "text": chunk.text}
            yield Row(own := f"{name}#chunk={number}", own, {"prompt": chunk.in_context}, added=about)
    except InputError as error:
        yield Row(name, name, error)


def _file_rows(path: Path, name: str, reading: Reading) -> Iterator[Row]:
    name = name.encode(errors="backslashreplace").decode()  # a file's name need not be Unicode
    if not (kind := kind_of(path)):
        reading.skipped.update([] if reading.is_ours(path) else [Path(name).suffix.lower()])
        return
    # People sort photos into a folder for each label.
    more = {"folder": path.absolute().parent.name} if "folder" in reading.tables.columns else {}
    try:
        every_page = PageChoice(dpi=reading.pages.dpi)
        pages = pages_of(path, path.name, every_page, reading.settings) if kind == "document" else None
    except InputError as error:
        yield Row(name, name, {"image": path} | more, problem=error)
        return
    if pages is not None and reading.per == "document":
        chosen = [page for page in pages if page.number in reading.pages]
        yield Row(
            name, name, {"images": chosen} | more, problem=None if chosen else InputError("It has none of those pages.")
        )
        return
    if pages is None:
        yield Row(name, name, {"video" if kind == "video" else "image": path} | more)
    for page in pages or ():
        yield Row(
            own := f"{name}#page={page.number}", own, {"image": page} | more, is_wanted=page.number in reading.pages
        )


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
    numbers, sheets_of_ids = Counter[str | None](), dict[str, str]()
    for line, fields in chain(opening, lines):
        own, sheet = None, getattr(fields, "sheet", None)
        if isinstance(fields, dict):
            is_batch = _is_batch_line(fields, suffix)
            own = fields.get("custom_id" if is_batch else "id")
        numbers[sheet] += 1
        row_id = str(numbers[sheet] if own is None else own).encode(errors="backslashreplace").decode()
        # Each sheet counts from 1, and people's own ids often do too.
        if sheet and (sheets_of_ids.setdefault(row_id, sheet) != sheet or (own is None and len(numbers) > 1)):
            row_id = f"{sheet}/{row_id}"
        where = f"{name}[{sheet}]:{line}" if sheet else f"{name}:{line}"
        yield Row(row_id, where, fields, folder, is_batch, has_cells=suffix in _CELLS)


def _survey(rows: Iterable[Row], name: str, reading: Reading) -> dict[str | None, list[str]]:
    """Returns the columns of each sheet that hold images."""
    found: dict[str | None, ImageColumns] = {}
    for row in rows:
        if isinstance(row.fields, dict) and not row.is_batch:
            if (sheet := getattr(row.fields, "sheet", None)) not in found:
                table, options = f"{name}[{sheet}]" if sheet else name, reading.tables
                found[sheet] = ImageColumns(table, row.folder, options.image_columns, row.has_cells)
            found[sheet].learn(row.fields)
    return {sheet: columns.columns() for sheet, columns in found.items()}


def _with_images(rows: Iterator[Row], known: dict[str | None, list[str]] | None, reading: Reading) -> Iterator[Row]:
    """A pipe can be read only once, so each of its rows has to speak for itself."""
    for row in rows:
        if isinstance(row.fields, dict) and not row.is_batch:
            try:
                columns = (known or _survey([row], "the row", reading)).get(getattr(row.fields, "sheet", None), [])
                problem = move_images(row.fields, columns, reading.tables.columns, row.has_cells)
            except InputError as error:
                problem = error
            row = replace(row, problem=problem) if problem else row
        yield row
