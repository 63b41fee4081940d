"""Adds the declared options to a Typer command, and collects what the user gave."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from vlm.cli.console import results_only, set_up_output
from vlm.configs.flags import FOREIGN_FLAG
from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError
from vlm.core.options import Option, flag, negation, options_of
from vlm.core.sampling import SamplingParams
from vlm.core.text import format_size
from vlm.core.values import SIZE

Command = Callable[..., None]
_PANELS = {Settings: "Engine", SamplingParams: "Sampling", ServerSettings: "Server"}
_COMMON = """model devices max_tokens temperature schema choice
host port api_key api_key_file served_model_name log_format""".split()  # noqa: SIM905
_RARE = """raw no_schema_prompt settings_from encoding sheet image_columns tolerance by rows_from min_accuracy
keep_columns""".split()  # noqa: SIM905
_ARGUMENTS = {Settings: "engine", SamplingParams: "sampling", ServerSettings: "server"}


class SectionedCommand(TyperCommand):
    """A command whose help lists its flags in sections. --help leaves the rarer ones to --help-all."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        common = set(_COMMON) - ({"schema", "choice"} if self.name == "ocr" else set())
        is_short, left_out = not ctx.meta.get("help_all"), dict[str, None]()
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or "Options"
            if not (row := parameter.get_help_record(ctx)) or (is_short and parameter.name == "help_all"):
                continue
            if is_short and (parameter.name in _RARE or (title in _PANELS.values() and parameter.name not in common)):
                left_out[title.lower()] = None
            else:
                sections.setdefault("Options" if is_short and title in _PANELS.values() else title, []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=24)
        if left_out:
            formatter.write_paragraph()
            formatter.write_text(
                f"--help-all has every flag, with those for {', '.join(one for one in left_out if one != 'options')}."
            )


def _show_all_help(context: typer.Context, is_given: bool) -> None:
    if is_given:
        context.meta["help_all"] = True
        print(context.get_help())
        raise typer.Exit


def default_text(declared: Option) -> str:
    if declared.default in (None, [], (), {}):
        return ""
    if declared.is_switch:
        return "on" if declared.default else "off"
    return format_size(declared.default).replace(" ", "") if declared.type is SIZE else str(declared.default)


def _parameter(name: str, kind: Any, *spellings: str, default: object = None, **details: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(*spellings, **details)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _declared_parameter(name: str, declared: Option, panel: str, own_default: str | None) -> inspect.Parameter:
    text, default = (
        (declared.help.partition(" Unset: ")[0], own_default)
        if own_default
        else (declared.help, default_text(declared))
    )
    text += f" Default: {default}." if default else ""
    details = {"help": text, "rich_help_panel": panel, "show_default": False}
    if declared.is_switch:
        return _parameter(name, bool | None, f"{flag(name)}/{flag(negation(name))}", **details)
    # Values stay text here: the declaration parses them, as it does for every other source.
    kind = list[str] | None if declared.type.repeatable else str | None
    return _parameter(name, kind, flag(name), *filter(None, [declared.short]), metavar=declared.type.metavar, **details)


def command(*declarations: type, **defaults: str) -> Callable[[Command], Command]:
    """Gives a command the declarations' flags, and passes it a dict for each. The first to declare a name keeps it.

    A parameter whose type is a dataclass stands for a flag for each field. `defaults` has, for the help, those that
    the command sets in its own way.
    """

    def decorate(function: Command) -> Command:
        own = [one for one in inspect.signature(function).parameters.values() if one.name not in _ARGUMENTS.values()]
        shared: dict[str, Any] = {one.name: one.annotation for one in own if is_dataclass(one.annotation)}
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for one in own
            for parameter in (inspect.signature(one.annotation).parameters.values() if one.name in shared else [one])
        ]
        owners: dict[str, str] = {}
        for declaration in declarations:
            for name, declared in options_of(declaration).items():
                if name not in owners:
                    owners[name] = _ARGUMENTS[declaration]
                    parameters.append(_declared_parameter(name, declared, _PANELS[declaration], defaults.get(name)))
        if Settings in declarations:
            details = {"is_eager": True, "callback": _show_all_help, "help": "Show every flag."}
            parameters.append(_parameter("help_all", bool, "--help-all", default=False, **details))
            parameters.append(_parameter("foreign", list[str] | None, FOREIGN_FLAG, hidden=True))
        parameters.append(_parameter("quiet", bool, "--quiet", "-q", default=False, help="Only warnings and errors."))
        parameters.append(_parameter("debug", bool, "--debug", default=False, help="Show tracebacks."))

        @wraps(function)
        def run(
            quiet: bool, debug: bool, foreign: list[str] | None = None, help_all: bool = False, **values: Any
        ) -> None:
            set_up_output(debug, quiet)
            groups: dict[str, dict[str, Any]] = {_ARGUMENTS[declaration]: {} for declaration in declarations}
            for name, owner in owners.items():
                if (value := values.pop(name)) is not None and value != []:
                    groups[owner][name] = value
            for name, _, value in (item.partition("=") for item in foreign or ()):
                if not value:
                    raise SettingsError(f"{flag(name)} needs a value.")
                groups["engine"][name] = value
            for name, kind in shared.items():
                values[name] = kind(**{field.name: values.pop(field.name) for field in fields(kind)})
            with results_only():
                function(**values, **groups)

        annotations = {parameter.name: parameter.annotation for parameter in parameters}
        vars(run).update(__signature__=inspect.Signature(parameters), declarations=declarations)
        run.__annotations__ = annotations
        return run

    return decorate
