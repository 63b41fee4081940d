"""The sampling flags that name a file."""

import json
from pathlib import Path
from typing import Any

from vlm.core.errors import InputError
from vlm.core.sampling import SamplingParams
from vlm.core.text import decode_text


def read_sampling(flags: dict[str, Any]) -> SamplingParams:
    read: dict[str, Any] = {"schema": _read_schema(flags["schema"])} if "schema" in flags else {}
    if "prediction" in flags:
        read["prediction"] = _read_text(flags["prediction"], "The prediction") or None
    return SamplingParams(**flags | read)


def _read_text(given: str, kind: str) -> str:
    try:
        return decode_text(Path(given).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"{kind} {given} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{kind} {given} {error}") from None


def _read_schema(given: str) -> Any:
    is_inline = given.lstrip().startswith("{")
    name, text = ("The schema", given) if is_inline else (f"The schema {given}", _read_text(given, "The schema"))
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply.") from None
