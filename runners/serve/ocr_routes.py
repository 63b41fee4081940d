"""Reads documents, in the shape of Mistral's OCR route."""

import asyncio
import re
from statistics import mean
from typing import Annotated, Literal

from pydantic import Field
from starlette.responses import Response

from vlm.core.errors import InputError, shorten
from vlm.core.requests import ChatPrompt, Request
from vlm.core.sampling import SamplingParams
from vlm.inputs.documents import PageChoice
from vlm.inputs.ink import Pose
from vlm.inputs.sources import open_media
from vlm.runners.generate.drive import advance
from vlm.runners.ocr.asking import Asking
from vlm.runners.ocr.blocks import PICTURES, Block, ReadPage
from vlm.runners.ocr.figures import embedded_figures
from vlm.runners.ocr.markup import as_html, as_markdown, as_text
from vlm.runners.ocr.reading import page_of
from vlm.runners.ocr.sources import OpenDocument
from vlm.runners.ocr.writing import body_of, markdown_of
from vlm.runners.protocols.context import Context, blaming
from vlm.runners.protocols.schemas import Body, Json, Part
from vlm.runners.serve.responses import json_response
from vlm.runners.serve.service import Call, CallDependency, new_router

router = new_router()

_UPLOAD = "vlm-file:"
_MOST_PAGES, _PAGES_AT_ONCE = 1000, 8
_TYPES = {"title": "title", "section_header": "title", "list_item": "list", "formula": "equation", "code": "code"}
_TYPES |= {"page_header": "header", "page_footer": "footer", "caption": "caption", "reference": "references"}
_CORNERS = ("top_left_x", "top_left_y", "bottom_right_x", "bottom_right_y")


class _Document(Part):
    document_url: str | None = None
    document_name: str | None = None
    image_url: str | Json | None = None
    file_id: str | None = None
    type: Literal["document_url", "image_url", "file"] | None = None


class OcrBody(Body):
    """The body of /v1/ocr."""

    document: _Document
    pages: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=_MOST_PAGES)] | str | None = None
    include_image_base64: bool | None = None
    image_limit: int | None = Field(None, ge=0)
    image_min_size: int | None = Field(None, ge=0)
    table_format: Literal["markdown", "html"] | None = None
    extract_header: bool | None = None
    extract_footer: bool | None = None
    include_blocks: bool | None = True
    confidence_scores_granularity: Literal["page", "block"] | None = None
    bbox_annotation_format: Json | None = None
    document_annotation_format: Json | None = None


@router.post("/v1/ocr")
async def ocr(body: OcrBody, call: CallDependency) -> Response:
    model = call.model_name(body)
    service, turns = call.service, asyncio.Semaphore(_PAGES_AT_ONCE)
    if body.bbox_annotation_format or body.document_annotation_format:
        field = "bbox_annotation_format" if body.bbox_annotation_format else "document_annotation_format"
        raise InputError(f"{field} is not supported. Send the file to /v1/chat/completions with a schema.", field)
    service.host.check_room()
    asking = Asking.of(service.settings, SamplingParams())

    async def read(number: int) -> Json:
        async with turns:
            page = await _read_page(call, document, number, asking)
            return await service.off_loop(_PageWriter(body, document, page, asking.dpi).json)

    with blaming({None: "document"}):
        document, size = await service.off_loop(_open, body, service.context, asking.dpi)
        tasks = [asyncio.ensure_future(read(number)) for number in document.pages]
        try:
            pages = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
    usage = {"pages_processed": len(pages), "doc_size_bytes": size}
    return await service.off_loop(json_response, {"pages": pages, "model": model, "usage_info": usage})


@router.get("/v1/files/{file_id}/url")
async def file_url(file_id: str, call: CallDependency) -> Response:
    """Mistral's examples ask for an upload's address. This one is good only on /v1/ocr, and with the same key."""
    return json_response({"url": _UPLOAD + call.hub.files.record("file", file_id)["id"]})


async def _read_page(call: Call, document: OpenDocument, number: int, asking: Asking) -> ReadPage:
    steps, result = document.steps(number, asking, Request("", ChatPrompt(()))), None
    try:
        while isinstance(step := await call.service.off_loop(advance, steps, result), Request):
            (result,) = await call.run([step])
    except InputError as error:
        if len(document.pages) == 1:
            raise
        return ReadPage(number=number, problem=f"Page {number} failed: {error}")
    return page_of(number, step, asking.markup)


