"""Rewrites a command line so that each option has one spelling, which keeps `--help` short."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vlm.configs import vllm_flags
from vlm.configs.foreign import CONVERTED, FOREIGN
from vlm.configs.server import NAMES
from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError, shorten, suggestion
from vlm.core.options import flag, negation, options_of, spellings_of
from vlm.core.values import NAMED_PATHS

FOREIGN_FLAG = "--foreign-setting"  # carries NAME=VALUE for another engine's flag
_FALSE_WORDS = {"false", "f", "0", "no", "n", "off"}
_SWITCH_WORDS = {"true", "t", "1", "yes", "y", "on"} | _FALSE_WORDS
_NAMED_PATH = re.compile(r'[^\s=]+=|\{\s*"')
_SHORT_FOREIGN = {setting.short: name for name, setting in FOREIGN.items() if setting.short}
_FOREIGN_LISTS = vllm_flags.LISTS.split()
_VLLM_SHORT = {
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-asc": "--api-server-count",
}
_DOTTED = re.compile(r"(--[\w-]+|-cc|-ac)\.([\w.-]+)(?:=(.*))?", re.DOTALL)


def respell(arguments: Sequence[str], declarations: Sequence[Any], flags: Mapping[str, bool]) -> list[str]:
    """Rewrites flags into their usual spellings. `flags` has the command's, each with whether it takes a value."""
    spellings = {spelt: meaning for declared in declarations for spelt, meaning in spellings_of(declared).items()}
    foreign = {*FOREIGN, *CONVERTED} if Settings in declarations else set()
    lists = {
        name
        for declared in declarations
        for name, option in options_of(declared).items()
        if option.type in (NAMES, NAMED_PATHS)
    }
    model_is_given = any(not word.startswith("-") for word in arguments[:1]) or not {"-m", "--model"}.isdisjoint(
        arguments
    )
    rest, result = _undotted(arguments), []
    while rest and rest[0] != "--":
        argument = rest.pop(0)
        head, equals, attached = argument.partition("=")
        if not head.startswith("--") and head not in _SHORT_FOREIGN:
            result += [argument, rest.pop(0)] if flags.get(argument) and rest else [argument]
            continue
        spelt = _SHORT_FOREIGN.get(head) or head[2:].replace("-", "_")
        name, negated = spellings.get(spelt, (spelt, False))
        if name not in foreign and name.removeprefix("no_") in foreign and not equals:
            name, equals, attached = name.removeprefix("no_"), "=", "false"
        if name not in foreign and flag(name) not in flags:
            known = [*(known for known in flags if known != FOREIGN_FLAG), *map(flag, (*spellings, *foreign))]
            raise SettingsError(f"Unknown flag {shorten(head)}{suggestion(flag(spelt), known)}")
        takes_value = not (name in FOREIGN and FOREIGN[name].is_switch) if name in foreign else flags[flag(name)]
        can_negate = not takes_value and (name in foreign or spelt in spellings)
        value = attached if equals else None
        # As in xLLM, a switch may be followed by true or false.
        if value is None and rest and (takes_value or (can_negate and rest[0].lower() in _SWITCH_WORDS)):
            value = rest.pop(0)
        # As in vLLM, a list may follow its flag, but only where the last word cannot be meant as the model.
        while name in lists and value is not None and rest and not rest[0].startswith("-"):
            if not (_NAMED_PATH.match(rest[0]) if name == "lora_modules" else model_is_given):
                break
            result.append(f"{flag(name)}={value}")
            value = rest.pop(0)
        while name in _FOREIGN_LISTS and model_is_given and rest and not rest[0].startswith("-"):
            value = f"{value} {rest.pop(0)}"
        if name in foreign:
            result.append(f"{FOREIGN_FLAG}={name}={value if value is not None else '' if takes_value else 'true'}")
        elif can_negate and (value is None or value.lower() in _SWITCH_WORDS):
            turned_off = negated != (value is not None and value.lower() in _FALSE_WORDS)
            result.append(flag(negation(name) if turned_off else name))
        else:
            result.append(flag(name) if value is None else f"{flag(name)}={value}")
    return result + rest


def _undotted(arguments: Sequence[str]) -> list[str]:
    """Rewrites vLLM's short flags, and gathers its `--flag.key value` into one JSON object for each flag."""
    rest, plain, objects = list(arguments), list[str](), dict[str, Any]()
    while rest and rest[0] != "--":
        argument = rest.pop(0)
        if not (dotted := _DOTTED.fullmatch(argument)):
            plain.append(re.sub(r"^-O(\d)$", r"--optimization-level=\1", _VLLM_SHORT.get(argument, argument)))
            continue
        if dotted[3] is None and not rest:
            raise SettingsError(f"{shorten(argument)} needs a value.")
        flag = _VLLM_SHORT.get(dotted[1], dotted[1]).replace("_", "-")
        *parents, key = f"{flag}.{dotted[2]}".split(".")
        place, value = objects, rest.pop(0) if dotted[3] is None else dotted[3]
        for parent in parents:
            if not isinstance(place := place.setdefault(parent, {}), dict):
                raise SettingsError(f"{shorten(argument)} is within a key that has a value already.")
        try:
            place[key] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            place[key] = value
    return [*plain, *(f"{name}={json.dumps(value)}" for name, value in objects.items()), *rest]
