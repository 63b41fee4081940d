"""Writes each document as its last page arrives. Another document's text, or a worse one, replaces no file."""

import hashlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import eq
from pathlib import Path

from vlm.core.errors import InputError
from vlm.inputs.documents import file_digest
from vlm.inputs.rows import Row
from vlm.runners.generate.files import AFRESH, Destinations, digest_of, has_content, ledger_path, why_read_only
from vlm.runners.generate.ledger import Ledger
from vlm.runners.generate.notes import Result
from vlm.runners.generate.output import OwnFile
from vlm.runners.generate.recipe import Recipe, difference, updated
from vlm.runners.ocr.blocks import ReadPage
from vlm.runners.ocr.documents import Document, rows_of
from vlm.runners.ocr.figures import Sheets, embedded_figures, saved_figures
from vlm.runners.ocr.reading import Sheet, page_of
from vlm.runners.ocr.writing import ENDINGS, OcrResult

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

    def check(self, documents: Sequence[Document], report: Path | None) -> None:
        files = (path.resolve() for one in documents for path in (one.source, self.file_of(one)) if path and report)
        if report and report.resolve() in files:
            raise InputError("--report must be a file of its own.")
        if report and not (self.path and report.parent.resolve() == self.path.resolve()):
            Destinations(report=report).check(())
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


class DocumentFile(OwnFile):
    """One document's file. The ledger also has the source that it was read from, and how well each page was read."""

    def __init__(self, document: Document, path: Path, place: Place, ledger: Ledger) -> None:
        assert place.ledger
        name = f"{path.relative_to(place.ledger.parent).as_posix()!a}"
        super().__init__(path, ledger, f"file {name}")
        self._document, self._overwrite, self._about = document, place.overwrite, f"about {name}"
        source = document.source.resolve()
        # The first holds when the output moves alone, and the second when both move together.
        self._paths = [str(source), os.path.relpath(source, place.ledger.parent.resolve())]

    def check(self, is_answered: Callable[[Row], bool]) -> None:
        """Raises if the file is not this document's."""
        if self._overwrite or not has_content(self.path):
            return
        if not self.digests:
            raise InputError(f"{self.path} exists, and vlm ocr did not write it. {AFRESH}")
        about, source = self._ledger.fact(self._about), self._document.source
        if about and (any(map(eq, about["paths"], self._paths)) or about["digest"] == self.source_digest()):
            return
        if not about and any(map(is_answered, self._document.pages.values())):  # version 1 kept no source
            answers = {n: self._ledger.answers(self._document.row_id(n)) for n in self._document.pages}
            self._describe({n: _quality(rows[0]) for n, rows in answers.items() if rows})
            return
        owner = about["paths"][0] if about else f"another document, or of {source} before it changed"
        raise InputError(
            f"{self.path} has the text of {owner}. To read {source} too, move {self.path.name} away or pick "
            "another --output. --overwrite replaces it."
        )

    def store(self, text: str, rows: dict[int, Result]) -> str | None:
        """Writes the text, or says why the file stays as it is."""
        qualities, content = {n: _quality(row) for n, row in rows.items()}, text.encode(errors="backslashreplace")
        digest = hashlib.sha256(content).hexdigest()
        if has_content(self.path) and not self._overwrite:
            if digest == digest_of(self.path) or (self.digests == [digest] and self.is_edited()):
                self._ledger.set_fact(self._fact, [digest])
                self._describe(qualities)
                return None
            if worse := self._worse_pages(qualities):
                return f"{self.path} stays as it is: it has page {worse[0]}, which this run has not read as well."
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not has_content(self.path):
            self._describe({})
        if not self.replace(lambda draft: draft.write_bytes(content), self._overwrite):
            return f"{self.path} has been edited, so its new text is not written. Move it away, and run again."
        self._describe(qualities)
        return None

    def _worse_pages(self, qualities: dict[int, int]) -> list[int]:
        """Returns the file's pages that the new text would spoil. A source that was read well may have lost some."""
        pages, is_readable = self._document.pages, any(qualities.values())
        earlier = ((int(n), quality) for n, quality in (self._ledger.fact(self._about) or {}).get("pages", {}).items())
        return [n for n, quality in earlier if quality > qualities.get(n, 0) and (n in pages or not is_readable)]

    def _describe(self, qualities: dict[int, int]) -> None:
        self._ledger.set_fact(self._about, {"paths": self._paths, "digest": self.source_digest(), "pages": qualities})

    def source_digest(self) -> str | None:
        with suppress(OSError):
            return file_digest(self._document.source)
        return None


