"""stdout carries results; everything else goes to stderr."""

import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import UTC, datetime

import typer

from vlm.core.errors import VlmError

logger = logging.getLogger("vlm")


class _ToStderr(logging.Handler):
    style = "plain"

    def emit(self, record: logging.LogRecord) -> None:
        level, message = record.levelname.lower(), self.format(record)
        line = message if record.levelno == logging.INFO else f"{level}: {message}"
        if self.style != "plain":
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
            fields = {"time": time, "level": level, "message": message} | getattr(record, "fields", {})
            line = json.dumps(fields) if self.style == "json" else f"{time} {line}"
        print(line, file=sys.stderr, flush=True)


_HANDLER = _ToStderr()
_results, _has_written = sys.stdout, False


def log_as_server(as_json: bool) -> None:
    _HANDLER.style = "json" if as_json else "timed"
    logging.getLogger("uvicorn").addHandler(_HANDLER)


def set_up_output(debug: bool, quiet: bool) -> None:
    global _results, _has_written
    _results, _has_written, _HANDLER.style = sys.stdout, False, "plain"
    logger.addHandler(_HANDLER)
    logger.setLevel(logging.DEBUG if debug else logging.WARNING if quiet else logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Scripts get UTF-8 whatever the locale. A terminal gets what it can show.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    warnings.filterwarnings("ignore", module="PIL")  # we report damaged and oversized images ourselves


@contextmanager
def results_only() -> Iterator[None]:
    """Keeps stdout for results, whatever a library prints, as Ray does when it loses a node."""
    with redirect_stdout(sys.stderr):
        yield


def is_debugging() -> bool:
    return logger.level == logging.DEBUG


def complain(message: str) -> None:
    logger.error("%s", message)


def has_written() -> bool:
    return _has_written


def write(text: str) -> None:
    global _has_written
    _has_written = True
    try:
        _results.write(text)
        _results.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), _results.fileno())  # or Python fails on it again at exit
        if isinstance(error, BrokenPipeError):
            raise typer.Exit from None  # the reader has all it wants, as `head` does
        raise VlmError(f"Cannot write the output: {error.strerror}.") from None


def write_json(value: object, indent: int | None = None) -> None:
    write(json.dumps(value, ensure_ascii=False, indent=indent) + "\n")


def aligned(rows: list[list[str]]) -> str:
    """Returns a table of names and numbers as plain text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in rows)


def write_table(headers: list[str], rows: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # In a pipe each row is one line, for grep.
    console = Console(markup=False, highlight=False, width=None if _results.isatty() else 1000)
    with console.capture() as captured:
        console.print(table)
    write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))
