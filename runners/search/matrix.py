"""An index as one matrix of unit vectors, kept beside it and mapped, so that a query is one matmul.

The file is a cache. It has a line of JSON, then the matrix, then where each row's fields start, then those fields.
"""

import json
import logging
import mmap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vlm.core.errors import InputError
from vlm.runners.generate.files import replacing
from vlm.runners.generate.recipe import Recipe
from vlm.runners.search.index import read_index, unlike

logger = logging.getLogger(__name__)

_LAYOUT = 1
_FEWEST_ROWS = 1000  # a smaller index is read as quickly as its cache


@dataclass(frozen=True)
class Matrix:
    """An index's vectors and rows, and what made them."""

    model: str | None
    made_with: Recipe | None
    vectors: Any
    starts: Any
    rows: memoryview

    def nearest(self, query: Any, top: int) -> list[dict[str, Any]]:
        """Returns the best rows, each with its cosine as `score`."""
        if len(query) != (width := self.vectors.shape[1]):
            raise InputError(
                f"The index's vectors have {width} numbers, and the model's {len(query)}. Name its own --model."
            )
        scores = self.vectors @ (query / np.linalg.norm(query)).astype(np.float32)
        least = np.partition(scores, -top)[-top] if top < len(scores) else -np.inf
        best = sorted((scores >= least).nonzero()[0].tolist(), key=lambda row: -scores[row])[:top]
        rows = (json.loads(bytes(self.rows[self.starts[row] : self.starts[row + 1]])) for row in best)
        return [
            {"id": fields["id"], "score": float(scores[row])} | fields for row, fields in zip(best, rows, strict=True)
        ]


def open_matrix(index: Path) -> Matrix:
    """Maps the index's cache, after making it if the index has changed."""
    cache, stamp = index.with_name(f"{index.name}.vlm-matrix"), _stamp(index)
    with suppress(OSError, ValueError, KeyError, TypeError), cache.open("rb") as file:
        if (header := json.loads(file.readline()))["stamp"] == stamp:
            return _mapped(header, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[file.tell() :])
    matrix = _read(index)
    if len(matrix.vectors) >= _FEWEST_ROWS and stamp and stamp == _stamp(index):
        try:
            _save(matrix, cache, stamp, index.stat().st_mode)
        except OSError as error:
            logger.warning("Cannot write %s (%s), so each search reads the whole index.", cache, error.strerror)
    return matrix


def _stamp(index: Path) -> list[int] | None:
    if not index.is_file():
        return None
    status = index.stat()
    return [_LAYOUT, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _mapped(header: dict[str, Any], body: memoryview) -> Matrix:
    count, width = header["shape"]
    vectors = np.frombuffer(body, "<f4", count * width).reshape(count, width)
    starts = np.frombuffer(body, "<i8", count + 1, vectors.nbytes)
    if len(rows := body[vectors.nbytes + starts.nbytes :]) != starts[-1]:
        raise ValueError("it is cut short")
    return Matrix(header["model"], header["made_with"], vectors, starts, rows)


def _save(matrix: Matrix, cache: Path, stamp: list[int], mode: int) -> None:
    header = json.dumps(
        {"stamp": stamp, "shape": matrix.vectors.shape, "model": matrix.model, "made_with": matrix.made_with}
    )
    with replacing(cache) as draft:
        draft.touch(mode & 0o777)  # it has the index's text
        with draft.open("wb") as file:
            file.write((header + " " * (-(len(header) + 1) % 64) + "\n").encode())
            file.writelines((matrix.vectors.data, matrix.starts.data, matrix.rows))


def _read(index: Path) -> Matrix:
    first, width, vectors, rows, starts = None, 0, bytearray(), bytearray(), [0]
    for entry in read_index(index):
        first = first or entry
        if (entry.model, entry.made_with) != (first.model, first.made_with) and (change := unlike(entry, first)):
            raise InputError(f"{entry.where} is unlike the first row, which was made with {change}. Embed all alike.")
        try:
            vector = np.asarray(entry.embedding, "<f4").reshape(width := width or len(entry.embedding))
            if not (width and np.isfinite(vector).all()):
                raise ValueError
        except (ValueError, TypeError):
            numbers = f"{width} numbers, as the first row's is" if entry is not first else "a list of numbers"
            raise InputError(f"{entry.where}: Its embedding is not {numbers}.") from None
        vectors += (vector / (np.linalg.norm(vector) or 1)).astype("<f4").tobytes()
        rows += json.dumps(entry.fields).encode()
        starts.append(len(rows))
    if not first:
        raise InputError(f"{index} has no embeddings.")
    matrix = np.frombuffer(vectors, "<f4").reshape(-1, width)
    return Matrix(first.model, first.made_with, matrix, np.array(starts, "<i8"), memoryview(rows))
