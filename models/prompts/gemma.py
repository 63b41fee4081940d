"""The images of Gemma 3 and Gemma 4."""

import math
from pathlib import Path
from typing import ClassVar

import PIL.Image

from vlm.core.requests import Detail
from vlm.core.values import BOOLEAN, ValueType, integer, number
from vlm.models.loading.configs import Unsupported
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.images import PIXEL_OPTIONS, Channels, ImagePreprocessor, Markers, PixelConfig
from vlm.models.prompts.options import Options, only
from vlm.models.prompts.tokenizer import Tokenizer

SOFT_TOKENS = (70, 140, 280, 560, 1120)  # the budgets that Gemma 4 was trained with
Box = tuple[int, int, int, int]


class _Config3(PixelConfig, kw_only=True, frozen=True):
    resample: int = PIL.Image.Resampling.BILINEAR
    size: dict[str, int] | None = None


class Gemma3Preprocessor(ImagePreprocessor):
    """Squeezes an image into one square. With pan and scan, crops along its longer side follow."""

    known_options: ClassVar = {
        "do_pan_and_scan": BOOLEAN,
        "pan_and_scan_min_crop_size": integer(1),
        "pan_and_scan_max_num_crops": integer(1, 64),
        "pan_and_scan_min_ratio_to_activate": number(0),
        **PIXEL_OPTIONS,
    }

    def __init__(self, folder: Path, side: int, tokens: int) -> None:
        super().__init__(folder, _Config3, ("Gemma3",))
        self._side, self._tokens, self._size = side, tokens, {"height": side, "width": side}
        if (self._config.size or {"height": 224, "width": 224}) != self._size:
            raise Unsupported("its image processor and its tower have different sizes")

    def accepted_options(self) -> dict[str, ValueType]:
        return self.known_options | {"size": only(self._size)}

    def markers(self, tokenizer: Tokenizer) -> Markers:
        usual = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
        start, end, feature = (tokenizer.named_tokens.get(f"{name}_token", usual[name]) for name in usual)
        return Markers(start, start, (end,), feature)

    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        return options | {"do_pan_and_scan": False} if detail == "low" else options

    def text(self, width: int, height: int, options: Options, markers: Markers) -> str:
        one = f"\n\n{markers.image}{str(markers.feature) * self._tokens}{markers.others[0]}\n\n"
        if not (crops := len(_crops(width, height, options))):
            return one
        return (
            f"Here is the original image {one} and here are some crops to help you see better {' '.join([one] * crops)}"
        )

    def encoder_inputs(self, picture: PIL.Image.Image, options: Options) -> list[EncoderInput]:
        views = [picture, *map(picture.crop, _crops(*picture.size, options))]
        return [self._input(view, (self._side, self._side), options, self._tokens) for view in views]


def _crops(width: int, height: int, options: Options) -> list[Box]:
    long, short, least = max(width, height), min(width, height), options.get("pan_and_scan_min_crop_size", 256)
    if not options.get("do_pan_and_scan") or long / short < options.get("pan_and_scan_min_ratio_to_activate", 1.2):
        return []
    count = min(options.get("pan_and_scan_max_num_crops", 4), max(2, min(long // least, int(long / short + 0.5))))
    if min(length := -(-long // count), short) < least:
        return []
    stretches = [(index * length, min(long, (index + 1) * length)) for index in range(count)]
    return [(start, 0, end, height) if width >= height else (0, start, width, end) for start, end in stretches]


class _Config4(PixelConfig, kw_only=True, frozen=True):
    resample: int = PIL.Image.Resampling.BICUBIC
    do_normalize: bool = False
    image_mean: Channels = 0.0
    image_std: Channels = 1.0
    max_soft_tokens: int = 280
    patch_size: int = 16
    pooling_kernel_size: int = 3


def _soft_tokens(value: object) -> int:
    return SOFT_TOKENS[SOFT_TOKENS.index(integer().parse(value))]


class Gemma4Preprocessor(ImagePreprocessor):
    """Scales an image, up or down, to as many whole tokens as max_soft_tokens allows."""

    known_options: ClassVar = {
        "max_soft_tokens": ValueType.of_function("N", f"one of {', '.join(map(str, SOFT_TOKENS))}", _soft_tokens),
        **PIXEL_OPTIONS,
    }

    def __init__(self, folder: Path, patch_size: int, merge_size: int) -> None:
        super().__init__(folder, _Config4, ("Gemma4",))
        config, self._side = self._config, patch_size * merge_size
        if (config.patch_size, config.pooling_kernel_size) != (patch_size, merge_size):
            raise Unsupported("its image processor and its tower have different patches")
        if config.max_soft_tokens not in SOFT_TOKENS:
            raise Unsupported(f"its max_soft_tokens is {config.max_soft_tokens}")

    def markers(self, tokenizer: Tokenizer) -> Markers:
        usual = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
        image, start, end = (tokenizer.named_tokens.get(f"{name}_token", usual[name]) for name in usual)
        return Markers(image, image, (start, end, "<|video|>"))

    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        return options | {"max_soft_tokens": SOFT_TOKENS[0]} if detail == "low" else options

    def text(self, width: int, height: int, options: Options, markers: Markers) -> str:
        return (
            f"{markers.others[0]}{markers.image * math.prod(self._tokens(width, height, options))}{markers.others[1]}"
        )

    def encoder_inputs(self, picture: PIL.Image.Image, options: Options) -> list[EncoderInput]:
        (columns, rows), side = self._tokens(*picture.size, options), self._side
        return [self._input(picture, (columns * side, rows * side), options, rows * columns, (1, rows, columns))]

    def _tokens(self, width: int, height: int, options: Options) -> tuple[int, int]:
        most, side = self._option(options, "max_soft_tokens"), self._side
        scale = math.sqrt(most * side**2 / (width * height))
        columns, rows = math.floor(scale * width / side), math.floor(scale * height / side)
        if not rows:
            return min(width // height, most), 1
        return (columns, rows) if columns else (1, min(height // width, most))
