"""Opens a document that a caller names, for Python and the server."""

from dataclasses import dataclass
from pathlib import Path

from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.requests import Media, Request
from vlm.inputs.documents import Page, PageChoice, pages_of
from vlm.inputs.sources import file_bytes
from vlm.runners.generate.drive import Steps
from vlm.runners.ocr.asking import Asking
from vlm.runners.ocr.reading import Sheet, read_page


@dataclass(frozen=True)
class OpenDocument:
    """A PDF, a scan or a photo, with the pages that are wanted of it."""

    media: Media
    pages: dict[int, Page | None]  # by number. A single picture is None
    settings: Settings

    @classmethod
    def of(cls, media: Media, choice: PageChoice, settings: Settings) -> "OpenDocument":
        if media.video_format:
            raise InputError(f"{media.name} is a video. Give a PDF, a scan or a photo.")
        content = media.content if isinstance(media.content, Path) else file_bytes(media, settings)
        listed = None if content is None else pages_of(content, media.name, choice, settings)
        pages = {page.number: page for page in listed} if listed is not None else {1: None} if 1 in choice else {}
        if not pages:
            raise InputError(f"{media.name} has none of those pages.", "pages")
        return cls(media, pages, settings)  # type: ignore[arg-type]

    def sheet(self, number: int) -> Sheet:
        page = self.pages[number]
        return Sheet.of(page.render(self.settings, self.media.detail) if page else self.media, self.settings, page)

    def steps(self, number: int, asking: Asking, like: Request) -> Steps:
        """Draws the page only when its first request is asked for."""
        return (yield from read_page(like, self.sheet(number), asking))
