"""The pages of PDFs and multi-page TIFFs."""

import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, summary
from vlm.core.interest import stop_if_unwanted
from vlm.core.requests import Detail, Media
from vlm.inputs.kinds import OPENING_BYTES, TIFF_OPENINGS, is_pdf

if TYPE_CHECKING:
    from vlm.inputs.pdf_words import TextLayer

FIGURES_ENDING = ".figures"  # of the folder in which `vlm ocr` saves a document's pictures


@dataclass(frozen=True)
class PageChoice:
    """The pages that --pages names, and the resolution to render them at."""

    ranges: tuple[range, ...] = ()  # none means every page
    dpi: int = 150

    def __contains__(self, number: int) -> bool:
        return not self.ranges or any(number in wanted for wanted in self.ranges)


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

    source: Path | bytes
    name: str
    number: int  # from 1
    index: int  # from 0, and in a TIFF among all its frames, previews included
    dpi: int

    def fingerprint(self) -> str:
        """Identifies the page's content without rendering it."""
        with _reading(self.name):
            source = self.source
            digest = file_digest(source) if isinstance(source, Path) else hashlib.sha256(source).hexdigest()
            return f"{digest} {self.index + 1} {self.dpi}"

    def words(self, settings: Settings) -> "TextLayer":
        """Returns the page's text layer. A TIFF, like most scans, has none."""
        from vlm.inputs.pdf_words import TextLayer, page_words

        with _reading(self.name), _open(self.source, settings) as document:
            return TextLayer() if hasattr(document, "seek") else page_words(document, self.index)

    def render(self, settings: Settings, detail: Detail | None) -> Media:
        from vlm.inputs.decode import decode_image

        name = f"page {self.number} of {self.name}"
        stop_if_unwanted()
        with _reading(name), _open(self.source, settings) as document:
            if hasattr(document, "seek"):
                document.seek(self.index)
                picture = decode_image(Media(document, name), settings).copy()
            else:
                from vlm.inputs.pdf import draw_page

                try:
                    picture = draw_page(document, self.index, self.dpi, settings.max_image_pixels)
                except InputError as error:
                    raise InputError(f"Cannot draw {name}: {error}.") from None
        return Media(as_png(picture), name, detail)


def as_png(picture: Any) -> bytes:
    """Compresses a page quickly, so that a queue of them is small."""
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def pages_of(source: Path | bytes, name: str, choice: PageChoice, settings: Settings) -> list[Page] | None:
    """Lists a document's chosen pages, or returns None for a single picture. The content decides which it is."""
    with _reading(name):
        opening = _opening(source)
        if opening.startswith(TIFF_OPENINGS):
            if len(indices := _tiff_pages(source, settings)) <= 1:
                return None
        elif is_pdf(opening):
            with _open(source, settings) as document:
                indices = list(range(len(document)))
        else:
            return None
    pages = (Page(source, name, number, index, choice.dpi) for number, index in enumerate(indices, start=1))
    return [page for page in pages if page.number in choice]


def _tiff_pages(source: Path | bytes, settings: Settings) -> list[int]:
    from PIL import UnidentifiedImageError

    from vlm.inputs.scans import page_frames

    try:
        with _open(source, settings) as picture:
            return page_frames(picture)
    except UnidentifiedImageError:
        return []  # decoding it names the cause


def file_digest(path: Path) -> str:
    status = path.stat()
    return _digest(path, status.st_size, status.st_mtime_ns)


def _opening(source: Path | bytes) -> bytes:
    if isinstance(source, bytes):
        return source[:OPENING_BYTES]
    with source.open("rb") as file:
        return file.read(OPENING_BYTES)


@lru_cache(maxsize=16)
def _digest(path: Path, *_: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _open(source: Path | bytes, settings: Settings) -> AbstractContextManager[Any]:
    """Opens a PDF with PDFium, and a TIFF with Pillow. Both are slow to import."""
    if not _opening(source).startswith(TIFF_OPENINGS):
        from vlm.inputs.pdf import open_pdf

        return open_pdf(source)
    import PIL.Image

    from vlm.inputs.decode import allow_pixels

    return PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=allow_pixels(settings))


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
