"""A row's fields as the text of a prompt, and as sampling settings that were typed into a spreadsheet."""

import json
import logging
import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from vlm.core.errors import InputError, nearest, suggestion
from vlm.core.notices import Notices
from vlm.core.options import options_of, spellings_of
from vlm.core.sampling import SamplingParams
from vlm.inputs.cells import CellError, Shown
from vlm.runners.generate.question import Question

logger = logging.getLogger(__name__)

_TERMS = ("logprobs", "detokenize")  # settings of one word that is not an ordinary one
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
        if name in fields and (isinstance(fields[name], str) or name not in ("image", "images", "video")):
            if isinstance(value := fields[name], CellError):
                raise InputError(f"--prompt names {{{typed}}}, whose cell {value.problem}.")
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


def tidied(fields: dict[str, Any], names: frozenset[str]) -> dict[str, str]:
    """Returns those of the named cells that have stray or no-break spaces, without them."""
    texts = ((name, fields[name]) for name in names if isinstance(fields.get(name), str))
    return {name: tidy for name, text in texts if (tidy := text.replace("\xa0", " ").strip()) != text}


class SettingColumns:
    """Says which of a row's fields are sampling settings, and tells the user once for each. Safe from several threads.

    A name that only a sampler uses, such as top_p, is a setting. An ordinary word, such as Temperature, is data: in a
    table always, and in JSON unless it is written as the API's field.
    """

    def __init__(self, question: Question, own_fields: Sequence[str]) -> None:
        self._question, self._own_fields = question, own_fields
        self._used = {*own_fields, *named_fields(question.text), *question.expect, question.by}
        self._inform, self._warn = Notices(partial(logger.info, "%s")).warn_once, Notices().warn_once
        for name in question.settings_from or ():
            if not _setting_named(name):
                raise InputError(f"--settings-from names '{name}', which is no sampling setting. See vlm generate -h.")

    def read(self, fields: dict[str, Any], has_cells: bool) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for name, value in fields.items():
            if setting := self._setting(name, fields, has_cells):
                self._inform(f"The field '{name}' is taken as the setting {setting}.")
                if setting in own and value != "":
                    raise InputError(f"Two of its fields set {setting}.")
                own |= {setting: _setting_value(setting, value)} if value != "" else {}
            elif name not in self._used and name != "sheet":
                self._note_unused(name, fields)
        return own

    def _setting(self, name: str, fields: dict[str, Any], has_cells: bool) -> str | None:
        setting, chosen = _setting_named(name), self._question.settings_from
        if chosen is not None:
            return setting if name in chosen else None
        is_anothers = name == "prediction" and not isinstance(fields[name], str)  # another model's
        if not setting or name in self._used or self._question.pooling or is_anothers:
            return None
        is_api_field = not has_cells and name in getattr(fields, "typed", fields)
        if "_" in setting or setting in _TERMS or is_api_field:
            return setting
        self._warn(f"The field '{name}' is data. To make it the setting of that name, add --settings-from {name}.")
        return None

    def _note_unused(self, name: str, fields: dict[str, Any]) -> None:
        if _setting_named(name) and not self._question.pooling:
            return
        is_text = isinstance(fields[name], str | list)
        if is_text and (match := nearest(name, self._own_fields[1:], 0.8)) and match not in fields:  # it would be lost
            raise InputError(f"The field '{name}' is not read; did you mean '{match}'?")
        if not self._question.keeps_columns:
            self._warn(f"The field '{name}' is not used. --prompt can name it as {{{name}}}.")


def _setting_named(column: str) -> str | None:
    """Returns the sampling setting that a column such as `Max Tokens` or `top-p` stands for."""
    return _settings().get(re.sub(r"[\s_-]+", "", column))


@cache
def _settings() -> dict[str, str]:
    return {name.replace("_", ""): name for name in spellings_of(SamplingParams)}


def _setting_value(name: str, value: Any) -> Any:
    """Reads a decimal comma, or 1E+03. A whole number such as 1.000 could be one or a thousand, and is refused."""
    value = value.value if isinstance(value, Shown) else value
    kind = options_of(SamplingParams)[spellings_of(SamplingParams)[name][0]]
    if not (isinstance(value, str) and kind.type.metavar in ("N", "X")):
        return value
    if kind.type.metavar == "N" and _THOUSANDS.fullmatch(value.strip()):
        raise InputError(f"{name} is '{value}', where the mark could set off thousands or decimals. Leave it out.")
    if _EXPONENT.fullmatch(value.strip()):
        return float(value.replace(",", "."))
    return value.replace(",", ".") if _DECIMAL_COMMA.fullmatch(value.strip()) else value
