"""Writes each document as its last page arrives. A file that is not as `vlm ocr` left it is never replaced unasked."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vlm.core.errors import InputError
from vlm.runners.generate.files import AFRESH, digest_of, ledger_path, replace_file, why_read_only
from vlm.runners.generate.ledger import Ledger
from vlm.runners.generate.notes import Result
from vlm.runners.ocr.documents import Document
from vlm.runners.ocr.writing import ENDINGS, read_page, write_document

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    """Where the documents go: a folder, one file for one document, or with no path, stdout."""

    path: Path | None
    to: str
    overwrite: bool

    @property
    def is_file(self) -> bool:
        return bool(self.path and self.path.suffix.lower() in ENDINGS.values() and not self.path.is_dir())

    @property
    def ledger(self) -> Path | None:
        return self.path and (ledger_path(self.path) if self.is_file else self.path / ".ocr.vlm")

    def file_of(self, document: Document) -> Path | None:
        return self.path and (self.path if self.is_file else self.path / (document.stem + ENDINGS[self.to]))

    def check(self, documents: Sequence[Document]) -> None:
        if not self.path or not self.ledger:
            return
        if self.is_file and len(documents) > 1:
            raise InputError(
                f"--output {self.path} is one file, and there are {len(documents)} documents. Name a folder."
            )
        nearest = next(
            path for path in (self.ledger.absolute(), *self.ledger.absolute().parents) if path.parent.exists()
        )
        if reason := why_read_only(nearest) if nearest.parent.is_dir() else f"{nearest.parent} is not a folder":
            raise InputError(f"Cannot write {self.path}: {reason}.")

    def check_files(self, documents: Sequence[Document], ledger: Ledger) -> None:
        for path in filter(None, map(self.file_of, documents)):
            if path.exists() and not self.overwrite and ledger.fact(self.fact_of(path)) is None:
                raise InputError(f"{path} exists, and vlm ocr did not write it. {AFRESH}")

    def fact_of(self, path: Path) -> str:
        """Names the ledger's fact that has the digests of what was written to this file."""
        assert self.ledger
        return f"file {path.relative_to(self.ledger.parent).as_posix()!a}"


class DocumentWriter:
    """A job's sink for pages."""

    def __init__(
        self,
        documents: Sequence[Document],
        place: Place,
        answer_format: str,
        ledger: Ledger,
        show: Callable[[str], None],
    ) -> None:
        self._place, self._format, self._ledger, self._show = place, answer_format, ledger, show
        self._owners = {one.row_id(number): one for one in documents for number in one.pages}
        self._left = {one.stem: len(one.pages) for one in documents}
        self._unshown = list(reversed(documents))
        self.problems = 0

    def append(self, row: Result) -> None:
        self.skip(row["id"])

    def skip(self, row_id: str) -> None:
        document = self._owners[row_id]
        self._left[document.stem] -= 1
        if path := self._place.file_of(document):
            if not self._left[document.stem]:
                self._store(path, self._text(document))
            return
        while self._unshown and not self._left[self._unshown[-1].stem]:
            text = self._text(self._unshown.pop())
            self._show(text + "\n" if self._unshown and self._place.to != "json" else text)

    def _text(self, document: Document) -> str:
        rows = {number: self._ledger.result(document.row_id(number)) or {} for number in document.pages}
        pages = [read_page(number, row, self._format) for number, row in rows.items()]
        for page in pages:
            self.problems += bool(page.problem)
            if page.problem and not rows[page.number]["error"]:  # the job has named those
                logger.error("%s: %s", document.name, page.problem)
        return write_document(str(document.name), pages, self._place.to)

    def _store(self, path: Path, text: str) -> None:
        fact, digest = self._place.fact_of(path), hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
        ours, found = self._ledger.fact(fact) or [], digest_of(path) if path.exists() else None
        if found not in (None, digest, *ours) and not self._place.overwrite:
            if digest not in ours:
                self.problems += 1
                logger.error("%s has been edited, so its new text is not written. Move it away, and run again.", path)
        elif found != digest:
            self._ledger.set_fact(fact, [digest, *filter(None, [found])])  # either is ours, wherever a crash falls
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, [text])
            self._ledger.set_fact(fact, [digest])
