"""One declaration per option. Flags, keywords, environment variables, YAML keys and docs are all made from it."""

from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

from vlm.core.values import BOOLEAN, ValueType


@dataclass(frozen=True)
class Option:
    """One option's type, default, help and other names."""

    type: ValueType
    default: Any
    help: str
    aliases: tuple[str, ...] = ()
    short: str | None = None

    @property
    def is_switch(self) -> bool:
        return self.type is BOOLEAN


def option(type: ValueType, default: Any, help: str, *aliases: str, short: str | None = None) -> Any:
    """Declares a dataclass field that is an option."""
    return field(default=default, metadata={"option": Option(type, default, help, aliases, short)})


def unset_option(type: ValueType, default: Any, help: str, *aliases: str) -> Any:
    """Declares an option that stays None until it is resolved, so that other sources can fill it before `default`."""
    return field(default=None, metadata={"option": Option(type, default, help, aliases)})


@cache
def options_of(declaration: Any) -> dict[str, Option]:
    return {item.name: item.metadata["option"] for item in fields(declaration) if "option" in item.metadata}


def negation(name: str) -> str:
    """Returns the usual name that turns a switch off."""
    return "disable_" + name.removeprefix("enable_") if name.startswith("enable_") else "no_" + name


@cache
def spellings_of(declaration: Any) -> dict[str, tuple[str, bool]]:
    """Maps every accepted name to the option that it sets, and whether it says the opposite."""
    spellings = {}
    for name, declared in options_of(declaration).items():
        for alias in (name, *declared.aliases):
            spellings[alias] = (name, False)
            if declared.is_switch:
                spellings[negation(alias)] = spellings["no_" + alias] = (name, True)
    return spellings


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
