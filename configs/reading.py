"""Reads one named value, under any accepted spelling, into the settings it stands for."""

from collections.abc import Mapping
from typing import Any

from vlm.configs.foreign import CONVERTED, FOREIGN, accept_foreign
from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError, nearest, suggestion
from vlm.core.options import options_of, spellings_of

KNOWN_NAMES = (*spellings_of(Settings), *CONVERTED, *FOREIGN)
_ENVIRONMENT_PREFIX = "VLM_"


def normal_name(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def read_setting(into: dict[str, Any], spelt: object, value: object, where: str = "") -> None:
    """Add the value to `into`, under our own name. `where` opens any error message."""
    name = normal_name(spelt)
    if name not in KNOWN_NAMES:
        raise SettingsError(f"{where}unknown setting '{spelt}'{suggestion(name, KNOWN_NAMES)}")
    if value is None:
        return
    try:
        values = _translate(name, value)
    except ValueError as error:
        raise SettingsError(f"{where}{spelt} {error}.") from None
    for own_name, parsed in values.items():
        if into.setdefault(own_name, parsed) != parsed:
            raise SettingsError(f"{where}{own_name} is given twice, as {into[own_name]!r} and as {parsed!r}.")


def _translate(name: str, value: object) -> dict[str, Any]:
    if name in CONVERTED:
        return CONVERTED[name](value)
    if name in FOREIGN:
        accept_foreign(name, value)
        return {}
    own_name, negated = spellings_of(Settings)[name]
    parsed = options_of(Settings)[own_name].type.parse(value)
    return {own_name: not parsed if negated else parsed}


def read_keywords(keywords: Mapping[str, object]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in keywords.items():
        read_setting(values, name, value)
    return values


def read_environment(environment: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The settings in VLM_* variables, and the variables that look like another program's."""
    values: dict[str, Any] = {}
    strangers = []
    for variable, value in environment.items():
        if not variable.startswith(_ENVIRONMENT_PREFIX) or not value:
            continue
        name = variable.removeprefix(_ENVIRONMENT_PREFIX).lower()
        if name in KNOWN_NAMES or nearest(name, KNOWN_NAMES, cutoff=0.85):
            read_setting(values, name, value, f"{variable}: ")
        else:
            strangers.append(variable)
    return values, strangers
