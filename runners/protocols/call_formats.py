"""The forms in which each family writes a tool call."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vlm.runners.protocols.tagged_calls import read_tagged

Schemas = Mapping[str, Any]  # the functions' parameters, by name
_GEMMA_PIECE = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([^\s{}\[\],:<"][^{}\[\],:<"]*)(?=:)', re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def read_json(text: str, _: Schemas) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text)


def _read_hermes(text: str, schemas: Schemas) -> tuple[Any, int]:
    return (read_json if text[:1] in "{[" else read_tagged)(text, schemas)


def _read_mistral(text: str, schemas: Schemas) -> tuple[Any, int]:
    """Reads name[ARGS]{...}, which may have a [CALL_ID], or the older list of JSON calls."""
    if not (opening := re.match(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*", text)):
        return read_json(text, schemas)
    arguments, end = json.JSONDecoder().raw_decode(text, opening.end())
    return {"name": opening[1], "arguments": arguments}, end


def _read_gemma(text: str, _: Schemas) -> tuple[Any, int]:
    """Reads call:name{key:<|"|>text<|"|>,other:1}, which is JSON with bare keys and a quotation mark of its own."""
    if not (found := re.match(r"call:([\w.-]+)(\{.*?\})\s*(?=<tool_call\|>)", text, re.DOTALL)):
        raise ValueError("not a whole call")
    quoted = _GEMMA_PIECE.sub(lambda piece: json.dumps(piece[2] or piece[1]), found[2])
    return {"name": found[1], "arguments": json.loads(quoted)}, found.end()


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _read_pythonic(text: str, schemas: Schemas) -> tuple[Any, int]:
    """Reads [name(key="text"), ...] without running any of it."""
    source, closed, _ = text.partition("<|tool_call_end|>")
    if re.match(r"\[?\s*\{", source) or not closed:
        return read_json(text, schemas)
    try:
        tree: Any = ast.parse(source.strip(), mode="eval").body
        nodes: Any = tree.elts if isinstance(tree, ast.List) else [tree]
        calls = [
            {
                "name": ast.unparse(call.func) if not call.args else None,
                "arguments": {one.arg: ast.literal_eval(_JsonWords().visit(one.value)) for one in call.keywords},
            }
            for call in nodes
        ]
        return json.loads(json.dumps(calls)), len(source)
    except (SyntaxError, AttributeError, TypeError, MemoryError) as error:
        raise ValueError("not a call") from error


@dataclass(frozen=True)
class CallFormat:
    """A call's closing mark, and a function that returns the call at the start of a text and where it ends.

    The function raises a ValueError if no whole call is there.
    """

    closing: str
    read: Callable[[str, Schemas], tuple[Any, int]]


HERMES = "<tool_call>"
# By the opening mark.
FORMATS = {
    HERMES: CallFormat("</tool_call>", _read_hermes),
    "<|tool_call>": CallFormat("<tool_call|>", _read_gemma),
    "<|tool_call_start|>": CallFormat("<|tool_call_end|>", _read_pythonic),
    "[TOOL_CALLS]": CallFormat("", _read_mistral),
}
