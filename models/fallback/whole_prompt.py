"""Images for any model: its own processor handles the whole prompt, and all the images become one encoder input."""

import hashlib
import inspect
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch.utils._pytree import tree_map_only

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, summary
from vlm.core.requests import Media
from vlm.core.values import BOOLEAN, MAPPING, ValueType, integer
from vlm.inputs.decode import decode_image
from vlm.models.fallback.config import TransformersConfig
from vlm.models.fallback.processors import load_processor
from vlm.models.fallback.routes import LOOKAHEAD
from vlm.models.loading.files import ModelFiles
from vlm.models.prepared import EncoderInput, PlacedInput, PreparedPrompt, leaves
from vlm.models.prompts.images import VideoPreprocessor
from vlm.models.prompts.options import checked_options, default_options, pixel_range
from vlm.models.prompts.preprocessor import FormattedPrompt
from vlm.models.prompts.tokenizer import Tokenizer

BLANK = Media(PIL.Image.new("RGB", (224, 224)), "a blank image")
_PIXELS, _TILES, _LONGEST_EDGE = integer(1, 2**25), integer(1, 64), 4096
_LOW_PIXELS = 448 * 448
# The settings that say how closely to look, each with its value under detail low. Clients set them, hence the bounds.
_OPTIONS: dict[str, tuple[ValueType, object]] = {
    **dict.fromkeys(("do_image_splitting", "crop_to_patches", "do_pan_and_scan", "split_image"), (BOOLEAN, False)),
    **dict.fromkeys(("max_patches", "max_tiles", "max_crops", "max_slice_nums"), (_TILES, None)),
    "min_patches": (_TILES, None),
    "max_soft_tokens": (integer(1, 4096), 70),
}
_COUNTS_TILES = ("max_crops", "max_slice_nums")  # models with no switch for it


def _shared(one: list[int], other: list[int]) -> int:
    """Returns the length of their common start."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _encoder_input(arrays: dict[str, Any], start: int, end: int, is_tied_to_place: bool) -> EncoderInput:
    """Wraps the processor's output. The text around the images stays out of the key, so other questions share it."""
    digest = hashlib.sha256(repr(start if is_tied_to_place else 0).encode())
    for name, value in arrays.items():
        follows_text = isinstance(value, np.ndarray) and value.shape[:2] == arrays["input_ids"].shape
        for array in leaves(value[:, start:end] if follows_text and value.dtype.kind != "f" else value):
            digest.update(repr((name, array.shape)).encode() + array.tobytes())
    return EncoderInput(arrays, end - start, digest.digest(), offset=start)


