"""The images of InternVL: the grid of square tiles that best fits the picture's shape, then a small copy of it all."""

from pathlib import Path
from typing import Any, ClassVar

import PIL.Image

from vlm.core.requests import Detail
from vlm.core.values import BOOLEAN, ValueType, integer
from vlm.models.loading.configs import Unsupported
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.images import PIXEL_OPTIONS, ClipPixelConfig, ImagePreprocessor, Markers
from vlm.models.prompts.options import Options, only
from vlm.models.prompts.tokenizer import Tokenizer

_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
# The original repositories build their prompts in code. This is ChatML, with a line for each image.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{{ (context_image_token or '<IMG_CONTEXT>') + '\\n' if p.type == 'image' else p.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class _Config(ClipPixelConfig, kw_only=True, frozen=True):
    size: dict[str, int] | None = None
    min_patches: int = 1
    max_patches: int = 12


class InternPreprocessor(ImagePreprocessor):
    """Stretches an image to between min_patches and max_patches tiles, and cuts it up."""

    known_options: ClassVar = {
        "crop_to_patches": BOOLEAN,
        **dict.fromkeys(("min_patches", "max_patches"), integer(1, 64)),
        **PIXEL_OPTIONS,
    }

    def __init__(self, folder: Path, tile: int, tokens: int, original: dict[str, Any] | None) -> None:
        """`original` is the config.json of one of the authors' own repositories, which has the settings there."""
        self._tile, self._tokens, self._size = tile, tokens, {"height": tile, "width": tile}
        stored = None
        if original:
            most = original.get("max_dynamic_patch", 6) if original.get("dynamic_image_size") else 1
            stored = _IMAGENET | {
                "size": self._size,
                "min_patches": original.get("min_dynamic_patch"),
                "max_patches": most,
            }
        super().__init__(folder, _Config, ("GotOcr2",), stored)
        self.chat_template = _TEMPLATE if original else self.chat_template
        if self._config.size != self._size:
            raise Unsupported("its image processor and its tower have different sizes")

    def accepted_options(self) -> dict[str, ValueType]:
        return self.known_options | {"size": only(self._size)}

    def markers(self, tokenizer: Tokenizer) -> Markers:
        usual = {"context_image": "<IMG_CONTEXT>", "start_image": "<img>", "end_image": "</img>", "video": "<video>"}
        image, *others = (tokenizer.named_tokens.get(f"{name}_token", usual[name]) for name in usual)
        return Markers(image, image, tuple(others))

    def with_detail(self, options: Options, detail: Detail | None) -> Options:
        return options | {"crop_to_patches": False} if detail == "low" else options

    def text(self, width: int, height: int, options: Options, markers: Markers) -> str:
        columns, rows = self._grid(width, height, options)
        tiles = columns * rows + (columns * rows > 1)
        return f"{markers.others[0]}{markers.image * self._tokens * tiles}{markers.others[1]}"

    def encoder_inputs(self, picture: PIL.Image.Image, options: Options) -> list[EncoderInput]:
        (columns, rows), side, views = self._grid(*picture.size, options), self._tile, [picture]
        if columns * rows > 1:
            whole = picture.resize((columns * side, rows * side), self._option(options, "resample"))
            corners = ((column * side, row * side) for row in range(rows) for column in range(columns))
            views = [*(whole.crop((left, top, left + side, top + side)) for left, top in corners), picture]
        return [self._input(view, (side, side), options, self._tokens) for view in views]

    def _grid(self, width: int, height: int, options: Options) -> tuple[int, int]:
        """Returns the columns and rows. Of equally good shapes, it takes the largest that the picture can half fill."""
        least, most = self._option(options, "min_patches"), self._option(options, "max_patches")
        if not options.get("crop_to_patches", True):
            return 1, 1
        grids = (
            (columns, count // columns)
            for count in range(least, most + 1)
            for columns in range(1, count + 1)
            if count % columns == 0
        )
        best, closest = (1, 1), float("inf")
        for columns, rows in grids:
            gap = abs(width / height - columns / rows)
            if gap < closest or (gap == closest and 2 * width * height > columns * rows * self._tile**2):
                best, closest = (columns, rows), gap
        return best
