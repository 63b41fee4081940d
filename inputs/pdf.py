"""Draws a PDF's page as a viewer does, or says what would be missing from it."""

import ctypes
import io
import re
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pypdfium2
from pypdfium2 import raw

from vlm.core.errors import InputError

_PDFIUM_TURN = threading.Lock()  # it is not safe from several threads
_POINTS_PER_INCH = 72
_USER_UNIT = re.compile(rb"/Type/Page/UserUnit ([\d.]+)( 0 R)?")
UNSEEN = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)  # as is a scan's layer of recognised text
_FIRST_UNUSUAL = 0x250  # PDFium's own fonts have the Latin letters


@contextmanager
def open_pdf(source: Path | bytes) -> Iterator[Any]:
    with _PDFIUM_TURN, closing(pypdfium2.PdfDocument(source)) as document:
        yield document


def draw_page(document: Any, index: int, dpi: int, most_pixels: int) -> Any:
    """Returns the page as a PIL image. It leaves the open document changed."""
    scale = dpi / _POINTS_PER_INCH * _user_unit(document, index)
    width, height = document.get_page_size(index)
    if width * height * scale**2 > most_pixels:
        raise InputError(f"at {dpi} dpi it would be over max_image_pixels. Lower --dpi")
    init_forms(document)
    with closing(document[index]) as page, closing(page.render(scale=scale)) as bitmap:
        picture = bitmap.to_pil().copy()
        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)  # so that the text of fields and notes is checked too
    with closing(document[index]) as page:
        _check_fonts(page)
    return picture


def init_forms(document: Any) -> None:
    """Makes filled fields show. A page that was copied out of its form has fields in a document that has no form."""
    if not document.init_forms():
        config = raw.FPDF_FORMFILLINFO(version=2)
        if environment := raw.FPDFDOC_InitFormFillEnvironment(document, config):
            document.formenv = pypdfium2.PdfFormEnv(environment, config)


def _user_unit(document: Any, index: int) -> float:
    """Returns the page's unit in points. PDFium has no call for it, but writes it in plain text in a copy."""
    with closing(pypdfium2.PdfDocument.new()) as copy:
        copy.import_pages(document, [index])
        copy.save(file := io.BytesIO())
    found = _USER_UNIT.search(file.getbuffer())
    if found and found[2]:  # the number of the object that holds it
        found = re.search(rb"\n%b 0 obj\s+([\d.]+)" % found[1], file.getbuffer())
    return (float(found[1]) if found else 0) or 1


def _check_fonts(page: Any) -> None:
    """Raises an InputError if some letter is in a font that neither the file nor this machine has."""
    with closing(page.get_textpage()) as text:
        seen = set()
        for index in range(text.count_chars()):
            code = raw.FPDFText_GetUnicode(text, index)
            if not _FIRST_UNUSUAL <= code < 0x110000 or not chr(code).isalpha():
                continue
            run = raw.FPDFText_GetTextObject(text, index)
            if not run or raw.FPDFTextObj_GetTextRenderMode(run) in UNSEEN:
                continue
            font = raw.FPDFTextObj_GetFont(run)
            if (key := (ctypes.addressof(font.contents), code)) in seen or raw.FPDFFont_GetIsEmbedded(font):
                continue
            seen.add(key)
            if not raw.FPDFFont_GetGlyphPath(font, code, 12):
                raise InputError(_missing_font(font, chr(code)))


def _missing_font(font: Any, letter: str) -> str:
    raw.FPDFFont_GetBaseFontName(font, name := ctypes.create_string_buffer(256), len(name))
    is_cjk = unicodedata.east_asian_width(letter) in ("W", "F", "H")
    other = " or Noto Sans CJK (on Debian and Ubuntu: fonts-noto-cjk)" if is_cjk else ""
    return (
        f"its font {name.value.decode(errors='replace')} is not embedded, and the stand-in here has no '{letter}'. "
        f"Install that font{other}, or save the PDF with its fonts embedded"
    )
