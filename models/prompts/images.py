"""What the native image preprocessors share: their files, their settings, and how pixels are normalised."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import PIL.Image
from msgspec import Struct

from vlm.core.requests import Detail
from vlm.core.values import BOOLEAN, ValueType, integer, number
from vlm.models.loading.configs import Unsupported, read
from vlm.models.loading.files import read_json
from vlm.models.prepared import Array, EncoderInput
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


class PixelConfig(Struct, kw_only=True, frozen=True):
    """The keys of preprocessor_config.json that every family has."""

    do_resize: bool = True
    resample: int = PIL.Image.Resampling.LANCZOS
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = 0.5
    image_std: Channels = 0.5


@dataclass(frozen=True)
class Markers:
    """The tokens that stand for an image in a prompt."""

    image: str  # one for the image in a formatted prompt, and then one for each of its features
    raw: str  # what a hand-written prompt has for an image
    others: tuple[str, ...]  # those that frame it


class ImagePreprocessor(ABC):
    """Resizes and splits one image as a family's processor in transformers does, on its Pillow back end."""

    known_options: ClassVar[dict[str, ValueType]]

    def __init__(self, folder: Path, kind: type[PixelConfig], type_names: tuple[str, ...]) -> None:
        """Reads the model's files. `type_names` are how the names of the matching processor classes start."""
        self._processor = read_json(folder / "processor_config.json")
        stored = self._processor.get("image_processor") or read_json(folder / "preprocessor_config.json")
        if not stored or not str(stored.get("image_processor_type", type_names[0])).startswith(type_names):
            raise Unsupported("it does not have its family's image processor")
        self._config: Any = read(kind, {name: value for name, value in stored.items() if value is not None})
        if not self._config.do_resize:
            raise Unsupported("its image processor does not resize")
        legacy = read_json(folder / "chat_template.json").get("chat_template")
        self.chat_template = legacy or stored_template(folder) or self._processor.get("chat_template")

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

    def _normalisation(self, options: Options) -> Array:
        """Returns [2, 3]: each channel's scale and shift, which rescale and normalise in one step."""
        scale = self._option(options, "rescale_factor") if self._option(options, "do_rescale") else 1
        mean, std = np.zeros(3), np.ones(3)
        if self._option(options, "do_normalize"):
            mean, std = mean + self._option(options, "image_mean"), std * self._option(options, "image_std")
        return np.array([scale / std, -mean / std], np.float32)
