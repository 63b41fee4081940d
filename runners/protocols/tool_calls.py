"""Tool calls in a model's text: a grammar that forces them, and a parser that finds them as they stream."""

import json
import re
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlm.core.json_grammar import for_grammar
from vlm.runners.protocols.tagged_calls import read_tagged

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_COULD_BE_JSON = re.compile(r'(\[\s*)?(\{\s*(".*)?)?', re.DOTALL)


def call_grammar(
    functions: Sequence[dict[str, Any]], several: bool, or_schema: dict[str, Any] | None = None, or_text: bool = False
) -> str:
    """Writes Lark for one or more calls, or else an answer. Each schema is a document of its own, for its $refs."""

    def as_json(schema: dict[str, Any]) -> str:
        return "%json " + json.dumps(for_grammar(schema))

    lines = ["start: call" + (' ("\\n" call)*' if several else "") + (" | answer" if or_schema is not None else "")]
    if or_text:  # which must not start as a call does
        lines = [lines[0].replace("start:", 'start: " "?') + r" | /\s*[^\s{](.|\n)*/"]
    lines.append("call: " + " | ".join(f"call{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        opening = json.dumps(f'{{"name": {json.dumps(function["name"])}, "arguments": ')
        lines.append(f'call{index}: {opening} arguments{index} "}}"')
        lines.append(f"arguments{index}: {as_json({'type': 'object'} | (function.get('parameters') or _NO_ARGUMENTS))}")
    if or_schema is not None:
        lines.append(f"answer: {as_json(or_schema)}")
    return "\n".join(lines)


@dataclass(frozen=True)
class ToolCall:
    """One complete call, found in an answer."""

    index: int
    name: str
    arguments: str
    # Nine letters and digits, which is all that Mistral's templates accept back.
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:9])

    def as_object(self) -> dict[str, Any]:
        """Returns the arguments for the APIs that take only an object. Anything else stays whole, under `value`."""
        try:
            value = json.loads(self.arguments)
        except (ValueError, RecursionError):
            value = self.arguments
        return value if isinstance(value, dict) else {"value": value}


class ToolCallParser:
    """Finds calls in <tool_call> tags anywhere (Qwen, Hermes, GLM), and as bare JSON at the start (Llama 3, Mistral).

    A call comes out whole. Anything that turns out not to be a call of a known tool comes out as text.
    """

    def __init__(self, names: Collection[str], several: bool, schemas: Mapping[str, Any] | None = None) -> None:
        """`schemas` are the functions' parameters, by name."""
        self._names, self._several, self._schemas = names, several, schemas or {}
        self._buffer = ""
        self._has_text = self._follows_call = False
        self.calls = 0

    def feed(self, text: str, is_last: bool) -> Iterator[str | ToolCall]:
        self._buffer += text
        if not self._names:
            yield from self._text(len(self._buffer))
        while self._buffer:
            rest = self._buffer.lstrip(" \t\r\n;," if self._follows_call else None)
            if self._follows_call and rest.startswith(_CLOSE):
                self._buffer = rest.removeprefix(_CLOSE)
                continue
            if not rest.startswith(_OPEN) and (self._has_text or not _COULD_BE_JSON.fullmatch(rest)):
                may_be_tag = _OPEN.startswith(rest) or (self._follows_call and _CLOSE.startswith(rest))
                if (may_be_tag and not is_last) or (self._follows_call and not rest):
                    return
                # Up to where a tag might begin. The whitespace before a tag belongs to the tag.
                following = self._buffer.find("<", len(self._buffer) - len(rest) + 1)
                before = self._buffer[:following] if following >= 0 else self._buffer
                yield from self._text(len(before.rstrip() or before))
                continue
            body = rest.removeprefix(_OPEN).lstrip()
            try:
                is_tagged = rest.startswith(_OPEN) and body[:1] not in "{["
                value, end = read_tagged(body, self._schemas) if is_tagged else json.JSONDecoder().raw_decode(body)
            except (ValueError, RecursionError):
                if is_last and (rest or not self.calls):
                    yield from self._text(len(self._buffer))
                return
            if found := self._calls_in(value):
                self._buffer, self._follows_call = body[end:], True
                yield from self._numbered(found)
            else:
                yield from self._text(len(self._buffer) - len(body) + end)

    def _text(self, length: int) -> Iterator[str]:
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        if text:
            self._has_text, self._follows_call = True, False
            yield text

    def _calls_in(self, value: Any) -> list[tuple[str, str]]:
        calls = []
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict) or not isinstance(item.get("name"), str) or item["name"] not in self._names:
                return []
            arguments = item.get("arguments", item.get("parameters", {}))
            calls.append(
                (item["name"], arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
            )
        return calls

    def _numbered(self, found: list[tuple[str, str]]) -> Iterator[ToolCall]:
        for name, arguments in found:
            if self._several or not self.calls:
                self.calls += 1
                yield ToolCall(self.calls - 1, name, arguments)
