"""The images of LLaVA: one square, made by CLIP's or SigLIP's image processor."""

from pathlib import Path
from typing import ClassVar

import PIL.Image

from vlm.core.requests import Detail
from vlm.core.values import ValueType
from vlm.models.loading.configs import Unsupported
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.images import (
    PIXEL_OPTIONS,
    Channels,
    ClipPixelConfig,
    ImagePreprocessor,
    Markers,
    stored_image_settings,
)
from vlm.models.prompts.options import Options, edges
from vlm.models.prompts.tokenizer import Tokenizer

_MOST_ELONGATED = 200  # a thinner strip, scaled up by its shorter side, would take gigabytes


class _ClipConfig(ClipPixelConfig, kw_only=True, frozen=True):
    size: int | dict[str, int] = 224
    do_center_crop: bool = True
    crop_size: int | dict[str, int] = 224
    do_pad: bool = False  # only LLaVA's own class pads to a square
    use_square_size: bool = False


class _SiglipConfig(_ClipConfig, kw_only=True, frozen=True):
    do_center_crop: bool = False
    image_mean: Channels = 0.5
    image_std: Channels = 0.5


class SquarePreprocessor(ImagePreprocessor):
    """Squeezes an image into a square, or scales its shorter side and takes the middle, perhaps after padding it."""

    known_options: ClassVar = PIXEL_OPTIONS

    def __init__(self, folder: Path, side: int, tokens: int) -> None:
        kind = str(stored_image_settings(folder).get("image_processor_type"))
        usual = _SiglipConfig if kind.startswith("SiglipImage") else _ClipConfig
        super().__init__(folder, usual, ("LlavaImage", "CLIP", "SiglipImage"))
        config, self._side, self._tokens, square = self._config, side, tokens, {"height": side, "width": side}
        self._size = config.size if isinstance(config.size, dict) else {"shortest_edge": config.size}
        self._pads = config.do_pad and kind.startswith("Llava")
        fits = config.crop_size in (side, square) if config.do_center_crop else self._size == square
        if not fits or set(self._size) not in ({"shortest_edge"}, set(square)) or config.use_square_size:
            raise Unsupported("its image processor and its tower have different sizes")

    def accepted_options(self) -> dict[str, ValueType]:
        return self.known_options | {"size": edges(*self._size, most=4096)}

    def markers(self, tokenizer: Tokenizer) -> Markers:
        image = tokenizer.named_tokens.get("image_token") or self._processor.get("image_token", "<image>")
        return Markers(image, image, ())

    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        return options

    def text(self, width: int, height: int, options: Options, markers: Markers) -> str:
        if max(width, height) > _MOST_ELONGATED * min(width, height) and (self._pads or "shortest_edge" in self._size):
            raise ValueError(f"its aspect ratio is over {_MOST_ELONGATED}")
        return markers.image * self._tokens

    def encoder_inputs(self, picture: PIL.Image.Image, options: Options) -> list[EncoderInput]:
        side, size = self._side, self._size | options.get("size", {})
        if self._pads:
            mean, edge = self._option(options, "image_mean"), max(picture.size)
            colour = tuple(int(level * 255) for level in ([mean] * 3 if isinstance(mean, float) else mean))
            square = PIL.Image.new("RGB", (edge, edge), colour)
            square.paste(picture, ((edge - picture.width) // 2, (edge - picture.height) // 2))
            picture = square
        if shorter := size.get("shortest_edge"):
            width, height = (int(shorter * edge / min(picture.size)) for edge in picture.size)
        else:
            width, height = size["width"], size["height"]
        picture = picture.resize((width, height), self._option(options, "resample"))
        left, top = (width - side) // 2, (height - side) // 2
        return [self._input(picture.crop((left, top, left + side, top + side)), (side, side), options, self._tokens)]
