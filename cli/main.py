"""The `vlm` command: its subcommands, and how failures and signals become exit codes."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import Annotated, Any

import typer

import vlm
from vlm.cli.console import complain, has_written, is_debugging, set_up_output, write_json
from vlm.cli.options import SectionedCommand
from vlm.configs.flags import respell
from vlm.core.errors import SettingsError, VlmError, summary

_HELP = ["-h", "--help"]
_COMMANDS = (
    *("generate", "ocr", "chat", "serve", "embed", "search", "compare"),
    *("devices", "doctor", "models", "pull", "verify", "bench", "ps", "stop"),
)
_YOUNG_OBJECTS = 50_000  # between collections, of which start-up needs none


def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Run vision-language models on CUDA, Ascend NPU, Apple MPS or the CPU."""
    if version:
        print(f"vlm {vlm.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(2)


def _root_command(name: str) -> Any:
    """With only the named subcommand, if there is one: building them all would slow every call in a script."""
    # Plain help: Rich's takes longer to import than the rest of the command takes to run, and clips long flags.
    app = typer.Typer(
        add_completion=name not in _COMMANDS,
        rich_markup_mode=None,
        context_settings={"help_option_names": _HELP, "max_content_width": 120},
    )
    app.callback(invoke_without_command=True)(_root)
    for each in [name] if name in _COMMANDS else _COMMANDS:
        app.command(each, cls=SectionedCommand)(_function(each))
    return typer.main.get_command(app)


def _function(name: str) -> Any:
    return getattr(import_module(f"vlm.cli.{name}"), name)


def run(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns its exit code."""
    set_up_output(debug=False, quiet=False)
    name, *rest = arguments or [""]
    root = _root_command(name)
    try:
        if name in _COMMANDS:
            options = [option for option in root.commands[name].params if hasattr(option, "is_flag")]
            flags = dict.fromkeys(_HELP, False) | {
                flag: not option.is_flag for option in options for flag in option.opts
            }
            arguments = [name, *respell(rest, _function(name).declarations, flags)]
        return root.main(list(arguments), prog_name="vlm", standalone_mode=False) or 0
    except typer.TyperException as error:
        message = f"{error.format_message()} See `vlm {name + ' ' if name in _COMMANDS else ''}--help`."
        return _fail(SettingsError(message), name, rest)
    except Exception as error:
        if is_debugging():
            sys.excepthook(type(error), error, error.__traceback__)
        message = f"{type(error).__name__}: {summary(error)}. Run again with --debug for the traceback."
        return _fail(error if isinstance(error, VlmError) else VlmError(message), name, rest)


def _fail(error: VlmError, name: str, flags: Sequence[str]) -> int:
    complain(str(error))
    if "--json" in flags and not has_written():
        from vlm.core.outputs import RequestOutput, result_row

        row = result_row(RequestOutput("1", error=error))
        with suppress(VlmError, typer.Exit):  # stdout may be what has failed
            write_json(row if name == "generate" else {"error": row["error"]})
    return error.exit_code


def main() -> None:
    received: list[int] = []
    code = 1

    @atexit.register  # the first to be registered, so it follows every library's own clean-up
    def leave() -> None:
        """Skips the taking apart of torch's objects, which costs a fifth of a second."""
        try:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
        finally:
            os._exit(code)

    def interrupt(number: int, _: FrameType | None) -> None:
        received.append(number)
        raise KeyboardInterrupt

    gc.set_threshold(_YOUNG_OBJECTS)
    signal.signal(signal.SIGTERM, interrupt)
    signal.signal(signal.SIGINT, interrupt)
    try:
        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise
    if received:
        # The engine may be seconds into a step, and nothing is left to save. Output is flushed as it is written.
        os._exit(128 + received[0])
    sys.exit(code)
