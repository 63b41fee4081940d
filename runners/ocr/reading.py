"""Reads one page: makes it upright, asks the model, tries other ways if that goes wrong, and checks the result."""

import io
import math
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import PIL.Image
from PIL import ImageOps

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError
from vlm.core.outputs import RequestOutput, part_thinking, result_row, token_probabilities
from vlm.core.requests import ChatPrompt, Media, Message, Request
from vlm.core.sampling import SamplingParams
from vlm.inputs.decode import decode_image
from vlm.inputs.documents import Page, as_png
from vlm.inputs.ink import Box, Guess, Ink, Pose
from vlm.inputs.pdf_words import TextLayer
from vlm.runners.generate.drive import Steps
from vlm.runners.ocr.answers import read_answer
from vlm.runners.ocr.asking import Asking
from vlm.runners.ocr.blocks import FURNITURE, PICTURES, Block, ReadPage, mean_logprob
from vlm.runners.ocr.checking import check_page
from vlm.runners.ocr.matching import text_of

Row = dict[str, Any]

_CUT_SHORT = {"length": "it reached max_tokens or the end of the context", "repetition": "the model fell into a loop"}
_POOR = -0.1  # a mean log-probability of the words. Below it, a page that may be upside down is also read the other way
_FEWEST_LETTERS = 8  # that tell which way up a PDF's page is
_BORDER = 0.12


@dataclass
class Sheet:
    """A page's pixels, which stay compressed while it waits, and its own words."""

    image: Media
    settings: Settings
    layer: TextLayer = field(default_factory=TextLayer)

    @classmethod
    def of(cls, image: Media, settings: Settings, page: Page | None) -> "Sheet":
        return cls(image, settings, page.words(settings) if page else TextLayer())

    def picture(self, pose: Pose | None = None) -> PIL.Image.Image:
        picture = decode_image(self.image, self.settings)
        return pose.apply(picture) if pose else picture

    def guess(self) -> Guess | None:
        """Returns how to make the page upright, or None if it is blank."""
        if (ink := Ink(self.picture())).is_blank:
            return None
        if self.layer.is_printed and sum(len(word.text) for word in self.layer.words) >= _FEWEST_LETTERS:
            is_shown = sum(ink.within(word.box).sum() for word in self.layer.words) > ink.mask.sum() / 10
            if is_shown:  # and not just a stamp on a picture of text
                return Guess(Pose(self.layer.turn), True)
        return ink.guess()

    def checked(self, blocks: list[Block], pose: Pose) -> ReadPage:
        size = (picture := self.picture()).size
        words = [replace(word, box=pose.forward(word.box, size)) for word in self.layer.words]
        blocks = check_page(blocks, words, self.layer.is_printed, Ink(pose.apply(picture)))
        if not any(block.content or block.type in PICTURES for block in blocks if block.type not in FURNITURE):
            for block in blocks:  # or the page would come out empty
                block.type = "text" if block.type in FURNITURE else block.type
        return ReadPage(blocks, size=size, turn=pose.turn, skew=pose.skew)


@dataclass
class _Attempt:
    pose: Pose
    results: list[RequestOutput]
    blocks: list[Block]
    logprob: float

    @property
    def ending(self) -> str:
        endings = (str(result.outputs[0].finish_reason) for result in self.results)
        return next((ending for ending in endings if ending != "stop"), "stop")

    @property
    def is_empty(self) -> bool:
        return not any(block.content or block.type in PICTURES for block in self.blocks)

    @property
    def is_good(self) -> bool:
        return self.ending == "stop" and not self.is_empty

    @property
    def merit(self) -> tuple[bool, float]:
        """Of two that went wrong, the better is the one that got further."""
        words = len({word for block in self.blocks for word in block.content.split()})
        return self.is_good, self.logprob if self.is_good else words


class _Failed(Exception):
    """Ends a page's steps with the result that failed."""


def read_page(like: Request, sheet: Sheet, asking: Asking) -> Steps:
    """`like` gives the requests their other fields, such as their id and their adapter."""
    row_id = like.id
    if not (guess := sheet.guess()):
        blank = result_row(RequestOutput(row_id)) | {"finish_reason": "stop"}
        return blank | {"page": msgspec.to_builtins(ReadPage(size=sheet.picture().size))}
    reader = _Reader(sheet, asking, like)
    try:
        best = yield from reader.whole(guess.pose)
        if not guess.is_sure and (not best.is_good or best.logprob < _POOR):
            best = max(best, (yield from reader.whole(guess.pose.flipped())), key=lambda one: one.merit)
        for way in (reader.in_parts, reader.smaller):
            if not best.is_good:
                best = max(best, (yield from way(best.pose)) or best, key=lambda one: one.merit)
    except _Failed as failure:
        return result_row(failure.args[0], with_logprobs=False) | {"id": row_id}
    row = result_row(best.results[0], with_logprobs=False) | {
        "id": row_id,
        "finish_reason": best.ending,
        "usage": reader.usage(best),
    }
    row["text"] = "\n".join(result.outputs[0].text for result in best.results)
    row = {name: value for name, value in row.items() if name not in ("boxes", "image_size")}
    return row | {"page": msgspec.to_builtins(sheet.checked(best.blocks, best.pose))}


