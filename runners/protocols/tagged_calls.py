"""Reads the tool calls that Qwen3.5 and GLM write with a tag for each argument, in place of JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

# Each has a pattern for the whole call, with its name and its arguments, and one for an argument.
_FORMATS = (
    (r"<function=([^<>\s]+)>(.*?)</function>(?=\s*</tool_call>)", r"<parameter=([^<>]+)>\n?(.*?)\n?</parameter>"),
    (r"([\w.-]+)\s*((?:<arg_key>.*?)?)(?=</tool_call>)", r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_tagged(text: str, schemas: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """Returns the call at the start of the text, and where it ends. Raises a ValueError if no whole one is there."""
    for call, argument in _FORMATS:
        if (found := re.match(call, text, re.DOTALL)) and not re.sub(argument, "", found[2], flags=re.DOTALL).strip():
            properties = (schemas.get(found[1]) or {}).get("properties")
            known = properties if isinstance(properties, dict) else {}
            pairs = re.findall(argument, found[2], re.DOTALL)
            return {
                "name": found[1],
                "arguments": {key: _typed(value, known.get(key)) for key, value in pairs},
            }, found.end()
    raise ValueError("not a whole call")


def _typed(text: str, schema: Any) -> Any:
    """These formats quote no strings, so only the schema tells the text 12 from the number."""
    options = (
        [schema, *schema.get("anyOf", ())]
        if isinstance(schema, dict) and isinstance(schema.get("anyOf", []), list)
        else []
    )
    types = [option.get("type") for option in options if isinstance(option, dict)]
    kinds = [kind for one in types for kind in (one if isinstance(one, list) else [one])]
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    return text if "string" in kinds and not (value is None and "null" in kinds) else value
