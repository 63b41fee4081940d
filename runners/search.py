"""Ranks the rows of an index, which `vlm embed` wrote, by their likeness to one vector."""

import heapq
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vlm.core.errors import InputError
from vlm.inputs.rows import read_records


@dataclass(frozen=True)
class Entry:
    """One row of an index."""

    id: str
    where: str
    embedding: Any
    model: str | None


def read_index(path: Path) -> Iterator[Entry]:
    """Yields the rows that have a vector."""
    for line, fields in read_records(path, str(path)):
        where = f"{path}:{line}"
        if isinstance(fields, InputError):
            raise InputError(f"{where}: {fields}")
        try:
            fields |= json.loads(fields.get("more") or "{}")  # where a spreadsheet has the vector
        except (ValueError, TypeError):
            raise InputError(f"{where}: Its column 'more' is not a JSON object.") from None
        if "embedding" in fields and fields["embedding"] is not None:
            yield Entry(str(fields.get("id", line)), where, fields["embedding"], fields.get("model"))
        elif not fields.get("error"):
            raise InputError(f"{where} has no embedding. An index is the output of vlm embed.")


def nearest(entries: Iterator[Entry], query: Any, top: int, model: str | None) -> list[tuple[str, float]]:
    """Returns the best ids with their cosines, best first. `model` is the one that the index must be of."""
    unit = query / np.linalg.norm(query)

    def scored(entry: Entry) -> tuple[str, float]:
        if entry.model != model:
            raise InputError(
                f"{entry.where} is from {entry.model}, and the first row from {model}. Embed all with one."
            )
        try:
            vector = np.asarray(entry.embedding, np.float32).reshape(len(unit))
        except (ValueError, TypeError):
            problem = f"Its embedding is not {len(unit)} numbers, as the model's are"
            raise InputError(f"{entry.where}: {problem}. Name the --model that made the index.") from None
        return entry.id, float(vector @ unit / (np.linalg.norm(vector) or 1))

    return heapq.nlargest(top, map(scored, entries), key=lambda pair: pair[1])
