"""The preprocessor of the native families. It handles images one by one, and remembers those it has just seen."""

import hashlib
import threading
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from vlm.configs.settings import MIB, Settings
from vlm.core.errors import InputError, summary
from vlm.core.lru import ByteCache
from vlm.core.requests import Media
from vlm.inputs.decode import decode_image
from vlm.inputs.sources import file_bytes
from vlm.models.prepared import Array, EncoderInput, PlacedInput, PreparedPrompt
from vlm.models.prompts.images import ImagePreprocessor
from vlm.models.prompts.options import Options, checked_options, default_options
from vlm.models.prompts.preprocessor import FormattedPrompt
from vlm.models.prompts.tokenizer import Tokenizer

_RECENT_PIXELS = 32 * MIB
_RECENT_SIZES = 1024


class PerImagePreprocessor:
    """Builds a prompt from a family's ImagePreprocessor."""

    places_images = needs_image = False

    def __init__(self, images: ImagePreprocessor, tokenizer: Tokenizer, settings: Settings) -> None:
        self._images, self._tokenizer, self._settings = images, tokenizer, settings
        self._markers = images.markers(tokenizer)
        self.marker: str | None = self._markers.image
        self.raw_marker, self.chat_template = self._markers.raw, images.chat_template
        self._marker_id = tokenizer.special_id(self._markers.image)
        self._defaults = default_options(settings, images.known_options)
        remembers = settings.enable_encoder_cache
        self._recent: ByteCache[tuple[str, list[EncoderInput]]] = ByteCache(_RECENT_PIXELS if remembers else 0)
        self._sizes: ByteCache[tuple[int, int]] = ByteCache(_RECENT_SIZES if remembers else 0)
        self._in_progress: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def control_tokens(self) -> list[str]:
        return [self._markers.image, *self._markers.others]

    def checked(self, options: Mapping[str, Any]) -> Options:
        return checked_options(options, self._images.known_options)

    def options(self, image: Media, overrides: Mapping[str, Any]) -> Options:
        return self._images.with_detail(self._defaults | self.checked(overrides), image.detail)

    def token_ids(self, prompt: FormattedPrompt) -> list[int]:
        texts = [self._text(i, self._size(i), self.options(i, prompt.overrides)) for i in prompt.images]
        return self._expanded(prompt, texts)

    def prepare(self, prompt: FormattedPrompt) -> PreparedPrompt:
        texts, inputs = [], []
        for image in prompt.images:
            text, own = self._process(image, self.options(image, prompt.overrides), prompt.limit.context)
            texts.append(text)
            inputs += own
            prompt.limit.check(sum(one.tokens for one in inputs), "at least ")
        token_ids = prompt.limit.fit(self._expanded(prompt, texts), self.keeps_images)
        placed: list[PlacedInput] = []
        for one in inputs:
            placed.append(PlacedInput(one, token_ids.index(self._marker_id, placed[-1].end if placed else 0)))
        positions = grid_positions(len(token_ids), placed) if inputs[0].grid else None
        return PreparedPrompt(token_ids, tuple(placed), rope_positions=positions)

    def keeps_images(self, token_ids: list[int], kept: list[int]) -> bool:
        return kept.count(self._marker_id) == token_ids.count(self._marker_id)

    def _expanded(self, prompt: FormattedPrompt, texts: Sequence[str]) -> list[int]:
        if not isinstance(prompt.content, str):
            expansions = map(self._tokenizer.encode, texts)
            return [new for old in prompt.content for new in (next(expansions) if old == self._marker_id else (old,))]
        pieces = zip(prompt.content.split(self._markers.image), [*texts, ""], strict=True)
        return self._tokenizer.encode("".join(chain.from_iterable(pieces)), prompt.add_start)

    def _size(self, image: Media) -> tuple[int, int]:
        """Decodes a new image, to find any damage, but keeps no pixels."""
        if (data := file_bytes(image, self._settings)) is None:
            return decode_image(image, self._settings).size
        with self._turn(key := hashlib.sha256(data).digest()):
            with self._lock:
                if key in self._sizes:
                    return self._sizes[key]
            size = decode_image(image, self._settings, data).size
            with self._lock:
                self._sizes.put(key, size, 1)
                self._sizes.trim()
            return size

    def _process(self, image: Media, options: Options, max_tokens: int) -> tuple[str, list[EncoderInput]]:
        """Returns the text that replaces the image's marker, and its encoder inputs."""
        data = file_bytes(image, self._settings)
        picture = None if data is not None else decode_image(image, self._settings)
        content = repr(picture.size).encode() + picture.tobytes() if picture else data or b""
        with self._turn(key := (hashlib.sha256(content).digest(), repr(sorted(options.items())))):
            with self._lock:
                if key in self._recent:
                    return self._recent[key]
            picture = picture or decode_image(image, self._settings, data)
            # The size alone tells whether the resized pixels are worth their memory.
            text = self._text(image, picture.size, options)
            if (tokens := text.count(self._markers.image)) >= max_tokens:
                raise InputError(f"{image.name} needs {tokens:,} tokens, and the context holds {max_tokens:,}.")
            inputs = self._images.encoder_inputs(picture, options)
            with self._lock:
                self._recent.put(key, (text, inputs), sum(one.nbytes for one in inputs))
                self._recent.trim()
            return text, inputs

    def _turn(self, key: Hashable) -> threading.Semaphore:
        """Requests that arrive together with one image wait for the first, and share its work."""
        with self._lock:
            return self._in_progress.setdefault(key, threading.Semaphore())

    def _text(self, image: Media, size: tuple[int, int], options: Options) -> str:
        try:
            return self._images.text(*size, options, self._markers)
        except (ValueError, MemoryError, OverflowError) as error:
            raise InputError(f"This model cannot take {image.name} ({size[0]}x{size[1]}): {summary(error)}.") from None


def grid_positions(length: int, inputs: Sequence[PlacedInput]) -> Array:
    """Returns M-RoPE's [3, tokens]. Text counts up on all three axes; an image spreads over time, rows and columns."""
    positions = np.empty((3, length), dtype=np.int64)
    index = position = 0
    for placed in inputs:
        assert placed.input.grid
        positions[:, index : placed.start] = position + np.arange(placed.start - index)
        position += placed.start - index
        positions[:, placed.start : placed.end] = position + np.indices(placed.input.grid).reshape(3, -1)
        index, position = placed.end, position + max(placed.input.grid)
    positions[:, index:] = position + np.arange(length - index)
    return positions
