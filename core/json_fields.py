"""What a model is told of a schema's fields, and how sure it was of each value."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

_DEEPEST, _MOST_LINES, _MOST_OPTIONS = 8, 200, 50
_PIECE = re.compile(r'"(?:[^"\\]|\\.)*"|[{}\[\],:]|[^\s{}\[\],:"]+')


def describe_schema(schema: dict[str, Any]) -> str:
    """Returns lines for a prompt, with each field's name, type and description. A grammar tells the model none."""
    lines = [line for line, _ in zip(_lines(schema, schema, 0, ()), range(_MOST_LINES), strict=False)]
    about = _resolved(schema, schema).get("description")
    opening = f"Answer in JSON{' with these fields:' if lines else '.'}"
    return "\n".join([*([about] if isinstance(about, str) else []), opening, *lines]) if lines or about else ""


def _resolved(node: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Follows a reference, and takes the first alternative that is not null."""
    for _ in range(_DEEPEST):
        if not isinstance(node, dict):
            return {}
        inner: Any = root if str(node.get("$ref")).startswith("#") else None
        for step in node["$ref"].split("/")[1:] if inner else ():
            inner = inner.get(step) if isinstance(inner, dict) else None
        options = [node[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(node.get(key), list)]
        inner = inner or next((one for own in options for one in own if one != {"type": "null"}), None)
        if not isinstance(inner, dict):
            break
        node = inner | {key: value for key, value in node.items() if key not in ("$ref", "anyOf", "oneOf", "allOf")}
    return node  # type: ignore[no-any-return]


def _lines(node: Any, root: dict[str, Any], depth: int, within: tuple[int, ...]) -> Iterator[str]:
    node = _resolved(node, root)
    fields = (_resolved(node["items"], root) if "items" in node else node).get("properties")
    if not isinstance(fields, dict) or id(fields) in within or depth == _DEEPEST:
        return
    for name, given in fields.items():
        field = _resolved(given, root)
        kind = field.get("format") or field.get("type")
        kind = " or ".join(map(str, kind)) if isinstance(kind, list) else kind
        if isinstance(options := field.get("enum"), list) and len(options) <= _MOST_OPTIONS:
            kind = "one of " + ", ".join(json.dumps(option, ensure_ascii=False) for option in options)
        about = " ".join(str(field.get("description") or "").split())
        yield f"{'  ' * depth}- {name}{f' ({kind})' if kind else ''}{f': {about}' if about else ''}"
        yield from _lines(field, root, depth + 1, (*within, id(fields)))


def field_probabilities(text: str, tokens: Sequence[tuple[int, float]]) -> dict[str, float]:
    """Returns, by a path such as items.0.price, the probability of all the tokens that each value has a part in."""
    found, first, spans = {}, 0, list(zip([(0, 1.0), *tokens], tokens, strict=False))
    for path, start, end in _values(text):
        while first < len(spans) and spans[first][1][0] <= start and spans[first][0][0] < start:
            first += 1
        last = first
        while last < len(spans) and spans[last][0][0] < end:
            last += 1
        found[path] = round(math.prod(probability for _, (_, probability) in spans[first:last]), 4)
    return found


def _values(text: str) -> Iterator[tuple[str, int, int]]:
    """Yields each plain value's path, and where it stands in valid JSON. A string's opening quote is left out."""
    path: list[str | int | None] = []
    for found in _PIECE.finditer(text):
        piece = found[0]
        if piece in "{[":
            path.append(0 if piece == "[" else None)
        elif piece in "}]":
            path.pop()
        elif piece == ",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path and path[-1] is None:
            path[-1] = json.loads(piece)
        elif piece != ":":
            yield ".".join(map(str, path)), found.start() + piece.startswith('"'), found.end()
