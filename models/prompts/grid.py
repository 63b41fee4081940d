"""The images of the Qwen-VL families: the whole picture at close to its own size, as one grid of tokens."""

import math
from pathlib import Path
from typing import ClassVar

import numpy as np
import PIL.Image

from vlm.core.requests import Detail
from vlm.core.values import integer
from vlm.models.loading.configs import Unsupported
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.images import PIXEL_OPTIONS, Channels, ImagePreprocessor, Markers, PixelConfig
from vlm.models.prompts.options import Options, edges, pixel_range
from vlm.models.prompts.tokenizer import Tokenizer

_LOW_DETAIL_TOKENS = 256
_MOST_ELONGATED = 200
_START, _END = "<|vision_start|>", "<|vision_end|>"


class _Config(PixelConfig, kw_only=True, frozen=True):
    resample: int = PIL.Image.Resampling.BICUBIC
    image_mean: Channels = (0.48145466, 0.4578275, 0.40821073)
    image_std: Channels = (0.26862954, 0.26130258, 0.27577711)
    min_pixels: int | None = None
    max_pixels: int | None = None
    size: dict[str, int | None] | None = None  # the same two, as shortest_edge and longest_edge
    patch_size: int = 14
    merge_size: int = 2


class GridPreprocessor(ImagePreprocessor):
    """Resizes an image to whole tokens, between min_pixels and max_pixels."""

    known_options: ClassVar = {
        "min_pixels": integer(1),
        "max_pixels": integer(1),
        "size": edges("shortest_edge", "longest_edge"),
        **PIXEL_OPTIONS,
    }

    def __init__(self, folder: Path, patch_size: int, merge_size: int) -> None:
        super().__init__(folder, _Config, ("Qwen2VL", "Qwen2_5_VL"))
        config, self._token_side = self._config, patch_size * merge_size
        if (config.patch_size, config.merge_size) != (patch_size, merge_size):
            raise Unsupported("its image processor and its tower have different patches")
        size = config.size or {}
        self._size = {
            "shortest_edge": config.min_pixels or size.get("shortest_edge") or 56 * 56,
            "longest_edge": config.max_pixels or size.get("longest_edge") or 28 * 28 * 1280,
        }

    def markers(self, tokenizer: Tokenizer) -> Markers:
        image = tokenizer.named_tokens.get("image_token", "<|image_pad|>")
        video = tokenizer.named_tokens.get("video_token", "<|video_pad|>")
        return Markers(image, f"{_START}{image}{_END}", (video, _START, _END))

    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        return pixel_range(options, self._size, _LOW_DETAIL_TOKENS * self._token_side**2 if detail == "low" else None)

    def text(self, width: int, height: int, options: Options, markers: Markers) -> str:
        return markers.image * math.prod(self._tokens(width, height, options))

    def encoder_inputs(self, picture: PIL.Image.Image, options: Options) -> list[EncoderInput]:
        (columns, rows), side = self._tokens(*picture.size, options), self._token_side
        pixels = np.asarray(picture.resize((columns * side, rows * side), self._option(options, "resample")))
        return [EncoderInput.of_pixels(pixels[None], self._normalisation(options), rows * columns, (1, rows, columns))]

    def _tokens(self, width: int, height: int, options: Options) -> tuple[int, int]:
        """Returns the numbers of columns and rows."""
        if max(width, height) > _MOST_ELONGATED * min(width, height):
            raise ValueError(f"its aspect ratio is over {_MOST_ELONGATED}")
        side, least, most = self._token_side, options["size"]["shortest_edge"], options["size"]["longest_edge"]
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 > most:
            shrink = math.sqrt(width * height / most)
            return max(1, math.floor(width / shrink / side)), max(1, math.floor(height / shrink / side))
        if columns * rows * side**2 < least:
            grow = math.sqrt(least / (width * height))
            return math.ceil(width * grow / side), math.ceil(height * grow / side)
        return columns, rows
