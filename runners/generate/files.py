"""A job's files: the output, sidecars and the report. One that is not ours is never replaced unasked."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from vlm.core.errors import InputError, shorten
from vlm.runners.generate.formats import CSV_HEADER, REPORT_MARK, Result, as_csv, as_jsonl
from vlm.runners.generate.ledger import Ledger

_FORMATS: dict[str, tuple[str, Callable[[Result], str]]] = {
    ".jsonl": ("", as_jsonl),
    ".ndjson": ("", as_jsonl),
    ".csv": (CSV_HEADER, as_csv),
}
_AFRESH = "Add --overwrite to start again, or pick another --output."


@dataclass(frozen=True)
class Destinations:
    """The files that a job writes."""

    output: Path | None = None
    sidecar: str | None = None
    report: Path | None = None
    overwrite: bool = False

    def check(self, inputs: Iterable[str]) -> None:
        if self.output and self.output.suffix.lower() not in _FORMATS:
            raise InputError("--output must end in .jsonl or .csv. Without it, rows go to stdout.")
        if self.sidecar and (self.sidecar[0] != "." or "/" in self.sidecar or len(self.sidecar) < 2):
            raise InputError("--sidecar is the ending of each caption's name, such as .txt.")
        targets = [path.resolve() for path in (self.output, self.report) if path]
        if len(set(targets)) < len(targets) or not {Path(given).resolve() for given in inputs}.isdisjoint(targets):
            raise InputError("--input, --output and --report must be different files.")
        for path in targets:
            if not path.parent.is_dir() or path.is_dir():
                raise InputError(
                    f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder is missing'}."
                )
            if reason := _why_read_only(path) or (
                path == targets[0] and self.output and _why_read_only(ledger_path(path))
            ):
                raise InputError(f"Cannot write {path}: {reason}.")
        if self.report and _has_content(self.report) and not self.overwrite:
            with self.report.open("rb") as page:
                if page.read(len(REPORT_MARK)) != REPORT_MARK.encode():
                    raise InputError(f"{self.report} is not a report of vlm's. Pick another --report, or remove it.")
        if self.output and _has_content(self.output) and not self.overwrite and not ledger_path(self.output).exists():
            raise InputError(f"{self.output} exists, with no {ledger_path(self.output).name} to resume from. {_AFRESH}")

    def is_own(self, path: Path) -> bool:
        """Says whether a file is one that the job writes."""
        names = [own.name for own in (self.output, self.report) if own]
        is_sidecar = self.sidecar and path.name.lower().endswith(self.sidecar.lower())
        return bool(is_sidecar) or any(path.name == name or path.name.startswith(f"{name}.vlm") for name in names)


def _why_read_only(path: Path) -> str | None:
    if os.statvfs(path.parent).f_flag & os.ST_RDONLY:
        return "its file system is read-only"
    if not os.access(path.parent, os.W_OK):
        return "its folder is read-only"
    return f"{path.name} is read-only" if path.exists() and not os.access(path, os.W_OK) else None


def why_unwritable(error: OSError | sqlite3.Error, output: Path | None) -> str:
    """Returns the system's reason. SQLite keeps it to itself, so a write like the ledger's is tried again."""
    if isinstance(error, sqlite3.Error):
        folder = output.parent if output else None
        longest = max((one.stat().st_size for one in folder.glob("*.vlm*")), default=0) if folder else 0
        try:
            with TemporaryFile(dir=folder) as file:
                file.seek(longest)
                file.write(bytes(2**20))
        except OSError as cause:
            error = cause
    return getattr(error, "strerror", None) or str(error)


def ledger_path(output: Path) -> Path:
    return output.with_name(output.name + ".vlm")


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def replace_file(path: Path, pieces: Iterable[str]) -> None:
    """Writes a file all at once, or not at all."""
    path = path.resolve()
    draft = path.with_name(f".{path.name[-60:]}.vlm-draft")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.writelines(pieces)
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # the draft's name would mean nothing
    finally:
        with suppress(OSError):
            draft.unlink()


def caption(row: Result) -> str:
    return str(row["text"]).lstrip().rstrip("\n") + "\n"


class OutputFile:
    """The ledger holds the results. This file follows it as rows finish, and is put in order at the end."""

    def __init__(self, path: Path, ledger: Ledger, recipe: dict[str, Any], overwrite: bool) -> None:
        self._path, self._ledger = path, ledger
        self._header, self._format = _FORMATS[path.suffix.lower()]
        earlier = ledger.fact("recipe")
        if overwrite or not path.exists() or (earlier is None and not _has_content(path)):
            ledger.forget_results()
        elif earlier is None or ledger.fact("output") not in (None, self._digest()):
            raise InputError(f"{path} is not as vlm left it. {_AFRESH}")
        elif not ledger.has_answers():
            ledger.forget_results()
        elif changed := [name for name in recipe | earlier if recipe.get(name) != earlier.get(name)]:
            was, now = (shorten(repr(values.get(changed[0])), 60) for values in (earlier, recipe))
            raise InputError(f"{path} was made with {changed[0]} {was}, and now that is {now}. {_AFRESH}")
        ledger.set_fact("output", None)
        ledger.set_fact("recipe", recipe)
        self._write(ledger.earlier_results())  # without a line that a crash cut short
        self._file = path.open("a", encoding="utf-8", errors="backslashreplace", newline="")

    def append(self, row: Result) -> None:
        self._file.write(self._format(row))
        self._file.flush()

    def finish(self) -> None:
        self._write(row for row, _ in self._ledger.in_order())
        self._ledger.set_fact("output", self._digest())

    def close(self) -> None:
        self._file.close()

    def _write(self, rows: Iterable[Result]) -> None:
        replace_file(self._path, chain([self._header], map(self._format, rows)))

    def _digest(self) -> str:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
