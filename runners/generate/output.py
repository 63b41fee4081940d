"""The files that a ledger vouches for. One is replaced only if it is as the job left it, and only whole."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from vlm.core.errors import InputError
from vlm.runners.generate.files import AFRESH, digest_of, has_content, replacing
from vlm.runners.generate.formats import FORMATS, Rows
from vlm.runners.generate.ledger import Ledger
from vlm.runners.generate.migration import UNCHECKED
from vlm.runners.generate.notes import Result
from vlm.runners.generate.recipe import Recipe, difference, updated

logger = logging.getLogger(__name__)

_PIECE = 2**20


class OwnFile:
    """A file whose digests are among the ledger's facts."""

    def __init__(self, path: Path, ledger: Ledger, fact: str) -> None:
        self.path, self._ledger, self._fact = path, ledger, fact

    @property
    def digests(self) -> list[str]:
        """Those of what the job wrote to it. There are two if it stopped while it was replacing the file."""
        return list(self._ledger.fact(self._fact) or ())

    def is_edited(self) -> bool:
        return has_content(self.path) and digest_of(self.path) not in self.digests

    def replace(self, write: Callable[[Path], object], overwrite: bool) -> bool:
        """Writes the file anew. Says False, and leaves it alone, if it has been edited."""
        try:
            with replacing(self.path) as draft:
                write(draft)
                if not overwrite and self.is_edited():  # asked last, since writing may take long
                    raise FileExistsError
                digest = digest_of(draft)
                self._ledger.set_fact(self._fact, [digest, *self.digests])
        except FileExistsError:
            return False
        self._ledger.set_fact(self._fact, [digest])
        return True


def keep_copy(path: Path) -> None:
    """Sets aside a file from an earlier release, which kept nothing by which an edit to it could be seen."""
    names = (path.with_name(f"{path.name}.vlm-old{number or ''}") for number in range(1000))
    copy = next(name for name in names if not name.exists() or digest_of(name) == digest_of(path))
    with replacing(copy) as draft:
        shutil.copyfile(path, draft)
    logger.warning("An earlier release wrote %s. In case you have edited it, there is a copy in %s.", path, copy.name)


class OutputFile(OwnFile):
    """A job's rows. Until the job has once come to its end, each is added as it finishes; then only whole files follow.

    Before each line, the ledger is told the file's digest and that line. So what a crash leaves is known to be ours.
    """

    def __init__(self, path: Path, ledger: Ledger, overwrite: bool, written: Callable[[Result], list[Result]]) -> None:
        """`written` gives the rows that a result is written as."""
        super().__init__(path, ledger, "output")
        self._format, self._overwrite, self._written = FORMATS[path.suffix.lower()], overwrite, written
        self._file: BinaryIO | None = None
        self._hash, self._size, self._pending = hashlib.sha256(), 0, ""

    def resume(self, recipe: Recipe, checks_only: bool) -> None:
        """Readies the ledger and the file for a job with these settings, or raises before it has changed either."""
        ledger = self._ledger
        if not self._overwrite and UNCHECKED not in self.digests and self.is_edited():
            raise self._refusal()
        # Deleting the output starts again, unless it was moved away because of an edit.
        is_deleted = not self.path.exists() and self.digests and not ledger.fact("edited")
        if starts_again := bool(self._overwrite or is_deleted or not ledger.has_answers()):
            ledger.forget()
        self.check(recipe)
        if not checks_only:
            self._open(starts_again)

    def check(self, recipe: Recipe) -> None:
        """Raises if the answers so far were made with other settings, and otherwise stores these."""
        earlier = self._ledger.fact("recipe") or {}
        if not self._ledger.has_answers():
            earlier = {}
        elif change := difference(earlier, recipe):
            raise InputError(f"{self.path} was made with {change}. {AFRESH}")
        self._ledger.set_fact("recipe", updated(earlier, recipe))

    def _open(self, starts_again: bool) -> None:
        if UNCHECKED in self.digests and has_content(self.path) and not self._overwrite:
            keep_copy(self.path)
            self._ledger.set_fact("output", [digest_of(self.path)])
        if starts_again or not self.path.exists():
            self._write(lambda: (), self._overwrite)
            self._ledger.set_fact("adding", [self.path.stat().st_size, digest_of(self.path), ""])
        self._ledger.set_fact("edited", None)
        if self._format.line and (state := self._as_added()):
            self._hash, self._size = state
            os.truncate(self.path, self._size)  # a line that a crash cut short
            self._file = self.path.open("ab", buffering=0)

    def add(self, row_id: str, row: Result | None, is_first: bool) -> None:
        if self._file and self._format.line and row and is_first:
            self._pending = "".join(map(self._format.line, self._written(row)))
            self._note_progress()
            rest = line = _encoded(self._pending)
            while rest:
                rest = rest[self._file.write(rest) :]
            (longer := self._hash.copy()).update(line)
            self._hash, self._size, self._pending = longer, self._size + len(line), ""

    def finish(self) -> None:
        self.close()
        self._write(
            lambda: (own for row, notes in self._ledger.in_order() for own in self._written(notes.on(row))),
            overwrite=False,
        )
        self._ledger.set_fact("adding", None)

    def close(self) -> None:
        if file := self._file:
            self._file = None
            with file, suppress(Exception):  # the last note is true too, if the disk is full
                self._note_progress()

    def is_edited(self) -> bool:
        return super().is_edited() and not self._as_added()

    def _note_progress(self) -> None:
        self._ledger.set_fact("adding", [self._size, self._hash.hexdigest(), self._pending])

    def _as_added(self) -> tuple["hashlib._Hash", int] | None:
        """Returns the hash and the size of the file's whole lines, if it is as adding rows has left it."""
        if not (state := self._ledger.fact("adding")) or not self.path.exists():
            return None
        (size, digest, pending), running = state, hashlib.sha256()
        with self.path.open("rb") as file:
            for start in range(0, size, _PIECE):
                running.update(file.read(min(_PIECE, size - start)))
            rest = file.read(len(line := _encoded(pending)) + 1)
        if running.hexdigest() != digest or not line.startswith(rest):
            return None
        running.update(rest := rest if rest == line else b"")
        return running, size + len(rest)

    def _write(self, rows: Rows, overwrite: bool) -> None:
        if not self.replace(lambda draft: self._format.write(draft, rows), overwrite):
            raise self._refusal()

    def _refusal(self) -> InputError:
        if not self._ledger.has_answers():
            return InputError(f"{self.path} is not as vlm left it. {AFRESH}")
        self._ledger.set_fact("edited", True)
        remedy = "Move it away and run again, which keeps every answer so far; or add --overwrite to start again."
        return InputError(f"{self.path} is not as vlm left it. {remedy}")


def _encoded(line: str) -> bytes:
    return line.encode(errors="backslashreplace")
