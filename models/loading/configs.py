"""Reads a model's JSON files into typed configs, for the native families."""

from typing import Any, TypeVar

import msgspec

Config = TypeVar("Config")


class Unsupported(Exception):
    """The model's files ask for something that its native family does not do, so transformers must run it."""


def read(kind: type[Config], stored: Any) -> Config:
    """Reads the keys that `kind` declares. It ignores the others, as transformers does."""
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise Unsupported(f"its config is unusual ({error})") from None
