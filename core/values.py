"""The types of option values. Each reads text from a flag or the environment, and typed values from YAML or Python."""

import json
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

TRUE_WORDS = frozenset({"true", "t", "1", "yes", "y", "on"})
FALSE_WORDS = frozenset({"false", "f", "0", "no", "n", "off"})
_UNITS = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


@dataclass(frozen=True)
class ValueType:
    metavar: str
    expected: str
    convert: Callable[[Any], Any]
    repeatable: bool = False

    def parse(self, value: object) -> Any:
        try:
            return self.convert(value)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise ValueError(f"must be {self.expected}, not {reprlib.repr(value)}") from None


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _boolean(value: object) -> bool:
    word = str(value).strip().lower()
    _require(word in TRUE_WORDS or word in FALSE_WORDS)
    return word in TRUE_WORDS


def _text(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    _require(isinstance(text, str) and text)
    return str(text)


def _whole(value: Any) -> int:
    _require(isinstance(value, str | numbers.Real) and not isinstance(value, bool))
    _require(isinstance(value, str) or value == int(value))
    return int(value)


def _real(value: Any) -> float:
    _require(isinstance(value, str | numbers.Real) and not isinstance(value, bool) and math.isfinite(float(value)))
    return float(value)


def _size(value: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", str(value).strip().lower())
    if not match:
        raise ValueError
    return int(float(match[1]) * _UNITS[match[2]])


def _duration(value: object) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(s|m|min|h|d)?", str(value).strip().lower())
    if not match:
        raise ValueError
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600, "d": 86400}.get(match[2], 1)


def _mapping(value: object) -> dict[Any, Any]:
    parsed = json.loads(value) if isinstance(value, str) else value
    if not isinstance(parsed, Mapping):
        raise ValueError
    return dict(parsed)


def _items(value: object) -> Sequence[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset | range) else [value]


def _token_id(value: object) -> int:
    token_id = _whole(value)
    _require(token_id >= 0)
    return token_id


def _token_ids(value: object) -> list[int]:
    words = (item.split(",") if isinstance(item, str) else [item] for item in _items(value))
    return [_token_id(word) for group in words for word in group]


def _biases(value: object) -> dict[int, float]:
    biases = {_token_id(token): _real(bias) for token, bias in _mapping(value).items()}
    _require(all(abs(bias) <= 100 for bias in biases.values()))
    return biases


def _schema(value: Any) -> dict[str, Any]:
    schema = value.model_json_schema() if hasattr(value, "model_json_schema") else _mapping(value)  # a pydantic model
    return dict(json.loads(json.dumps(schema, allow_nan=False)))


def integer(least: int | None = None, most: int | None = None) -> ValueType:
    def convert(value: object) -> int:
        whole = _whole(value)
        _require((least is None or whole >= least) and (most is None or whole <= most))
        return whole

    bounds = "" if least is None else f" of at least {least}" if most is None else f" from {least} to {most}"
    return ValueType("N", "a whole number" + bounds, convert)


def number(least: float, most: float = math.inf, *, exclusive: bool = False) -> ValueType:
    def convert(value: object) -> float:
        real = _real(value)
        _require(least <= real <= most and not (exclusive and real == least))
        return real

    lower = f"above {least:g}" if exclusive else f"of at least {least:g}"
    return ValueType("X", f"a number {lower}" + (f" and at most {most:g}" if most < math.inf else ""), convert)


def choice(*names: str, **synonyms: str) -> ValueType:
    known = {name: name for name in names} | synonyms
    # "torch.float16" is how a torch dtype prints.
    return ValueType("NAME", "one of " + ", ".join(names), lambda v: known[str(v).lower().removeprefix("torch.")])


BOOLEAN = ValueType("", "true or false", _boolean)
TEXT = ValueType("TEXT", "non-empty text", _text)
SIZE = ValueType("SIZE", "a size such as 4GiB or 500MB, or a number of bytes", _size)
MAPPING = ValueType("JSON", "a JSON object", _mapping)
TEXTS = ValueType("TEXT", "non-empty text or a list of such", lambda v: list(map(_text, _items(v))), repeatable=True)
TOKEN_IDS = ValueType("IDS", "a list of token ids", _token_ids, repeatable=True)
SCHEMA = ValueType("SCHEMA", "a JSON schema", _schema)
BIASES = ValueType("JSON", "a JSON object from token ids to numbers between -100 and 100", _biases)
DURATION = ValueType("TIME", "a time such as 90s, 10m or 2h, or a number of seconds", _duration)
