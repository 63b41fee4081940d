"""Pages, and a model whose answers about them are scripted."""

import math

import msgspec

from benchmarks.ocr.pages import EXAMPLE
from vlm import SamplingParams
from vlm.configs.settings import Settings
from vlm.core.events import Accepted, Logprob, Token
from vlm.core.outputs import RequestOutput, record
from vlm.core.requests import ChatPrompt, Media, Request
from vlm.inputs.documents import PageChoice
from vlm.runners.generate.drive import advance
from vlm.runners.ocr.asking import Asking
from vlm.runners.ocr.reading import page_of
from vlm.runners.ocr.sources import OpenDocument
from vlm.runners.ocr.writing import OcrResult

AT = "<loc_10><loc_10><loc_90><loc_20>"
line = EXAMPLE["line"]


def pdf(*pages):
    return EXAMPLE["pdf"](pages)


def tag(kind, text, left=70, top=772, right=530, bottom=755):
    """An element whose box is in a PDF's points."""
    edges = (left / 595, 1 - top / 842, right / 595, 1 - bottom / 842)
    return f"<{kind}>{''.join(f'<loc_{round(500 * edge)}>' for edge in edges)}{text}</{kind}>"


def otsl(rows):
    return "".join("".join(f"<fcel>{cell}" if cell else "<ecel>" for cell in row) + "<nl>" for row in rows)


def read(content, *answers, markup="doctags", unsure=()):
    """Reads a file's first page. An answer is text, or text and why it ended. Returns the page and the images shown."""
    document = OpenDocument.of(Media(content, "a.pdf"), PageChoice(), Settings())
    steps = document.steps(1, Asking("Read.", markup, SamplingParams(), 150), Request("a", ChatPrompt(())))
    result, shown, answers = None, [], list(answers)
    while isinstance(step := advance(steps, result), Request):
        shown.append(step.prompt.media[0].content)
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        text, ending = answer if isinstance(answer, tuple) else (answer, "stop")
        record(result := RequestOutput("a"), Accepted("", [0], 1))
        pieces = text.replace(" ", "\0 ").replace("<", "\0<").replace(">", ">\0").split("\0")
        for piece in (*filter(None, pieces), ""):
            score = Logprob(math.log(0.3 if piece.strip() in unsure else 0.999), 1, piece, piece.encode())
            record(result, Token(0, 0, piece, {0: score}, None if piece else ending))
    return OcrResult("a.pdf", [page_of(1, msgspec.json.decode(msgspec.json.encode(step)), markup)]), shown
