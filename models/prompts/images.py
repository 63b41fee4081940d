"""What the native image preprocessors share: their files, their settings, and how pixels are normalised."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import PIL.Image
from msgspec import Struct, structs

from vlm.core.requests import Clip, Detail
from vlm.core.values import BOOLEAN, ValueType, integer, number
from vlm.models.loading.configs import Unsupported, read
from vlm.models.loading.files import read_json
from vlm.models.prepared import Array, EncoderInput, Grid
from vlm.models.prompts.options import Options, per_channel
from vlm.models.prompts.tokenizer import Tokenizer
from vlm.models.prompts.tokenizer_files import stored_template

PIXEL_OPTIONS = {
    "do_rescale": BOOLEAN,
    "rescale_factor": number(0, exclusive=True),
    "do_normalize": BOOLEAN,
    "image_mean": per_channel(number(-255, 255)),
    "image_std": per_channel(number(0, exclusive=True)),
    "resample": integer(0, 5),
}
Channels = float | tuple[float, float, float]
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class PixelConfig(Struct, kw_only=True, frozen=True):
    """The keys of preprocessor_config.json that every family has."""

    do_resize: bool = True
    resample: int = PIL.Image.Resampling.LANCZOS
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = 0.5
    image_std: Channels = 0.5


class ClipPixelConfig(PixelConfig, kw_only=True, frozen=True):
    """The same, with the defaults that CLIP set."""

    resample: int = PIL.Image.Resampling.BICUBIC
    image_mean: Channels = CLIP_MEAN
    image_std: Channels = CLIP_STD


@dataclass(frozen=True)
class Markers:
    """The tokens that stand for an image in a prompt."""

    image: str  # one for the image in a formatted prompt, and then one for each of its features
    raw: str  # what a hand-written prompt has for an image
    others: tuple[str, ...]  # those that frame it
    feature: str | None = None  # for each feature, where that is not `image`
    video: str | None = None  # as `image`, for a family that has a form for videos


@dataclass(frozen=True)
class Expansion:
    """What an image or a video becomes in a prompt."""

    text: str
    inputs: list[EncoderInput]
    # Under M-RoPE, how far each input's time position is from the first's. Without them, each stands alone.
    times: list[int] | None = None
    size: tuple[int, int] | None = None  # of a still image, before it was resized


class VideoPreprocessor(Protocol):
    """Turns a video into a family's own form."""

    def pick(self, total: int, duration: float, fps: float, max_frames: int) -> list[int]:
        """Returns the numbers of the frames to look at."""

    def size(
        self, width: int, height: int, frames: int, options: Options, detail: Detail | None, room: int
    ) -> tuple[int, int]:
        """Returns the size that frames are scaled to. `room` is the number of tokens that the video should keep to."""

    def text(self, size: tuple[int, int], clip: Clip, markers: Markers) -> str: ...

    def expand(
        self, pictures: Iterable[PIL.Image.Image], size: tuple[int, int], clip: Clip, options: Options, markers: Markers
    ) -> Expansion: ...


def stored_image_settings(folder: Path) -> dict[str, Any]:
    nested = read_json(folder / "processor_config.json").get("image_processor")
    return nested or read_json(folder / "preprocessor_config.json")


def normalisation(config: PixelConfig, options: Options) -> Array:
    """Returns [2, 3]: each channel's scale and shift, which rescale and normalise in one step."""
    given = {name: options.get(name, getattr(config, name)) for name in PIXEL_OPTIONS}
    scale, mean, std = given["rescale_factor"] if given["do_rescale"] else 1, np.zeros(3), np.ones(3)
    if given["do_normalize"]:
        mean, std = mean + given["image_mean"], std * given["image_std"]
    return np.array([scale / std, -mean / std], np.float32)


class ImagePreprocessor(ABC):
    """Resizes and splits one image as a family's processor in transformers does, on its Pillow back end."""

    known_options: ClassVar[dict[str, ValueType]]
    has_mrope: ClassVar[bool] = False  # whether the decoder's positions follow an image's grid
    videos: "VideoPreprocessor | None" = None

    def __init__(
        self, folder: Path, kind: type[PixelConfig], type_names: tuple[str, ...], stored: dict[str, Any] | None = None
    ) -> None:
        """Reads the model's files, unless `stored` stands in. `type_names` are how matching classes' names start."""
        self._processor = read_json(folder / "processor_config.json")
        self.stored = stored = stored or stored_image_settings(folder)
        if not stored or not str(stored.get("image_processor_type", type_names[0])).startswith(type_names):
            raise Unsupported("it does not have its family's image processor")
        self._config: Any = read(kind, {name: value for name, value in stored.items() if value is not None})
        if not self._config.do_resize:
            raise Unsupported("its image processor does not resize")
        legacy = read_json(folder / "chat_template.json").get("chat_template")
        self.chat_template = legacy or stored_template(folder) or self._processor.get("chat_template")

    def accepted_options(self) -> dict[str, ValueType]:
        return self.known_options

    def fixed_options(self) -> dict[str, Any]:
        given = (*structs.asdict(self._config).items(), *self.stored.items())
        return {name: value for name, value in given if value is not None}

    @abstractmethod
    def markers(self, tokenizer: Tokenizer) -> Markers: ...

    @abstractmethod
    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        """Returns checked options as `text` and `encoder_inputs` take them, with the level of detail applied."""

    @abstractmethod
    def text(self, width: int, height: int, options: Options, markers: Markers) -> str:
        """Returns what replaces the marker of an image of this size."""

    @abstractmethod
    def encoder_inputs(self, picture: PIL.Image.Image, options: Options) -> list[EncoderInput]: ...

    def _option(self, options: Options, name: str) -> Any:
        return options.get(name, getattr(self._config, name))

    def most_tokens(self, options: Options) -> int:
        """Returns the size of the largest encoder input, where an image is one input however large it is."""
        return 0

    def _input(
        self, picture: PIL.Image.Image, size: tuple[int, int], options: Options, tokens: int, grid: Grid | None = None
    ) -> EncoderInput:
        pixels = np.asarray(picture.resize(size, self._option(options, "resample")))
        return EncoderInput.of_pixels(pixels[None], normalisation(self._config, options), tokens, grid)
