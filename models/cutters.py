"""Cuts an image into the vision tower's units with transformers' own processor, one class for each mechanism."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import PIL.Image

from vlm.core.errors import InputError, suggestion
from vlm.core.requests import Detail
from vlm.core.values import BOOLEAN, MAPPING, ValueType, integer, number
from vlm.models.prepared import Array, ImageUnit

Options = dict[str, Any]
_LOW_DETAIL_TOKENS = 256
_FIELD = "mm_processor_kwargs"


def _per_channel(element: ValueType) -> ValueType:
    def convert(value: object) -> list[float]:
        red, green, blue = value if isinstance(value, list | tuple) else [value] * 3
        return [element.convert(level) for level in (red, green, blue)]

    return ValueType("X", f"{element.expected}, or three of them", convert)


def _edges(*names: str) -> ValueType:
    def convert(value: object) -> dict[str, int]:
        edges = MAPPING.convert(value)
        if not edges or not set(edges) <= set(names):
            raise ValueError
        return {name: integer(1).convert(edge) for name, edge in edges.items()}

    return ValueType("JSON", f"an object with a positive {' or '.join(names)}", convert)


_LEVEL_OPTIONS = {
    "do_rescale": BOOLEAN,
    "rescale_factor": number(0, exclusive=True),
    "do_normalize": BOOLEAN,
    "image_mean": _per_channel(number(-255, 255)),
    "image_std": _per_channel(number(0, exclusive=True)),
}


def checked_options(options: Mapping[str, Any], known: Mapping[str, ValueType]) -> Options:
    checked = {}
    for name, value in options.items():
        if name not in known:
            ending = f"{suggestion(str(name), known)} This model takes {', '.join(known) or 'none'}."
            raise InputError(f"Unknown processor setting '{name}'{ending}", _FIELD)
        try:
            if value is not None:
                checked[name] = known[name].parse(value)
        except ValueError as error:
            raise InputError(f"The processor setting {name} {error}.", _FIELD) from None
    return checked


@dataclass(frozen=True)
class CutImage:
    text: str  # stands in for the image's marker
    units: tuple[ImageUnit, ...]


class Cutter(ABC):
    size_options: ClassVar[dict[str, ValueType]]

    def __init__(self, processor: Any) -> None:
        self._processor, self._images = processor, processor.image_processor
        self.marker: str = processor.image_token
        self.marker_id: int = processor.image_token_id

    def checked(self, options: Mapping[str, Any]) -> Options:
        return checked_options(options, self.size_options | _LEVEL_OPTIONS | {"resample": integer(0, 5)})

    @abstractmethod
    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        """Checked options as the image processor takes them."""

    @abstractmethod
    def layout(self, width: int, height: int, options: Options) -> str:
        """The text that `cut` would give, from the size alone."""

    @abstractmethod
    def cut(self, picture: PIL.Image.Image, options: Options) -> CutImage: ...

    @abstractmethod
    def control_tokens(self) -> list[str]: ...

    def raw_marker(self) -> str:
        """What a hand-written prompt has for an image."""
        return self.marker

    def _resized(self, picture: PIL.Image.Image, options: Options, **more: Any) -> Any:
        return self._images(picture, **options | more | {"do_rescale": False, "do_normalize": False})

    def _levels(self, options: Options) -> Array:
        """Rescaling and normalising act on each value alone, so a table of 256 stands for them exactly."""
        chosen = {name: options.get(name, getattr(self._images, name)) for name in _LEVEL_OPTIONS}
        ramp = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
        if chosen["do_rescale"]:
            ramp = self._images.rescale(ramp, chosen["rescale_factor"])
        if chosen["do_normalize"]:
            ramp = self._images.normalize(ramp, chosen["image_mean"], chosen["image_std"])
        return ramp[:, 0].astype(np.float32)


class TileCutter(Cutter):
    """Square tiles, and a small copy of the whole."""

    size_options: ClassVar = {"do_image_splitting": BOOLEAN, "size": _edges("longest_edge")}

    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        return options if detail is None else options | {"do_image_splitting": detail == "high"}

    def layout(self, width: int, height: int, options: Options) -> str:
        _, rows, columns = self._images.get_number_of_image_patches(height, width, options)
        return self._text({"rows": [[rows]], "cols": [[columns]]})

    def cut(self, picture: PIL.Image.Image, options: Options) -> CutImage:
        resized = self._resized(picture, options, do_pad=False, return_row_col_info=True)
        levels, tokens = self._levels(options), self._processor.image_seq_len
        tiles = (ImageUnit(tile[None], levels, tokens) for tile in resized["pixel_values"][0])
        return CutImage(self._text(resized), tuple(tiles))

    def control_tokens(self) -> list[str]:
        every_tile = self._text({"rows": [[6]], "cols": [[6]]})
        return [text for text in self._processor.tokenizer.get_added_vocab() if text in every_tile and text.strip()]

    def _text(self, split: Any) -> str:
        return str(self._processor.replace_image_token(split, 0))


class GridCutter(Cutter):
    """The whole image at close to its own size, as one grid of patches."""

    size_options: ClassVar = {
        "min_pixels": integer(1),
        "max_pixels": integer(1),
        "size": _edges("shortest_edge", "longest_edge"),
    }

    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        options = dict(options)
        size = options.pop("size", {})
        least = options.pop("min_pixels", size.get("shortest_edge", self._images.size["shortest_edge"]))
        most = options.pop("max_pixels", size.get("longest_edge", self._images.size["longest_edge"]))
        if detail == "low":
            most = min(most, _LOW_DETAIL_TOKENS * (self._images.patch_size * self._images.merge_size) ** 2)
        return options | {"size": {"shortest_edge": min(least, most), "longest_edge": most}}

    def layout(self, width: int, height: int, options: Options) -> str:
        patches = self._images.get_number_of_image_patches(height, width, options)
        return self.marker * int(patches // self._images.merge_size**2)

    def cut(self, picture: PIL.Image.Image, options: Options) -> CutImage:
        resized = self._resized(picture, options)
        _, rows, columns = (int(size) // self._images.merge_size for size in resized["image_grid_thw"][0])
        patches = resized["pixel_values"]
        unit = ImageUnit(patches.reshape(len(patches), 3, -1), self._levels(options), rows * columns, (rows, columns))
        return CutImage(self.marker * unit.tokens, (unit,))

    def control_tokens(self) -> list[str]:
        return [self.marker, self._processor.video_token, "<|vision_start|>", "<|vision_end|>"]

    def raw_marker(self) -> str:
        return f"<|vision_start|>{self.marker}<|vision_end|>"
