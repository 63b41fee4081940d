"""How JSON is laid out under a grammar."""

from typing import Any

# One line, with an optional space after each comma and colon. With free whitespace, a model that would rather not
# write what the schema asks for can pad until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def with_bounded_whitespace(schema: dict[str, Any]) -> dict[str, Any]:
    return schema | {"x-guidance": _LAYOUT}
