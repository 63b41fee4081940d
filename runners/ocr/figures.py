"""A document's pictures, cut out of its pages."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from vlm.core.errors import InputError
from vlm.inputs.documents import FIGURES_ENDING
from vlm.inputs.ink import Pose
from vlm.runners.generate.files import replacing
from vlm.runners.ocr.blocks import PICTURES, Block, ReadPage
from vlm.runners.ocr.reading import Sheet, crop
from vlm.runners.ocr.writing import Figures

Sheets = Callable[[int], Sheet]  # by a page's number


def _cutter(pages: Sequence[ReadPage], sheets: Sheets) -> tuple[dict[int, ReadPage], Callable[[Block], bytes | None]]:
    """Returns each picture's page by the block's id, and what cuts one out, if its source can still be read."""
    owners = {id(block): page for page in pages for block in page.blocks if block.type in PICTURES and block.box}

    @lru_cache(maxsize=1)
    def upright(number: int, pose: Pose) -> Any:
        return sheets(number).picture(pose)

    def cut(block: Block) -> bytes | None:
        page = owners.get(id(block))
        try:
            return crop(upright(page.number, Pose(page.turn, page.skew)), block.box) if page and block.box else None
        except InputError:
            return None

    return owners, cut


def embedded_figures(pages: Sequence[ReadPage], sheets: Sheets) -> Figures:
    _, cut = _cutter(pages, sheets)
    return lambda block: f"data:image/png;base64,{base64.b64encode(data).decode()}" if (data := cut(block)) else None


def saved_figures(pages: Sequence[ReadPage], sheets: Sheets, beside: Path, digest: str) -> Figures:
    """Saves each in a folder beside a document's file. A name stands for its content, so no file is ever replaced."""
    (owners, cut), folder = _cutter(pages, sheets), beside.with_suffix(FIGURES_ENDING)

    def address(block: Block) -> str | None:
        if not (page := owners.get(id(block))):
            return None
        mark = hashlib.sha256(repr((digest, page.size, page.turn, page.skew, block.box)).encode()).hexdigest()[:8]
        if not (path := folder / f"page-{page.number}-{mark}.png").exists():
            if not (data := cut(block)):
                return None
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(data)
        return quote(f"{folder.name}/{path.name}", errors="surrogateescape")

    return address
