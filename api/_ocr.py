"""`LLM.ocr`: runs the pages of several documents at once."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.requests import ChatPrompt, Request
from vlm.core.sampling import SamplingParams
from vlm.frontend.client import JobClient
from vlm.inputs.documents import PageChoice, parse_pages
from vlm.inputs.messages import read_detail
from vlm.inputs.sources import open_media
from vlm.runners.generate.drive import advance, run_all
from vlm.runners.ocr.asking import Asking
from vlm.runners.ocr.blocks import ReadPage
from vlm.runners.ocr.figures import embedded_figures
from vlm.runners.ocr.reading import page_of
from vlm.runners.ocr.sources import OpenDocument
from vlm.runners.ocr.writing import OcrResult

_PAGES_AT_ONCE = 32


def read_documents(
    client: JobClient,
    settings: Settings,
    given: Any,
    params: SamplingParams | None,
    *,
    pages: str | None = None,
    dpi: int | None = None,
    detail: str | None = None,
    prompt: str | None = None,
    figures: bool = False,
) -> list[OcrResult]:
    """All documents are opened before any is read. A page that fails is marked in its place."""
    asking, is_left = Asking.of(settings, params or SamplingParams(), prompt, dpi), Event()
    choice, sources = (
        PageChoice(parse_pages(str(pages)) if pages else (), asking.dpi),
        given if isinstance(given, list | tuple) else [given],
    )
    documents = [OpenDocument.of(open_media(one, settings, read_detail(detail)), choice, settings) for one in sources]

    def stop_if_left(_: object) -> None:
        if is_left.is_set():
            raise InterruptedError

    def read(document: OpenDocument, number: int) -> ReadPage:
        steps, result = document.steps(number, asking, Request(f"ocr-{uuid.uuid4().hex}", ChatPrompt(()))), None
        try:
            while isinstance(step := advance(steps, result), Request):
                (result,) = run_all(client, [step], stop_if_left)
        except InputError as error:
            return ReadPage(number=number, problem=f"Page {number} failed: {error}")
        return page_of(number, step, asking.markup)

    pool = ThreadPoolExecutor(_PAGES_AT_ONCE, thread_name_prefix="vlm-ocr")
    try:
        started = [[pool.submit(read, document, number) for number in document.pages] for document in documents]
        read_pages = [[page.result() for page in own] for own in started]
    finally:  # as on Ctrl-C
        is_left.set()
        pool.shutdown(cancel_futures=True)
    return [
        OcrResult(document.media.name, own, *[embedded_figures(own, document.sheet)] * figures)
        for document, own in zip(documents, read_pages, strict=True)
    ]
