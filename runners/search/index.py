"""Reads an index, which `vlm embed` wrote, and says how a query must be embedded to match it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm.core.errors import InputError
from vlm.inputs.rows import read_records
from vlm.inputs.tables import TableOptions
from vlm.runners.generate.recipe import Recipe, difference

_OF_A_CHUNK = ("source", "pages", "heading", "text")
_FOR_TEXT = ("model", "tokenizer", "lora")
_FOR_IMAGES = ("chat_template", "prompt_format", "mm_processor_kwargs")
_ROUNDING = ("quantization", "dtype", "compute_dtype", "kv_cache_dtype")


@dataclass(frozen=True)
class Entry:
    """One row of an index."""

    fields: dict[str, Any]  # its id, and for a chunk of text, that text and where it is from
    where: str
    embedding: Any
    model: str | None
    made_with: Recipe | None  # version 1 has only the model's name


def read_index(path: Path) -> Iterator[Entry]:
    """Yields the rows that have a vector."""
    for line, fields in read_records(path, str(path), TableOptions()):
        where = f"{path}:{line}"
        if isinstance(fields, InputError):
            raise InputError(f"{where}: {fields}")
        try:
            fields |= json.loads(fields.get("more") or "{}")  # where a spreadsheet has the vector
            fields |= {"pages": json.loads(pages)} if isinstance(pages := fields.get("pages"), str) and pages else {}
            made_with = json.loads(text) if isinstance(text := fields.get("made_with"), str) else text  # as in Parquet
        except (ValueError, TypeError):
            raise InputError(f"{where}: Its column 'more' or 'made_with' is not a JSON object.") from None
        if "embedding" in fields and fields["embedding"] is not None:
            own = {name: fields[name] for name in _OF_A_CHUNK if fields.get("text") and name in fields}
            yield Entry(
                {"id": str(fields.get("id", line))} | own, where, fields["embedding"], fields.get("model"), made_with
            )
        elif not fields.get("error"):
            raise InputError(f"{where} has no embedding. An index is the output of vlm embed.")


def query_recipe(recipe: Recipe, has_image: bool) -> Recipe:
    """Returns the settings that a query's vector depends on, apart from rounding."""
    return {name: recipe[name] for name in (*_FOR_TEXT, *(_FOR_IMAGES if has_image else ())) if name in recipe}


def engine_keywords(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings of an engine like the one that made an index. None of them lets a model run its code."""
    names = {name: recipe[name]["name"] for name in _FOR_TEXT if name in recipe}
    given = {name: recipe[name] for name in ("revision", *_FOR_IMAGES, *_ROUNDING) if name in recipe}
    return names | given | ({"quantization": "fp8"} if given.get("quantization") == "checkpoint" else {})


def unlike(entry: Entry, first: Entry) -> str | None:
    if not (entry.made_with and first.made_with):
        return difference({"model": first.model}, {"model": entry.model})
    ours, theirs = (
        query_recipe(each, False) | {"pooling": each.get("pooling")} for each in (first.made_with, entry.made_with)
    )
    return difference(ours, theirs)
