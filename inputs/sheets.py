"""Streams the rows of spreadsheets and Parquet files. An embedded image is a mapping with `bytes` and `path`."""

import json
import logging
import zipfile
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vlm.core.errors import InputError, summary
from vlm.core.extras import require_extra
from vlm.inputs.tables import Fields, Record, read_header, title_lines

logger = logging.getLogger(__name__)

SHEET_ENDINGS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".parquet")
_MOST_TITLE_ROWS = 10
_ROWS_AT_ONCE = 16  # each may hold an image
_TEXT_COLUMNS = ("prompt", "image", "images", "video")


def read_sheet(path: Path, name: str, columns: frozenset[str] = frozenset()) -> Iterator[Record]:
    """Yields each row and its number. `columns` are names that a spreadsheet's header is known by."""
    is_parquet = path.suffix.lower() == ".parquet"
    if is_parquet:
        require_extra("parquet", "Reading Parquet")
    try:
        yield from _read_parquet(path, name) if is_parquet else _read_workbook(path, name, columns)
    except InputError:
        raise
    except Exception as error:  # both libraries raise their own kinds on a damaged file
        kind = "Parquet file" if is_parquet else "spreadsheet"
        raise InputError(f"Cannot read {name} as a {kind}: {summary(error)}.") from None


def is_embedded_image(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _read_workbook(path: Path, name: str, columns: frozenset[str]) -> Iterator[Record]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with CalamineWorkbook.from_path(path) as book:
        shown = (about.name for about in book.sheets_metadata if about.visible == SheetVisibleEnum.Visible)
        filled = [sheet for sheet in map(book.get_sheet_by_name, shown) if sheet.height]
    if len(filled) > 1:
        _warn_once(f"Only the sheet '{filled[0].name}' of {name} is read, and not '{filled[1].name}'.")
    if zipfile.is_zipfile(path) and _has_pictures(path):
        _warn_once(f"The pictures in {name} are not read. Name each row's file in a column called image.")
    rows = ([_cell(cell) for cell in row] for sheet in filled[:1] for row in sheet.to_python(skip_empty_area=False))
    opening = list(islice(rows, _MOST_TITLE_ROWS + 1))
    titles, header = title_lines(["\t".join(map(str, row)) for row in opening], columns), list[str]()
    for number, row in enumerate(chain(opening[titles:], rows), start=titles + 1):
        if not any(str(cell).strip() for cell in row):
            continue
        if header:
            cells = ((column, cell) for column, cell in zip(header, row, strict=True) if column)
            yield number, Fields((name, str(cell) if name.lower() in _TEXT_COLUMNS else cell) for name, cell in cells)
        else:
            header = read_header(list(map(str, row)), name)


def _has_pictures(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(member.startswith(("xl/media/", "Pictures/")) for member in archive.namelist())


def _cell(value: object) -> object:
    """Returns a cell as JSON could hold it. A spreadsheet stores every number as a float."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value if isinstance(value, str | int | float) else str(value)


def _read_parquet(path: Path, name: str) -> Iterator[Record]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        read_header(file.schema_arrow.names, name)
        named = _label_names(file.schema_arrow.metadata or {})
        rows = (row for batch in file.iter_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            fields = Fields((column, named[column](cell) if column in named else cell) for column, cell in row.items())
            if "image" not in fields and "images" not in fields:  # datasets give that column many names
                fields["images"] = [fields.pop(column) for column in list(fields) if is_embedded_image(fields[column])]
            yield number, fields


def _label_names(metadata: dict[bytes, bytes]) -> dict[str, Callable[[Any], Any]]:
    """Hugging Face datasets store a class as a number, and its names in the file's metadata. -1 is no class."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    classes = {column: own for column, own in features.items() if isinstance(own, dict) and "names" in own}
    return {column: dict(enumerate(own["names"])).get for column, own in classes.items()}