class WholePromptPreprocessor:
    """Runs transformers' processor on the whole prompt."""

    takes_every_prompt = False
    video_marker: str | None = None
    videos: VideoPreprocessor | None = None

    def __init__(
        self, files: ModelFiles, config: TransformersConfig, skeleton: Any, tokenizer: Any, settings: Settings
    ) -> None:
        self._architecture, self._skeleton, self._settings = config.architecture, skeleton, settings
        self.source = processor = load_processor(files, config, tokenizer)
        self.tokenizer = Tokenizer.of_transformers(tokenizer)  # only now, since a processor may add tokens
        self.chat_template = processor.chat_template
        self._lock = threading.Lock()  # processors set their tokenizer's padding as they go
        images = processor.image_processor
        self._size = {name: edge for name, edge in dict(getattr(images, "size", None) or {}).items() if edge}
        self._counts_pixels = self._size.get("longest_edge", 0) > 4 * _LONGEST_EDGE
        self._known = {name: kind for name, (kind, _) in _OPTIONS.items() if hasattr(images, name)}
        self._known |= (
            {"size": ValueType.of_function("JSON", f"an object like {self._size}", self._read_size)}
            if self._size
            else {}
        )
        self._known |= dict.fromkeys(("min_pixels", "max_pixels"), _PIXELS) if self._counts_pixels else {}
        self._fixed = {name: value for name, value in getattr(images, "__dict__", {}).items() if value is not None}
        self._defaults = default_options(settings, self._known, self._fixed)
        marker = getattr(processor, "image_token", None)
        self.marker: str | None = marker and str(marker)

    @cached_property
    def places_images(self) -> bool:
        """Whether the processor needs no marker, and puts the images ahead of the text by itself."""
        if not self.marker:
            return True
        try:
            token_ids = self._run("Hello", [BLANK], {}, False)["input_ids"][0]
        except InputError:
            return False
        return self.source.tokenizer.convert_tokens_to_ids(self.marker) in token_ids

    @cached_property
    def needs_image(self) -> bool:
        try:
            self._run("Hello", [], {}, False)
        except InputError:
            return True
        return self._architecture.is_encoder_decoder or "pixel_values" in self._required_inputs

    @property
    def raw_marker(self) -> str:
        return "" if self.places_images else self.marker or ""

    def control_tokens(self) -> list[str]:
        tokenizer, written = self.source.tokenizer, []
        with suppress(InputError, KeyError):
            written = self._run(f"{self.raw_marker}Hello", [BLANK], {}, False)["input_ids"][0].tolist()
        named = tokenizer.convert_ids_to_tokens(list(set(written) & set(tokenizer.added_tokens_decoder)))
        named += [value for name, value in vars(self.source).items() if "token" in name]
        return [
            self.marker or "",
            *(str(value) for value in named if isinstance(value, str) or hasattr(value, "content")),
        ]

    def checked(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return checked_options(options, self._known, self._fixed)

    def options(self, image: Media, overrides: Mapping[str, Any]) -> dict[str, Any]:
        options = self._defaults | self.checked(overrides)
        if image.detail == "low":
            options |= {name: low for name, (_, low) in _OPTIONS.items() if name in self._known and low is not None}
            options |= {name: 1 for name in _COUNTS_TILES if name in self._known}
        if self._counts_pixels:
            return pixel_range(options, self._size, _LOW_PIXELS if image.detail == "low" else None)
        return options

    def token_ids(self, prompt: FormattedPrompt) -> list[int]:
        return self._processed(prompt).token_ids

    def prepare(self, prompt: FormattedPrompt) -> PreparedPrompt:
        prepared = self._processed(prompt)
        prompt.limit.fit(prepared.token_ids, self.keeps_images)
        return prepared

    def keeps_images(self, token_ids: list[int], kept: list[int]) -> bool:
        return kept == token_ids  # the processor's other outputs follow the whole prompt

    def _processed(self, prompt: FormattedPrompt) -> PreparedPrompt:
        tokenizer, images = self.tokenizer, prompt.images or (BLANK,)
        text = prompt.content if isinstance(prompt.content, str) else tokenizer.decode(prompt.content)
        text = text if prompt.images else self.raw_marker + text
        add_start = tokenizer.lacks_start(text) if prompt.add_start is None else prompt.add_start
        if len(images) > 1 and not self.marker:
            raise InputError(f"This model takes one image, and the prompt has {len(images)}.")
        arrays = self._run(text, images, prompt.overrides, add_start)
        if "input_ids" not in arrays:
            raise InputError("This model's processor gives no prompt tokens, so vlm cannot run it.")
        token_ids = arrays["input_ids"][0].tolist()
        # The encoder input is whatever the processor made differently from the text around the images.
        first, *_, last = text.split(self.marker) if self.marker and self.marker in text else ("", text)
        start = _shared(token_ids, tokenizer.encode(first, add_start))
        end = len(token_ids) - _shared(token_ids[start:][::-1], tokenizer.encode(last)[::-1])
        lookahead = LOOKAHEAD.get(self._architecture.model_type)
        if lookahead == "prompt" or end <= start:
            start, end = 0, len(token_ids)
        placed = PlacedInput(_encoder_input(arrays, start, end, is_tied_to_place=bool(lookahead)), start)
        return PreparedPrompt(token_ids, (placed,), rope_positions=self._rope_positions(arrays))

    def _read_size(self, value: object) -> dict[str, int]:
        edges, limit = MAPPING.parse(value), _PIXELS if self._counts_pixels else integer(1, _LONGEST_EDGE)
        if not edges or not set(edges) <= set(self._size):
            raise ValueError
        return self._size | {name: limit.parse(edge) for name, edge in edges.items()}

    def _run(self, text: str, images: Sequence[Media], overrides: Mapping[str, Any], add_start: bool) -> dict[str, Any]:
        pictures = [decode_image(image, self._settings) for image in images]
        # One call has one setting, so low detail applies only if every image asks for it.
        options = self.options(max(images, key=lambda image: image.detail != "low"), overrides) if images else {}
        options |= {} if self.marker is None or self.marker not in text else {"add_special_tokens": add_start}
        try:
            with self._lock:
                inputs = self.source(text=[text], images=self._grouped(pictures), return_tensors="pt", **options)
        except Exception as error:
            raise InputError(f"The model's processor refused this prompt: {summary(error)}.") from error
        return dict(tree_map_only(torch.Tensor, torch.Tensor.numpy, {k: v for k, v in inputs.items() if k != "labels"}))

    def _grouped(self, pictures: list[Any]) -> Any:
        """Several images go as one prompt's list. One goes flat, which every processor takes."""
        return [pictures] if len(pictures) > 1 else pictures or None

    @property
    def _required_inputs(self) -> list[str]:
        parameters = inspect.signature(self._skeleton.forward).parameters
        return [name for name, parameter in parameters.items() if parameter.default is parameter.empty]

    def _rope_positions(self, inputs: dict[str, Any]) -> np.ndarray[Any, Any] | None:
        find = getattr(self._skeleton.base_model, "get_rope_index", None)
        if find is None or self._architecture.route == "plain":
            return None
        given = {name: torch.from_numpy(inputs[name]) for name in inspect.signature(find).parameters if name in inputs}
        return find(**given)[0][:, 0].numpy()  # type: ignore[no-any-return]
