"""A PDF page's own words, with their places."""

import ctypes
import math
import unicodedata
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from pypdfium2 import raw

from vlm.inputs.ink import Box
from vlm.inputs.pdf import UNSEEN, init_forms

RAISED = "\ue010"  # before each letter of a superscript
UNKNOWN = "\ufffd"
_SOFT_HYPHENS = "\x02\xad\ufffe"  # as PDFium marks one at a line's end
_GRID = 100_000


@dataclass(frozen=True, eq=False)
class Word:
    """A run of letters with no space in it."""

    text: str
    box: Box
    goes_on: bool = False  # after a hyphen, on the next line


@dataclass(frozen=True)
class TextLayer:
    """A page's words, in the file's order."""

    words: list[Word] = field(default_factory=list)
    is_printed: bool = False  # they are what the page shows, and not what a scanner has recognised
    turn: int = 0  # anticlockwise, in degrees, after which most of them are upright


def page_words(document: Any, index: int) -> TextLayer:
    """Reads the words as the page is drawn, with its filled fields. It leaves the open document changed."""
    init_forms(document)
    with closing(document[index]) as page:
        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
    with closing(document[index]) as page, closing(page.get_textpage()) as text:
        reader = _Reader(page, text)
        for place in range(text.count_chars()):
            reader.add(place)
        reader.end_word()
        (width, height), letters = page.get_size(), reader.turns.total()
        images = (one for one in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
        is_scan = reader.unseen > letters / 2 or any(_area(one) > 0.7 * width * height for one in images)
        words = [word for word in reader.words if is_scan or word not in reader.hidden]
        return TextLayer(words, letters > 0 and not is_scan, reader.turns.most_common(1)[0][0] if letters else 0)


def _area(image: Any) -> float:
    """The forms around an image may scale it, but seldom do."""
    edges = [ctypes.c_float() for _ in range(4)]
    raw.FPDFPageObj_GetBounds(image, *edges)
    return (edges[2].value - edges[0].value) * (edges[3].value - edges[1].value)


class _Reader:
    def __init__(self, page: Any, text: Any) -> None:
        self._page, self._text, self._rotation = page, text, page.get_rotation()
        self.words, self.turns, self.unseen = list[Word](), Counter[int](), 0
        self._letters, self._boxes, self._is_unseen, self.hidden = "", list[Box](), False, set[Word]()
        self._base: tuple[float, float] | None = None  # the baseline and the size of the last letter on it

    def add(self, place: int) -> None:
        text, code = self._text, raw.FPDFText_GetUnicode(self._text, place)
        letter = chr(code) if code < 0x110000 else UNKNOWN
        if letter.isspace() or raw.FPDFText_IsGenerated(text, place) == 1:
            return self.end_word()
        left, bottom, right, top = box = text.get_charbox(place)
        angle = raw.FPDFText_GetCharAngle(text, place)
        self.turns[(round(math.degrees(angle) / 90) * 90 + self._rotation) % 360] += 1
        run = raw.FPDFText_GetTextObject(text, place)
        self._is_unseen = bool(run) and raw.FPDFTextObj_GetTextRenderMode(run) in UNSEEN
        self.unseen += self._is_unseen
        if letter in _SOFT_HYPHENS:
            self._boxes.append(box)
            return self.end_word(goes_on=True)
        is_surrogate = 0xD800 <= code < 0xE000
        if (unicodedata.category(letter)[0] == "C" and not is_surrogate) or raw.FPDFText_HasUnicodeMapError(
            text, place
        ) == 1:
            letter = UNKNOWN
        is_raised, last = self._is_raised(place, angle), self._boxes[-1] if self._boxes else box
        apart = max(left - last[2], last[0] - right, bottom - last[3], last[1] - top)
        if self._base and apart > self._base[1]:
            self.end_word()
        self._letters += RAISED * is_raised + letter
        return self._boxes.append(box)

    def end_word(self, goes_on: bool = False) -> None:
        if self._letters:
            lefts, bottoms, rights, tops = zip(*self._boxes, strict=True)
            xs, ys = zip(self._shown(min(lefts), min(bottoms)), self._shown(max(rights), max(tops)), strict=True)
            text = self._letters.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            self.words.append(Word(text, (min(xs), min(ys), max(xs), max(ys)), goes_on))
            self.hidden.update(self.words[-1:] if self._is_unseen else ())
        self._letters, self._boxes = "", []

    def _is_raised(self, place: int, angle: float) -> bool:
        x, y, matrix = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX()
        raw.FPDFText_GetCharOrigin(self._text, place, x, y)
        raw.FPDFText_GetMatrix(self._text, place, matrix)
        size = abs(raw.FPDFText_GetFontSize(self._text, place)) * math.hypot(matrix.c, matrix.d)
        baseline = y.value * math.cos(angle) + x.value * math.sin(angle)
        if self._base and size < 0.85 * self._base[1] and abs(rise := baseline - self._base[0]) < 0.7 * self._base[1]:
            return rise > 0.2 * self._base[1]
        self._base = baseline, size
        return False

    def _shown(self, x: float, y: float) -> tuple[float, float]:
        across, down = ctypes.c_int(), ctypes.c_int()
        raw.FPDF_PageToDevice(self._page, 0, 0, _GRID, _GRID, 0, x, y, across, down)
        return across.value / _GRID, down.value / _GRID
