"""The pages of PDFs and multi-page TIFFs."""

import hashlib
import io
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, summary
from vlm.core.requests import Detail, Media

_PDFIUM_TURN = threading.Lock()  # it is not safe from several threads
_POINTS_PER_INCH = 72


@dataclass(frozen=True)
class PageChoice:
    """The pages that --pages names, and the resolution to render them at."""

    ranges: tuple[range, ...] = ()  # none means every page
    dpi: int = 150


def parse_pages(text: str) -> tuple[range, ...]:
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r" *([1-9]\d*) *(?:(-) *(\d*) *)?", part)
        if not match or (match[3] and int(match[3]) < int(match[1])):
            raise InputError(f"--pages '{text}' should look like 1-3,7,10- and counts from 1.")
        ranges.append(range(int(match[1]), (int(match[3] or 2**31) if match[2] else int(match[1])) + 1))
    return tuple(ranges)


@dataclass(frozen=True)
class Page:
    """One page of a PDF or TIFF, not rendered yet."""

    source: Path | bytes  # bytes are a PDF's
    name: str
    number: int
    dpi: int

    def fingerprint(self) -> str:
        """Identifies the page's content without rendering it."""
        assert isinstance(self.source, Path)
        with _reading(self.name):
            return f"{file_digest(self.source)} {self.number} {self.dpi}"

    def render(self, settings: Settings, detail: Detail | None) -> Media:
        from vlm.inputs.decode import decode_image

        name = f"page {self.number} of {self.name}"
        with _reading(self.name), _open(self.source) as document:
            if _is_pdf(self.source):
                picture = self._draw(document, settings)
            else:
                document.seek(self.number - 1)
                picture = decode_image(Media(document, name), settings).copy()
        file = io.BytesIO()
        picture.save(file, "PNG", compress_level=1)  # a queue of pages is then small
        return Media(file.getvalue(), name, detail)

    def _draw(self, document: Any, settings: Settings) -> Any:
        document.init_forms()  # or what was typed into a form is not drawn
        page, scale = document[self.number - 1], self.dpi / _POINTS_PER_INCH
        if page.get_width() * page.get_height() * scale**2 > settings.max_image_pixels:
            raise InputError(f"Page {self.number} of {self.name} would be over max_image_pixels at {self.dpi} dpi.")
        with closing(page.render(scale=scale)) as bitmap:
            return bitmap.to_pil().copy()


def pages_of(source: Path | bytes, name: str, choice: PageChoice) -> list[Page] | None:
    """Lists a document's chosen pages, or returns None for a TIFF that is a single picture."""
    with _reading(name), _open(source) as document:
        count = len(document) if _is_pdf(source) else getattr(document, "n_frames", 1)
    if count == 1 and not _is_pdf(source):
        return None
    numbers = (n for n in range(1, count + 1) if not choice.ranges or any(n in wanted for wanted in choice.ranges))
    return [Page(source, name, number, choice.dpi) for number in numbers]


def file_digest(path: Path) -> str:
    status = path.stat()
    return _digest(path, status.st_size, status.st_mtime_ns)


def _is_pdf(source: Path | bytes) -> bool:
    return isinstance(source, bytes) or source.suffix.lower() == ".pdf"


@lru_cache(maxsize=16)
def _digest(path: Path, *_: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _open(source: Path | bytes) -> Iterator[Any]:
    if not _is_pdf(source):
        import PIL.Image

        with PIL.Image.open(source, formats=("TIFF", "JPEG", "PNG")) as picture:
            yield picture
        return
    import pypdfium2

    with _PDFIUM_TURN, closing(pypdfium2.PdfDocument(source)) as document:
        yield document


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # decoders raise every kind of error on a damaged file
        reason = getattr(error, "strerror", None) or f"it is truncated or damaged ({summary(error)})"
        if "password" in reason:
            reason = "it is encrypted. Save a copy without the password"
        raise InputError(f"Cannot read {name}: {reason}.") from None