def _quality(row: Result) -> int:
    """Returns 0 for a page that failed, 1 for one that was cut short, and 2 for a whole one."""
    return 0 if row["error"] else 2 if row["finish_reason"] == "stop" else 1


def check_recipe(ledger: Ledger, recipe: Recipe, documents: Sequence[Document], place: Place, afresh: bool) -> None:
    """Raises unless these documents may be read with these settings. `afresh` forgets their pages, and no others."""
    usual = ledger.fact("recipe") if ledger.has_answers() and not afresh else None
    with ledger.transaction():
        for name in (str(document.name) for document in documents):
            if afresh:
                ledger.forget(name)
            earlier = ledger.fact(f"recipe {name!a}") if ledger.has_answers(name) else usual
            if earlier and (change := difference(earlier, recipe)):
                raise InputError(f"{place.path} was made with {change}. {AFRESH}")
            ledger.set_fact(f"recipe {name!a}", updated(earlier, recipe))
        if not usual or not difference(usual, recipe):
            ledger.set_fact("recipe", updated(usual, recipe))


class DocumentWriter:
    """A job's sink for pages."""

    def __init__(
        self,
        documents: Sequence[Document],
        place: Place,
        markup: str,
        ledger: Ledger,
        sheet: Callable[[Row], Sheet],
        show: Callable[[str], None],
    ) -> None:
        self._place, self._markup, self._ledger, self._sheet, self._show = place, markup, ledger, sheet, show
        paths = ((document, place.file_of(document)) for document in documents)
        self.files = {document.stem: DocumentFile(document, path, place, ledger) for document, path in paths if path}
        # A page that --pages leaves out stays in the file if it has been read before.
        self.rows = [row for row in rows_of(documents) if row.is_wanted or ledger.answers(row.id)]
        self._owners = {one.row_id(number): (one, number) for one in documents for number in one.pages}
        self._left = Counter(self._owners[row.id][0].stem for row in self.rows)
        self._results: dict[str, dict[int, Result]] = defaultdict(dict)
        self._unshown = list(reversed(documents))
        self.problems, self.doubtful = 0, set[str]()  # the ids of pages

    def add(self, row_id: str, row: Result | None, is_first: bool) -> None:
        document, number = self._owners[row_id]
        self._left[document.stem] -= 1
        if row:
            self._results[document.stem][number] = row
        if file := self.files.get(document.stem):
            if not self._left[document.stem]:
                rows = dict(sorted(self._results.pop(document.stem).items()))
                if problem := file.store(self._text(document, rows), rows):
                    self.problems += 1
                    logger.error("%s", problem)
            return
        while self._unshown and not self._left[self._unshown[-1].stem]:
            document = self._unshown.pop()
            text = self._text(document, dict(sorted(self._results.pop(document.stem).items())))
            self._show(text + "\n" if self._unshown and self._place.to != "json" else text)

    def doubtful_first(self) -> Iterator[tuple[str, ReadPage, Sheets]]:
        """Yields this run's pages, each with its document's name."""
        for is_wanted in (True, False):
            for row, _ in self._ledger.in_order():
                if row["id"] in self._owners and is_wanted == (row["id"] in self.doubtful or _quality(row) < 2):
                    document, number = self._owners[row["id"]]
                    yield str(document.name), self._page(document, number, row), self._sheets(document)

    def _sheets(self, document: Document) -> Sheets:
        return lambda number: self._sheet(document.pages[number])

    def _page(self, document: Document, number: int, row: Result) -> ReadPage:
        sheet = None
        with suppress(InputError):
            sheet = None if row["error"] or "page" in row else self._sheets(document)(number)
        return page_of(number, row, self._markup, sheet)

    def _text(self, document: Document, rows: dict[int, Result]) -> str:
        pages, file = [self._page(document, number, row) for number, row in rows.items()], self.files.get(document.stem)
        for page in (page for page in pages if document.pages[page.number].is_wanted):
            self.problems += bool(page.problem)
            self.doubtful |= {document.row_id(page.number)} if page.is_doubtful else set()
            if page.problem and not rows[page.number]["error"]:  # the job has named those
                logger.error("%s: %s", document.name, page.problem)
        result, sheets = OcrResult(str(document.name), pages), self._sheets(document)
        if self._place.to == "html":
            result = replace(result, figures=embedded_figures(pages, sheets))
        elif file and self._place.to != "text":
            result = replace(result, figures=saved_figures(pages, sheets, file.path, file.source_digest() or ""))
        return str(getattr(result, self._place.to)())
