"""The engine's settings as argparse flags, for scripts in xLLM's style."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from vlm.configs.foreign import CONVERTED, FOREIGN
from vlm.configs.reading import KNOWN_NAMES
from vlm.configs.settings import Settings
from vlm.core.errors import nearest
from vlm.core.options import flag, options_of, spellings_of
from vlm.core.values import BOOLEAN, NAMED_PATHS, ValueType


class ArgumentParser(argparse.ArgumentParser):
    """Parses the command's engine flags, for `LLM(**vars(ArgumentParser().parse_args()))`. An absent flag is None."""

    def __init__(self, **kwargs: Any) -> None:
        kwargs = {"allow_abbrev": False, "conflict_handler": "resolve", **kwargs}
        super().__init__(**kwargs)
        group = self.add_argument_group("engine settings")
        for spelt, (name, negated) in spellings_of(Settings).items():
            declared, is_main = options_of(Settings)[name], spelt == name
            shown = is_main or spelt == "disable_" + name.removeprefix("enable_")
            text = (f"The opposite of {flag(name)}." if negated else declared.help) if shown else argparse.SUPPRESS
            short = declared.short if is_main else None
            _add(group.add_argument, spelt, short, declared.type, dest=spelt if negated else name, help=text)
        for name in (*FOREIGN, *CONVERTED):
            setting = FOREIGN.get(name)
            value_type = BOOLEAN if setting and setting.is_switch else None
            _add(group.add_argument, name, setting.short if setting else None, value_type, help=argparse.SUPPRESS)

    @property
    def parser(self) -> "ArgumentParser":
        """Where xLLM's scripts add their own flags."""
        return self

    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: --")[2].split()
        match = unknown and nearest(unknown[0].partition("=")[0].replace("-", "_"), KNOWN_NAMES)
        self.exit(2, f"{self.prog}: error: {message}" + (f"; did you mean {flag(match)}?\n" if match else "\n"))


def _add(add: Callable[..., Any], name: str, short: str | None, value_type: ValueType | None, **kwargs: Any) -> None:
    if value_type:
        kwargs |= {"type": partial(_parse, value_type), "metavar": value_type.metavar or "BOOL"}
    if value_type is NAMED_PATHS:
        kwargs |= {"type": str, "nargs": "+", "action": "extend"}
    if value_type is BOOLEAN:
        kwargs |= {"nargs": "?", "const": True}
    add(*dict.fromkeys([flag(name), f"--{name}", *([short] if short else [])]), **kwargs)


def _parse(value_type: ValueType, text: str) -> Any:
    try:
        return value_type.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
