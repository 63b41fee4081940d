"""Pages with known text, as PDFs and as a scanner would give them."""

import io
import random
import runpy
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import PIL.Image
import pypdfium2
from PIL import ImageFilter

from benchmarks.ocr.scoring import Part

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/make_report_pdf.py"))
line, section = EXAMPLE["line"], EXAMPLE["section"]
Drawn = tuple[str, list[Part]]  # a PDF page's content, and what it says

_SENTENCES = (
    "The {} depot took in {:,} crates during the quarter.",
    "An inspector from {} signed certificate {} on the same day.",
    "Repairs to the {} line cost {:,} euros, which was less than planned.",
    "Order {1} was held at {0} until the missing papers arrived.",
    "The office in {} answered {:,} letters and lost none.",
    "Drivers on the {} route covered {:,} kilometres without an accident.",
)
_PLACES = ("Northgate", "Millbrook", "Eastfield", "Stonebridge", "Westhaven", "Oakridge", "Fairview", "Longmoor")
_GOODS = ("Timber", "Grain", "Gravel", "Fish", "Salt", "Paper", "Steel", "Wool", "Cement", "Coal", "Glass", "Fruit")


def _paragraph(rng: random.Random, sentences: int) -> str:
    return " ".join(
        one.format(rng.choice(_PLACES), rng.randrange(100, 99999)) for one in rng.sample(_SENTENCES, sentences)
    )


def prose(rng: random.Random) -> Drawn:
    paragraphs = [*rng.sample(EXAMPLE["PROSE"], 2), *(_paragraph(rng, 4) for _ in range(3))]
    rng.shuffle(paragraphs)
    return section("Notes on the year", paragraphs), list(map(Part, ["Notes on the year", *paragraphs]))


def columns(rng: random.Random) -> Drawn:
    drawn, parts = "", []
    for x, (title, text) in ((72, EXAMPLE["LEFT"]), (315, EXAMPLE["RIGHT"])):
        paragraphs = [text, _paragraph(rng, 3), _paragraph(rng, 2)]
        drawn, parts = drawn + section(title, paragraphs, x, letters=40), [*parts, title, *paragraphs]
    return drawn, list(map(Part, parts))


def table(rng: random.Random) -> Drawn:
    """Small print with some empty cells. Half of the tables have no rules between their cells."""
    rows, is_ruled = [["Cargo", "Port", "Ships", "Tonnes", "Price", "Change"]], rng.random() < 0.5
    for name in rng.sample(_GOODS, 10):
        numbers = (
            rng.randrange(1, 900),
            f"{rng.randrange(99999):,}",
            f"{rng.uniform(1, 900):.2f}",
            f"{rng.randrange(-30, 30):+}%",
        )
        rows.append([name, rng.choice(_PLACES), *("" if rng.random() < 0.1 else str(one) for one in numbers)])
    drawn = section("Cargo by port", [text := _paragraph(rng, 2)]) + "0.5 w 72 670 m 522 670 l S\n"
    for number, row in enumerate(rows):
        y = 670 - 18 * (number + 1)
        drawn += f"72 {y} m 522 {y} l S\n" * (number in (0, len(rows) - 1))
        for column, cell in enumerate(row):
            drawn += f"{72 + 75 * column} {y} 75 18 re S\n" * is_ruled
            drawn += line(cell, 77 + 75 * column, y + 6, 9, "Plain" if number else "Bold")
    return drawn, [Part("Cargo by port"), Part(text), Part.table(rows)]


def form(rng: random.Random) -> Drawn:
    fields = {
        "Reference:": f"KT-{rng.randrange(10**6):06}",
        "Depot:": rng.choice(_PLACES),
        "Date:": f"2025-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
        "Account:": " ".join(f"{rng.randrange(10**4):04}" for _ in range(3)),
        "Weight:": f"{rng.uniform(10, 9000):,.1f} kg",
        "Amount due:": f"{rng.uniform(10, 90000):,.2f}",
    }
    drawn, parts, y = line("Delivery note", 72, 760, 16, "Bold"), ["Delivery note"], 720
    for name, value in fields.items():
        drawn += line(name, 72, y, font="Bold") + line(value, 170, y) + f"0.5 w 166 {y - 4} m 380 {y - 4} l S\n"
        parts, y = [*parts, name, value], y - 28
    for name in ("Goods were counted", "Seals were unbroken", "A copy was left"):
        drawn += f"72 {y - 1} 10 10 re S\n" + f"74 {y + 4} m 76 {y + 1} l 81 {y + 8} l S\n" * (
            tick := rng.random() < 0.5
        )
        drawn, parts, y = drawn + line(name, 90, y), [*parts, "ticked" * tick + name], y - 22
    for text in textwrap.wrap(remark := _paragraph(rng, 2), 88):
        drawn, y = drawn + line(text, 72, y - 10), y - 15
    return drawn, list(map(Part, [*parts, remark]))


def scan(pdf: bytes, rng: random.Random, turn: int = 0, skew: float = 0) -> bytes:
    """Returns a JPEG at 200 dpi on grey paper, blurred, with grain and some dust."""
    picture = pypdfium2.PdfDocument(pdf)[0].render(scale=200 / 72).to_pil().convert("L")
    picture = picture.rotate(skew, PIL.Image.Resampling.BICUBIC, fillcolor=255).filter(ImageFilter.GaussianBlur(0.7))
    noise = np.random.default_rng(rng.randrange(2**32))
    pixels = np.asarray(picture) * 0.85 + 20 + noise.normal(0, 6, picture.size[::-1])
    for y, x in noise.integers(0, pixels.shape, (40, 2)):
        pixels[y : y + 2, x : x + 2] = 60
    picture = PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).rotate(turn, expand=True)
    picture.save(file := io.BytesIO(), "JPEG", quality=70)
    return file.getvalue()


def made_pages(seed: int) -> Iterator[tuple[str, str, bytes, list[Part]]]:
    """Yields each page's condition, its file's name and content, and its truth. The scans are of the first PDFs."""
    rng = random.Random(seed)
    turns = rng.sample((90, 180, 270, rng.choice((90, 180, 270))), 4)
    for kind, turn in zip((prose, columns, table, form), turns, strict=True):
        (drawn, truth), (other, other_truth), name = kind(rng), kind(rng), kind.__name__
        yield "born digital", f"{name}.pdf", (pdf := EXAMPLE["pdf"]([drawn])), truth
        yield "born digital", f"{name}-2.pdf", EXAMPLE["pdf"]([other]), other_truth
        yield "scanned", f"{name}-scanned.jpg", scan(pdf, rng), truth
        yield "turned", f"{name}-turned.jpg", scan(pdf, rng, turn), truth
        yield "skewed", f"{name}-skewed.jpg", scan(pdf, rng, skew=rng.choice((-1, 1)) * rng.uniform(1.5, 5)), truth
    yield "blank", "blank.pdf", (pdf := EXAMPLE["pdf"]([""])), []
    yield "blank", "blank-scanned.jpg", scan(pdf, rng), []
    yield "blank", "blank-shadow.jpg", scan(EXAMPLE["pdf"](["0.3 g 0 0 9 842 re f 0 836 595 6 re f"]), rng), []
