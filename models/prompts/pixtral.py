"""The images of Pixtral and Mistral 3: the picture at its own size, with a marker after each row of tokens."""

import math
from pathlib import Path
from typing import ClassVar

import PIL.Image

from vlm.core.requests import Detail
from vlm.models.loading.configs import Unsupported
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.images import PIXEL_OPTIONS, ClipPixelConfig, ImagePreprocessor, Markers
from vlm.models.prompts.options import Options, edges
from vlm.models.prompts.tokenizer import Tokenizer

_LOW_DETAIL_EDGE = 448


class _Config(ClipPixelConfig, kw_only=True, frozen=True):
    size: dict[str, int] | None = None
    do_center_crop: bool = False


class PixtralPreprocessor(ImagePreprocessor):
    """Shrinks an image to longest_edge, if it is larger, and stretches it to whole tokens."""

    known_options: ClassVar = {"size": edges("longest_edge", most=4096), **PIXEL_OPTIONS}

    def __init__(self, folder: Path, token_side: int) -> None:
        super().__init__(folder, _Config, ("Pixtral",))
        self._side, self._size = token_side, self._config.size or {"longest_edge": 1024}
        if "longest_edge" not in self._size or self._config.do_center_crop:
            raise Unsupported("its image processor crops, or has no longest_edge")

    def markers(self, tokenizer: Tokenizer) -> Markers:
        usual = {"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"}
        image, *others = (self._processor.get(f"{name}_token", usual[name]) for name in usual)
        return Markers(image, image, tuple(others))

    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        longest = options.get("size", self._size)["longest_edge"]
        return options | {"size": {"longest_edge": min(longest, _LOW_DETAIL_EDGE) if detail == "low" else longest}}

    def text(self, width: int, height: int, options: Options, markers: Markers) -> str:
        columns, rows = self._tokens(width, height, options)
        return markers.others[0].join([markers.image * columns] * rows) + markers.others[1]

    def encoder_inputs(self, picture: PIL.Image.Image, options: Options) -> list[EncoderInput]:
        (columns, rows), side = self._tokens(*picture.size, options), self._side
        tokens = rows * (columns + 1) - 1  # with the markers between the rows
        return [self._input(picture, (columns * side, rows * side), options, tokens, (1, rows, columns))]

    def _tokens(self, width: int, height: int, options: Options) -> tuple[int, int]:
        shrink = max(1, max(width, height) / options["size"]["longest_edge"])
        columns, rows = (max(1, -(-math.floor(edge / shrink) // self._side)) for edge in (width, height))
        return columns, rows