def page_of(number: int, row: Row, markup: str, sheet: Sheet | None = None) -> ReadPage:
    """Returns a stored page. An earlier release stored only the model's answer, which needs the sheet to be checked."""
    if row["error"]:
        return ReadPage(number=number, problem=f"Page {number} failed: {row['error']['message']}")
    if "page" in row:
        page = msgspec.convert(row["page"], ReadPage)
    else:
        blocks = read_answer(row["text"], markup, is_whole=row["finish_reason"] == "stop")
        page = sheet.checked(blocks, Pose()) if sheet else ReadPage(blocks)
    page.number, cause = number, _CUT_SHORT.get(row["finish_reason"])
    had_ink = row["usage"]["completion_tokens"] > 0
    if not cause and had_ink and not any(block.content or block.type in PICTURES for block in page.blocks):
        cause = "it has ink, and the model read nothing"
    page.problem = cause and f"Page {number} is incomplete: {cause}."
    return page


class _Reader:
    def __init__(self, sheet: Sheet, asking: Asking, like: Request) -> None:
        self._sheet, self._asking, self._like, self._asked = sheet, asking, like, 0
        self._params = SamplingParams(**asking.params.given() | {"logprobs": 0})
        if asking.drafts and not self._params.prediction:
            self._params.prediction = text_of(sheet.layer.words) or None

    def whole(self, pose: Pose) -> Generator[Request, RequestOutput, _Attempt]:
        image = self._sheet.image if pose == Pose() else self._image(self._sheet.picture(pose))
        return (yield from self._read(pose, [(image, (0, 0, 1, 1))]))

    def in_parts(self, pose: Pose) -> Generator[Request, RequestOutput, _Attempt | None]:
        """Reads the page above and below a blank band. Each half is then shorter, and is seen larger."""
        if (cut := Ink(picture := self._sheet.picture(pose)).gap()) is None:
            return None
        bands = [(0, round(cut * picture.height)), (round(cut * picture.height), picture.height)]
        parts = [self._image(picture.crop((0, top, picture.width, bottom))) for top, bottom in bands]
        del picture
        return (yield from self._read(pose, list(zip(parts, [(0, 0, 1, cut), (0, cut, 1, 1)], strict=True))))

    def smaller(self, pose: Pose) -> Generator[Request, RequestOutput, _Attempt]:
        """Reads the page at a lower resolution. A processor resizes any image, so that takes a wide border."""
        width, height = self._sheet.picture(pose).size
        image = self._image(
            ImageOps.expand(self._sheet.picture(pose), (round(width * _BORDER), round(height * _BORDER)), "white")
        )
        return (yield from self._read(pose, [(image, (-_BORDER, -_BORDER, 1 + _BORDER, 1 + _BORDER))]))

    def usage(self, attempt: _Attempt) -> dict[str, int]:
        """Counts the longest part, since that is what a limit on tokens has cut."""
        return dict(vars(max((result.usage for result in attempt.results), key=lambda usage: usage.completion_tokens)))

    def _image(self, picture: PIL.Image.Image) -> Media:
        return replace(self._sheet.image, content=as_png(picture))

    def _read(self, pose: Pose, parts: list[tuple[Media, Box]]) -> Generator[Request, RequestOutput, _Attempt]:
        attempt, scored = _Attempt(pose, [], [], 0), []
        for image, frame in parts:
            prompt = ChatPrompt((Message("user", (image, self._asking.prompt)),))
            self._asked += 1
            name = self._like.id + (f" (try {self._asked})" if self._like.id and self._asked > 1 else "")
            result = yield replace(self._like, id=name, prompt=prompt, params=self._params, may_think=True)
            if result.error or result.cancelled:
                result.error = result.error or VlmError("The engine stopped before the answer was complete.")
                raise _Failed(result)
            part_thinking(result)
            answer, tokens = result.outputs[0], token_probabilities(result.outputs[0])
            for block in read_answer(answer.text, self._asking.markup, tokens, answer.finish_reason == "stop"):
                block.box = block.box and _placed(block.box, frame)
                attempt.blocks.append(block)
            starts = [0, *(end for end, _ in tokens)]
            scored += [
                token
                for start, token in zip(starts, tokens, strict=False)
                if not set("<>_") & set(answer.text[start : token[0]])
            ]
            attempt.results.append(result)
        attempt.logprob = mean_logprob(scored) if scored else -math.inf
        return attempt


def _placed(box: Box, frame: Box) -> Box:
    """Moves a box from a part of the page to the whole."""
    left, top, right, bottom = (
        min(1, max(0, frame[axis] + edge * (frame[axis + 2] - frame[axis])))
        for edge, axis in zip(box, (0, 1, 0, 1), strict=True)
    )
    return left, top, right, bottom


def crop(picture: PIL.Image.Image, box: Box) -> bytes:
    """Returns a part of an upright page as a PNG."""
    left, top, right, bottom = (edge * size for edge, size in zip(box, picture.size * 2, strict=True))
    picture.crop((int(left), int(top), math.floor(right) + 1, math.floor(bottom) + 1)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
