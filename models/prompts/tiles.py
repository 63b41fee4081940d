"""The images of Idefics3 and SmolVLM: square tiles, followed by a small copy of the whole."""

from pathlib import Path
from typing import ClassVar

import numpy as np
import PIL.Image
from msgspec import Struct

from vlm.core.requests import Detail
from vlm.core.values import BOOLEAN
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.images import PIXEL_OPTIONS, ImagePreprocessor, Markers, PixelConfig, normalisation
from vlm.models.prompts.options import Options, edges
from vlm.models.prompts.tokenizer import Tokenizer

_LARGEST_EDGE = 4096
_PLACES = tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))


class _Size(Struct, frozen=True):
    longest_edge: int


class _Config(PixelConfig, kw_only=True, frozen=True):
    do_image_splitting: bool = True
    size: _Size = _Size(4 * 364)
    max_image_size: _Size = _Size(364)  # of a tile


class TilePreprocessor(ImagePreprocessor):
    """Scales an image to `size`, stretches it to whole tiles, and cuts it up."""

    known_options: ClassVar = {"do_image_splitting": BOOLEAN, "size": edges("longest_edge"), **PIXEL_OPTIONS}

    def __init__(self, folder: Path, usual_class: str) -> None:
        """`usual_class` is the processor that transformers picks if the files name none."""
        super().__init__(folder, _Config, ("Idefics3", "SmolVLM"))
        self._is_smolvlm = str(self._processor.get("processor_class") or usual_class).startswith("SmolVLM")
        self._tile: int = self._config.max_image_size.longest_edge
        self._tile_tokens: int = self._processor.get("image_seq_len", 169)

    def markers(self, tokenizer: Tokenizer) -> Markers:
        named = tokenizer.named_tokens if self._is_smolvlm else {}  # Idefics3's markers are fixed
        image = named.get("image_token", "<image>")
        fence = named.get("fake_image_token", "<fake_token_around_image>")
        tokenizer.special_id(fence)
        return Markers(image, image, (fence, named.get("global_image_token", "<global-img>"), *_PLACES))

    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        return options if detail is None else options | {"do_image_splitting": detail == "high"}

    def text(self, width: int, height: int, options: Options, markers: Markers) -> str:
        (fence, whole, *_), features = markers.others, markers.image * self._tile_tokens
        columns, rows = self._tiles(*self._scaled(width, height, options), options)
        if rows * columns == 1:
            return f"{fence}{whole}{features}{fence}"
        lines = (
            "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{features}" for column in range(columns))
            for row in range(rows)
        )
        return "\n".join([*lines, "", f"{fence}{whole}{features}{fence}"])

    def encoder_inputs(self, picture: PIL.Image.Image, options: Options) -> list[EncoderInput]:
        side, resample = self._tile, self._option(options, "resample")
        # Resizing in one step would be quicker, but would not give the pixels that the model was trained on.
        picture = picture.resize(self._scaled(*picture.size, options), resample)
        columns, rows = self._tiles(*picture.size, options)
        picture = picture.resize((columns * side, rows * side), resample)
        tiles = list(
            np.asarray(picture).reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
        )
        if len(tiles) > 1:
            tiles.append(np.asarray(picture.resize((side, side), resample)))
        levels = normalisation(self._config, options)
        return [EncoderInput.of_pixels(tile[None], levels, self._tile_tokens) for tile in tiles]

    def _scaled(self, width: int, height: int, options: Options) -> tuple[int, int]:
        """Returns the size with the longer side at longest_edge, and the shorter one even."""
        longest = options["size"]["longest_edge"] if "size" in options else self._config.size.longest_edge
        new_width, new_height = _with_longer_side(width, height, longest)
        new_width += new_width % 2 if width < height else 0
        new_height += new_height % 2 if width >= height else 0
        size = max(1, new_width), max(1, new_height)
        if max(size) > _LARGEST_EDGE:
            size = _with_longer_side(*size, _LARGEST_EDGE)
        return max(1, size[0]), max(1, size[1])

    def _tiles(self, width: int, height: int, options: Options) -> tuple[int, int]:
        """Returns the numbers of columns and rows."""
        if not self._option(options, "do_image_splitting"):
            return 1, 1
        width, height = _with_longer_side(width, height, -(-max(width, height) // self._tile) * self._tile)
        return max(1, -(-width // self._tile)), max(1, -(-height // self._tile))


def _with_longer_side(width: int, height: int, length: int) -> tuple[int, int]:
    aspect = width / height
    return (length, int(length / aspect)) if width >= height else (int(length * aspect), length)