def _open(body: OcrBody, context: Context, dpi: int) -> tuple[OpenDocument, int]:
    given, access = body.document, context.access
    url = given.image_url.get("url") if isinstance(given.image_url, dict) else given.image_url or given.document_url
    file_id = url.removeprefix(_UPLOAD) if isinstance(url, str) and url.startswith(_UPLOAD) else given.file_id
    if file_id and access.upload:
        media = open_media(access.upload(file_id)[1].read_bytes(), context.settings)
    elif isinstance(url, str):
        media = open_media(url, context.settings, None, access)
    else:
        raise InputError("document needs a document_url, an image_url or a file_id.", "document")
    document = OpenDocument.of(media, PageChoice(_ranges(body.pages), dpi), context.settings)
    if len(document.pages) > _MOST_PAGES:
        raise InputError(f"The document has {len(document.pages):,} pages. Pick up to {_MOST_PAGES:,}.", "pages")
    return document, len(media.content) if isinstance(media.content, bytes) else media.content.stat().st_size


def _ranges(pages: list[int] | str | None) -> tuple[range, ...]:
    """This route counts pages from 0."""
    parts = pages.split(",") if isinstance(pages, str) else list(map(str, pages or ()))
    found = [re.fullmatch(r" *(\d{1,9}) *(?:- *(\d{1,9}) *)?", part) for part in parts[:_MOST_PAGES]]
    if len(parts) > _MOST_PAGES or not all(found):
        raise InputError(f"pages should look like 0,2-4, and is '{shorten(str(pages))}'.", "pages")
    return tuple(range(int(one[1]) + 1, int(one[2] or one[1]) + 2) for one in found if one)


class _PageWriter:
    def __init__(self, body: OcrBody, document: OpenDocument, page: ReadPage, dpi: int) -> None:
        self._body, self._page, self._dpi = body, page, dpi
        self._embedded = embedded_figures([page], document.sheet)
        least = body.image_min_size or 0
        pictures = [b for b in page.blocks if b.type in PICTURES and b.box and min(self._size(b)) >= least]
        self._pictures = pictures[: body.image_limit]
        self._tables = [b for b in page.blocks if b.cells and b.type not in PICTURES and body.table_format]
        ending = "html" if body.table_format == "html" else "md"
        self._names = {id(block): f"img-{page.number - 1}-{n}.png" for n, block in enumerate(self._pictures)}
        self._names |= {id(block): f"tbl-{page.number - 1}-{n}.{ending}" for n, block in enumerate(self._tables)}

    def json(self) -> Json:
        body, page = self._body, self._page
        shown = [*map(self._in_text, body_of(page)), *([Block("problem", page.problem)] if page.problem else [])]
        fields: Json = {"index": page.number - 1, "markdown": markdown_of(shown, lambda b: self._names.get(id(b)))}
        fields["images"] = [
            {"id": self._names[id(block)], **self._corners(block)}
            | {"image_base64": self._embedded(block) if body.include_image_base64 else None}
            for block in self._pictures
        ]
        write = as_html if body.table_format == "html" else as_markdown
        fields["tables"] = [
            {"id": self._names[id(b)], "content": write(b), "format": body.table_format} for b in self._tables
        ]
        fields["dimensions"] = (
            {"dpi": self._dpi, "width": page.size[0], "height": page.size[1]} if any(page.size) else None
        )
        for name, is_wanted in (("header", body.extract_header), ("footer", body.extract_footer)):
            texts = (as_text(block) for block in page.blocks if is_wanted and block.type == f"page_{name}")
            fields[name] = "\n".join(texts) or None
        if body.include_blocks:
            fields["blocks"] = [self._block(block) for block in page.blocks if block.box]
        if body.confidence_scores_granularity:
            scores = [block.confidence for block in page.blocks if block.confidence is not None] or [1]
            fields["confidence_scores"] = {
                "average_page_confidence_score": mean(scores),
                "minimum_page_confidence_score": min(scores),
            }
        doubts = [{"kind": one.kind, "message": one.message} for block in page.blocks for one in block.doubts]
        return fields | {"doubts": doubts, "error": page.problem}

    def _in_text(self, block: Block) -> Block:
        name = self._names.get(id(block))
        return (
            Block("text", markdown=f"[{name}]({name})", doubts=block.doubts)
            if name and block in self._tables
            else block
        )

    def _block(self, block: Block) -> Json:
        name, kind = self._names.get(id(block)), "table" if block.cells else _TYPES.get(block.type, "text")
        fields = {"type": kind, **self._corners(block), "content": as_markdown(block, name)}
        if name:
            fields |= {"type": "image", "image_id": name} if block.type in PICTURES else {"table_id": name}
        if self._body.confidence_scores_granularity == "block":
            fields["confidence_scores"] = {"minimum_content_confidence_score": block.confidence}
        return fields

    def _corners(self, block: Block) -> Json:
        assert block.box
        page = self._page
        box = Pose(page.turn, page.skew).backward(block.box, page.size)
        return {name: round(edge * size) for name, edge, size in zip(_CORNERS, box, page.size * 2, strict=True)}

    def _size(self, block: Block) -> tuple[int, int]:
        left, top, right, bottom = self._corners(block).values()
        return right - left, bottom - top
