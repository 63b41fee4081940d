"""The types of option values. Each reads text from a flag or the environment, and typed values from YAML or Python.

They are pydantic's core schemas. Its models take longer to import than `--help` may take.
"""

import json
import math
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pydantic_core import CoreSchema, SchemaValidator
from pydantic_core import core_schema as schema

# 4G is 4GiB, as in Docker and vLLM. pydantic's ByteSize would read it as 4GB.
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True, eq=False)
class ValueType:
    """A schema, with the words that describe it in help and in errors."""

    metavar: str
    expected: str
    schema: CoreSchema
    repeatable: bool = False

    @classmethod
    def of_function(cls, metavar: str, expected: str, convert: Callable[[Any], Any], repeatable: bool = False) -> Self:
        """Makes a type from a function that converts a value, or raises a ValueError."""
        return cls(metavar, expected, schema.no_info_plain_validator_function(convert), repeatable)

    @cached_property
    def _validator(self) -> SchemaValidator:
        return SchemaValidator(self.schema)

    def parse(self, value: object) -> Any:
        """Returns the typed value, or raises a ValueError that ends a sentence."""
        try:
            return self._validator.validate_python(value)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise ValueError(f"must be {self.expected}, not {reprlib.repr(value)}") from None


def _after(prepare: Callable[[Any], Any], rule: CoreSchema) -> CoreSchema:
    return schema.no_info_before_validator_function(prepare, rule)


def _numeric(rule: CoreSchema) -> CoreSchema:
    """Refuses true and false, which pydantic would read as 1 and 0."""
    return _after(lambda value: None if isinstance(value, bool) else value, rule)


def _quantity(units: Mapping[str, int], kind: Callable[[float], float]) -> CoreSchema:
    def read(value: object) -> float:
        if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", str(value).strip().lower())):
            raise ValueError
        return kind(float(match[1]) * units[match[2]])

    return schema.no_info_plain_validator_function(read)


def _object(keys: CoreSchema | None = None, values: CoreSchema | None = None) -> CoreSchema:
    return _after(
        lambda value: json.loads(value) if isinstance(value, str) else value, schema.dict_schema(keys, values)
    )


def _items(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset | range) else [value]


def _comma_separated(value: object) -> list[Any]:
    return [word for item in _items(value) for word in (item.split(",") if isinstance(item, str) else [item])]


def _json_schema(value: Any) -> str:
    own = value.model_json_schema() if hasattr(value, "model_json_schema") else MAPPING.parse(value)  # a pydantic model
    return json.dumps(own, allow_nan=False)


def _text(value: object) -> str:
    """Checks text here, since pydantic refuses the lone surrogates of a file name that is not UTF-8."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (isinstance(text, str) and text):
        raise ValueError
    return text


def _named_paths(value: object) -> tuple[str, ...]:
    """Reads a mapping, or a list of NAME=PATH or of vLLM's objects with a name and a path."""
    paths: dict[str, str] = {}
    for item in [{"name": k, "path": v} for k, v in value.items()] if isinstance(value, Mapping) else _items(value):
        own = MAPPING.parse(item) if str(item).lstrip().startswith("{") else None
        name, path = map(_text, (own["name"], own["path"]) if own else _text(item).split("=", 1))
        if "=" in name or paths.setdefault(name, path) != path:
            raise ValueError
    return tuple(map("=".join, paths.items()))


def integer(least: int | None = None, most: int | None = None) -> ValueType:
    bounds = "" if least is None else f" of at least {least}" if most is None else f" from {least} to {most}"
    return ValueType("N", "a whole number" + bounds, _numeric(schema.int_schema(ge=least, le=most)))


def token_count(least: int) -> ValueType:
    """Returns the type of a length as vLLM spells it: 32k is 32,000, 32K is 32,768, and auto or -1 leaves it unset."""
    whole = integer(least)

    def convert(value: object) -> int | None:
        if short := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(value)):
            value = int(float(short[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[short[2]])
        return None if str(value) in ("auto", "-1") else int(whole.parse(value))

    return ValueType.of_function("N", whole.expected, convert)


def number(least: float, most: float = math.inf, *, exclusive: bool = False) -> ValueType:
    rule = schema.float_schema(ge=least, gt=least if exclusive else None, le=most, allow_inf_nan=False)
    lower = f"above {least:g}" if exclusive else f"of at least {least:g}"
    return ValueType("X", f"a number {lower}" + (f" and at most {most:g}" if most < math.inf else ""), _numeric(rule))


def choice(*names: str, **synonyms: str) -> ValueType:
    def canonical(value: object) -> str:
        name = str(value).lower().removeprefix("torch.")  # "torch.float16" is how a torch dtype prints
        return synonyms.get(name, name)

    return ValueType("NAME", "one of " + ", ".join(names), _after(canonical, schema.literal_schema(list(names))))


_TEXT, _TOKEN_ID = schema.no_info_plain_validator_function(_text), integer(0).schema
BOOLEAN = ValueType("", "true or false", _after(lambda value: str(value).strip(), schema.bool_schema()))
TEXT = ValueType("TEXT", "non-empty text", _TEXT)
TEXT_OR_EMPTY = ValueType("TEXT", "text", schema.union_schema([schema.literal_schema([""]), _TEXT]))
TEXTS = ValueType("TEXT", "non-empty text or a list of such", _after(_items, schema.list_schema(_TEXT)), True)
NAMED_PATHS = ValueType.of_function("NAME=PATH", "NAME=PATH, with each name once", _named_paths, repeatable=True)
TOKEN_IDS = ValueType("IDS", "a list of token ids", _after(_comma_separated, schema.list_schema(_TOKEN_ID)), True)
SIZE = ValueType("SIZE", "a size such as 4GiB or 500MB, or a number of bytes", _quantity(_BYTES, int))
DURATION = ValueType("TIME", "a time such as 90s, 10m or 2h, or a number of seconds", _quantity(_SECONDS, float))
MAPPING = ValueType("JSON", "a JSON object", _object())
SCHEMA = ValueType("SCHEMA", "a JSON schema", _after(_json_schema, _object()))
BIASES = ValueType(
    "JSON", "a JSON object from token ids to numbers between -100 and 100", _object(_TOKEN_ID, number(-100, 100).schema)
)
