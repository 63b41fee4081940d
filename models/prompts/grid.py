"""The images of Qwen-VL, GLM and PaddleOCR-VL: the whole picture at close to its own size, as one grid of tokens."""

import math
from pathlib import Path
from typing import ClassVar

import PIL.Image

from vlm.core.requests import Detail
from vlm.core.values import integer
from vlm.models.loading.configs import Unsupported
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.images import PIXEL_OPTIONS, ClipPixelConfig, ImagePreprocessor, Markers
from vlm.models.prompts.options import Options, edges, pixel_range
from vlm.models.prompts.tokenizer import Tokenizer

LOW_DETAIL_TOKENS = 256
_MOST_ELONGATED = 200


class GridConfig(ClipPixelConfig, kw_only=True, frozen=True):
    """The keys of a processor that counts pixels."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    size: dict[str, int | None] | None = None  # the same two, as shortest_edge and longest_edge
    patch_size: int = 14
    merge_size: int = 2

    def pixel_range(self, least: int, most: int) -> dict[str, int]:
        size = self.size or {}
        return {
            "shortest_edge": self.min_pixels or size.get("shortest_edge") or size.get("min_pixels") or least,
            "longest_edge": self.max_pixels or size.get("longest_edge") or size.get("max_pixels") or most,
        }


def fitted(width: int, height: int, side: int, least: int, most: int, frames: int = 1) -> tuple[int, int]:
    """Returns the columns and rows of tokens, `side` pixels each way, that keep all the frames' pixels in a range."""
    if max(width, height) > _MOST_ELONGATED * min(width, height):
        raise ValueError(f"its aspect ratio is over {_MOST_ELONGATED}")
    columns, rows = round(width / side), round(height / side)
    if frames * columns * rows * side**2 > most:
        shrink = math.sqrt(frames * width * height / most)
        return max(1, math.floor(width / shrink / side)), max(1, math.floor(height / shrink / side))
    if frames * columns * rows * side**2 < least:
        grow = math.sqrt(least / (frames * width * height))
        return math.ceil(width * grow / side), math.ceil(height * grow / side)
    return columns, rows


def at_least(width: int, height: int, side: int) -> tuple[int, int]:
    """Scales a picture up, if it is thinner than one token."""
    scale = max(1, side / width, side / height)
    return int(width * scale), int(height * scale)


class GridPreprocessor(ImagePreprocessor):
    """Resizes an image to whole tokens, between min_pixels and max_pixels."""

    known_options: ClassVar = {
        "min_pixels": integer(1),
        "max_pixels": integer(1),
        "size": edges("shortest_edge", "longest_edge"),
        **PIXEL_OPTIONS,
    }
    has_mrope = True
    _type_names: tuple[str, ...] = ("Qwen2VL", "Qwen2_5_VL")
    _usual_pixels = (56 * 56, 28 * 28 * 1280)
    _frames = 1  # that a still image counts as

    def __init__(self, folder: Path, patch_size: int, merge_size: int) -> None:
        super().__init__(folder, GridConfig, self._type_names)
        if (self._config.patch_size, self._config.merge_size) != (patch_size, merge_size):
            raise Unsupported("its image processor and its tower have different patches")
        self.token_side, self._size = patch_size * merge_size, self._config.pixel_range(*self._usual_pixels)

    def markers(self, tokenizer: Tokenizer) -> Markers:
        usual = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
        image, video, start, end = (tokenizer.named_tokens.get(f"{name}_token", f"<|{usual[name]}|>") for name in usual)
        return Markers(image, f"{start}{image}{end}", (start, end), video=video)

    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        low = self._frames * LOW_DETAIL_TOKENS * self.token_side**2
        return pixel_range(options, self._size, low if detail == "low" else None)

    def most_tokens(self, options: Options) -> int:
        most: int = pixel_range(options, self._size, None)["size"]["longest_edge"]
        return most // (self._frames * self.token_side**2)

    def text(self, width: int, height: int, options: Options, markers: Markers) -> str:
        return markers.image * math.prod(self._tokens(width, height, options))

    def encoder_inputs(self, picture: PIL.Image.Image, options: Options) -> list[EncoderInput]:
        (columns, rows), side = self._tokens(*picture.size, options), self.token_side
        return [self._input(picture, (columns * side, rows * side), options, rows * columns, (1, rows, columns))]

    def _tokens(self, width: int, height: int, options: Options) -> tuple[int, int]:
        least, most = options["size"]["shortest_edge"], options["size"]["longest_edge"]
        return fitted(*self._widened(width, height), self.token_side, least, most, self._frames)

    def _widened(self, width: int, height: int) -> tuple[int, int]:
        return width, height


class GlmPreprocessor(GridPreprocessor):
    """GLM's range counts each pixel twice, as the two frames of a patch."""

    _type_names = ("Glm4v", "Glm46V")
    _usual_pixels = (112 * 112, 28 * 28 * 15000)
    _frames = 2

    def markers(self, tokenizer: Tokenizer) -> Markers:
        image, start, end = (
            tokenizer.named_tokens.get("image_token", "<|image|>"),
            "<|begin_of_image|>",
            "<|end_of_image|>",
        )
        return Markers(image, image, (start, end, "<|video|>", "<|begin_of_video|>", "<|end_of_video|>"))

    def _widened(self, width: int, height: int) -> tuple[int, int]:
        return at_least(width, height, self.token_side)


class PaddlePreprocessor(GridPreprocessor):
    """PaddleOCR-VL's, which its authors' repository calls SigLIP's."""

    _type_names = ("PaddleOCRVL", "Siglip")
    _usual_pixels = (384 * 384, 1536 * 1536)

    def markers(self, tokenizer: Tokenizer) -> Markers:
        image = tokenizer.named_tokens.get("image_token", "<|IMAGE_PLACEHOLDER|>")
        return Markers(image, image, ("<|IMAGE_START|>", "<|IMAGE_END|>"))

    def _widened(self, width: int, height: int) -> tuple[int, int]:
        side = self.token_side
        width, height = (round(width * side / height), side) if height < side else (width, height)
        return (side, round(height * side / width)) if width < side else (width, height)
