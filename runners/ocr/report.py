"""Each page beside its reading, with the doubts marked on both."""

import base64
import io
from collections.abc import Iterable, Iterator
from html import escape

from vlm.core.errors import InputError
from vlm.inputs.ink import Pose
from vlm.runners.generate.report import drawn_boxes, report_opening
from vlm.runners.ocr.blocks import ReadPage
from vlm.runners.ocr.figures import Sheets
from vlm.runners.ocr.writing import html_of

_SIDE = 1100
_STYLE = """<style>
body { max-width: 90rem; }
article { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); }
@media (max-width: 50rem) { article { display: block; } }
article > h2 { grid-column: 1 / -1; }
article > div:nth-child(2) { width: auto; max-width: none; }
img { max-height: none; }
.block { padding: 0 .5rem; border-left: 3px solid transparent; overflow-wrap: anywhere; }
.block h1, .block h2 { font-size: 1.1rem; opacity: 1; }
.doubtful { border-color: #d93025; } .doubt { color: #d93025; font-size: .9rem; }
td, th { border: 1px solid #8885; text-align: left; overflow-wrap: normal; }
pre { white-space: pre-wrap; } ul, ol { margin: 0; }
</style>"""


def report_page(about: list[str], pages: Iterable[tuple[str, ReadPage, Sheets]]) -> Iterator[str]:
    yield from report_opening(about)
    yield _STYLE
    for name, page, sheets in pages:
        turned = f", turned by {page.turn + page.skew:g}°" if page.turn or page.skew else ""
        reading = "".join(map(_block, range(1, len(page.blocks) + 1), [page] * len(page.blocks)))
        problem = f'<p class="doubt">{escape(page.problem)}</p>' if page.problem else ""
        title, text = f"{escape(name)}, page {page.number}{turned}", problem + reading or "<p>It is blank.</p>"
        yield f"<article><h2>{title}</h2><div>{_picture(page, sheets)}</div><div>{text}</div></article>\n"


def _block(number: int, page: ReadPage) -> str:
    block = page.blocks[number - 1]
    notes = [f'Repaired from the PDF: "{one.was}" became "{one.now}".' for one in block.repairs]
    label = f'<p class="doubt">Box {number}</p>' if block.doubts and block.box else ""
    asides = "".join(f'<p class="aside">{escape(note)}</p>' for note in notes)
    return f'<div class="block{" doubtful" * bool(block.doubts)}">{label}{html_of(block)}{asides}</div>'


def _picture(page: ReadPage, sheets: Sheets) -> str:
    try:
        picture = sheets(page.number).picture(Pose(page.turn, page.skew)).copy()
    except InputError:
        return ""
    picture.thumbnail((_SIDE, _SIDE))
    picture.save(file := io.BytesIO(), "JPEG", quality=70)
    boxes = [
        (block.box, str(n) * bool(block.doubts), bool(block.doubts))
        for n, block in enumerate(page.blocks, 1)
        if block.box
    ]
    return drawn_boxes(f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">', boxes)
