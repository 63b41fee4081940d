"""A row's fields as the text of a prompt, and as sampling settings that were typed into a spreadsheet."""

import json
import re
from functools import cache
from typing import Any

from vlm.core.errors import InputError, suggestion
from vlm.core.options import options_of, spellings_of
from vlm.core.sampling import SamplingParams

_PLACEHOLDER = re.compile(r"\{\{([^{}]+)\}\}|\{([^{}]+)\}")
_NAME = re.compile(r" *[^\W\d][\w ./()#-]*")  # no JSON object looks like this
_LATEX = re.compile(r"\\[a-zA-Z]+(?:\{[^{}]*\})+|[_^]\{[^{}]\}")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+")
_EXPONENT = re.compile(r"\d(?:[.,]\d+)?E[-+]\d\d")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def named_fields(template: str | None) -> frozenset[str]:
    return frozenset((doubled or name).strip().lower() for doubled, name in _PLACEHOLDER.findall(template or ""))


def fill(template: str, fields: dict[str, Any]) -> str:
    """Puts fields in place of their names in braces. Braces around JSON or after a LaTeX command stay as typed."""
    latex = [range(*found.span()) for found in _LATEX.finditer(template)]

    def filled(match: re.Match[str]) -> str:
        typed = match[1] or match[2]
        name, is_name = typed.strip().lower(), _NAME.fullmatch(typed)
        if name in fields and (isinstance(fields[name], str) or name not in ("image", "video")):
            value = fields[name]
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            return f"{{{text}}}" if match[1] else text
        if name in fields or not is_name or any(match.start() in span for span in latex):
            return match[0]
        if match[1]:
            return f"{{{typed}}}"
        raise InputError(
            f"--prompt names {{{typed}}}, and the row has no such field{suggestion(name, fields)} "
            f"Its fields are: {', '.join(fields)}. For plain braces, write {{{{{typed}}}}}."
        )

    return _PLACEHOLDER.sub(filled, template)


def setting_named(column: str) -> str | None:
    """Returns the sampling setting that a column such as `Max Tokens` or `top-p` stands for."""
    return _settings().get(re.sub(r"[\s_-]+", "", column))


@cache
def _settings() -> dict[str, str]:
    return {name.replace("_", ""): name for name in spellings_of(SamplingParams)}


def setting_value(name: str, value: Any) -> Any:
    """Reads a decimal comma, or 1E+03. A whole number such as 1.000 could be one or a thousand, and is refused."""
    kind = options_of(SamplingParams)[spellings_of(SamplingParams)[name][0]]
    if not (isinstance(value, str) and kind.type.metavar in ("N", "X")):
        return value
    if kind.type.metavar == "N" and _THOUSANDS.fullmatch(value.strip()):
        raise InputError(f"{name} is '{value}', where the mark could set off thousands or decimals. Leave it out.")
    if _EXPONENT.fullmatch(value.strip()):
        return float(value.replace(",", "."))
    return value.replace(",", ".") if _DECIMAL_COMMA.fullmatch(value.strip()) else value
