"""Reads the boxes and points in an answer, each family on its own scale, into the pixels of the image."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

Convention = Literal["thousandths", "lists", "y_first", "pixels", "doctags"]
_CONVENTIONS: dict[Convention, str] = {
    "thousandths": "qwen2_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe",
    "lists": "glm4v glm46v internvl internvl_chat",  # thousandths too, in bare lists
    "y_first": "gemma3 gemma4",  # thousandths, with y before x
    "pixels": "qwen2_5_vl",  # of the image as it was resized
    "doctags": "idefics3",
}
CONVENTIONS = {name: convention for convention, names in _CONVENTIONS.items() for name in names.split()}

_NUMBER = r"\d+(?:\.\d+)?"
_FOUR = rf"\[\s*{_NUMBER}(?:\s*,\s*{_NUMBER}){{3}}\s*\]"
_KEYS = ("bbox_2d", "box_2d", "bbox", "point_2d", "point")
_LABELS = ("label", "name", "text_content", "text")
_OBJECT = re.compile(r"\{[^{}]*\}")
_CORNERS = re.compile(rf"\(\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\)\s*,\s*\(\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\)")
_LISTS = re.compile(rf"\[\s*{_FOUR}(?:\s*,\s*{_FOUR})*\s*\]|{_FOUR}")
_POINTS = re.compile(r"<points?\b([^<>]*)>([^<>]*)")
_DOCTAG = re.compile(r"(?:<(\w+)>)?((?:<loc_\d+>){4})")
_LEAST_SIDE = 5  # [1, 2, 3, 4] is only a list
_SLACK = 1.02  # models overshoot an edge a little


class View(Struct, frozen=True):
    """The image that an answer's coordinates are about."""

    convention: Convention
    size: tuple[int, int]  # upright, as a viewer shows it
    seen: tuple[int, int]  # by the model


def find_boxes(text: str, view: View) -> list[dict[str, Any]]:
    """Returns each `box` (left, top, right, bottom) or `point`, with its `label`."""
    scale = {"pixels": view.seen, "doctags": (500, 500)}.get(view.convention, (1000, 1000))
    found = []
    for label, numbers in _doctags(text) if view.convention == "doctags" else _shapes(text, view.convention):
        if view.convention == "y_first":
            numbers = [numbers[index ^ 1] for index in range(len(numbers))]
        shares = [number / scale[index % 2] for index, number in enumerate(numbers)]
        if 0 <= min(shares) <= max(shares) <= _SLACK and (
            len(shares) == 2 or (shares[0] <= shares[2] and shares[1] <= shares[3])
        ):
            pixels = [round(min(1, share) * view.size[index % 2]) for index, share in enumerate(shares)]
            found.append({"label": label, "box" if len(pixels) == 4 else "point": pixels})
    return found


def _numbers(text: str) -> list[float]:
    return list(map(float, re.findall(_NUMBER, text)))


def _doctags(text: str) -> Iterator[tuple[str, list[float]]]:
    return ((found[1] or "", _numbers(found[2])) for found in _DOCTAG.finditer(text))


def _shapes(text: str, convention: Convention) -> Iterator[tuple[str, list[float]]]:
    for found in _OBJECT.finditer(text):
        with suppress(ValueError, StopIteration, TypeError, OverflowError):
            fields = json.loads(found[0])
            numbers = list(map(float, next(fields[key] for key in _KEYS if isinstance(fields.get(key), list))))
            if len(numbers) in (2, 4):
                yield str(next((fields[key] for key in _LABELS if key in fields), "")), numbers
    for found in _POINTS.finditer(text):
        fields = dict(re.findall(r'(\w+)="([^"]*)"', found[1]))
        for name in (name for name in fields if re.fullmatch(r"x\d*", name)):
            if len(numbers := _numbers(f"{fields[name]} {fields.get('y' + name[1:], '')}")) == 2:
                yield fields.get("alt") or found[2].strip(), numbers
    at, label, text = 0, "", _OBJECT.sub("", text)
    for found in (_LISTS if convention == "lists" else _CORNERS).finditer(text):
        label, at, numbers = (
            _label_before(text[max(at, found.start() - 200) : found.start()]) or label,
            found.end(),
            _numbers(found[0]),
        )
        if len(numbers) > 4 or min(numbers[2] - numbers[0], numbers[3] - numbers[1]) >= _LEAST_SIDE:
            yield from ((label, numbers[first : first + 4]) for first in range(0, len(numbers), 4))


def _label_before(text: str) -> str:
    """Returns what the model has marked as the name, or else the end of the clause."""
    if marked := re.findall(r"(?:<ref>|<\|object_ref_start\|>)([^<]*)", text):
        return str(marked[-1]).strip()
    return re.split(r"[\n.,;，。]", re.sub(r"<[^<>]*>", "", text).rstrip(" :："))[-1].strip()[-60:]
