"""Cuts images one by one for the towers that we run ourselves, and remembers those it has just cut."""

import hashlib
import threading
from collections.abc import Hashable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from vlm.configs.settings import MIB, Settings
from vlm.core.errors import InputError, SettingsError, summary
from vlm.core.lru import ByteCache
from vlm.core.requests import Image
from vlm.inputs.decode import decode_image
from vlm.inputs.sources import file_bytes
from vlm.models.architecture import Architecture
from vlm.models.cutters import CutImage, GridCutter, Options, TileCutter
from vlm.models.files import ModelFiles
from vlm.models.processors import load_processor

_RECENT_PIXELS = 32 * MIB
_RECENT_SIZES = 1024


class ImageProcessor:
    places_images = needs_image = False

    def __init__(self, files: ModelFiles, architecture: Architecture, tokenizer: Any, settings: Settings) -> None:
        processor = load_processor(files, architecture, tokenizer)
        self.source, self.chat_template = processor, processor.chat_template
        self.cutter = TileCutter(processor) if architecture.vision == "tiles" else GridCutter(processor)
        self.marker, self.raw_marker = self.cutter.marker, self.cutter.raw_marker()
        self.checked, self.control_tokens = self.cutter.checked, self.cutter.control_tokens
        self._settings = settings
        try:
            self._defaults = self.cutter.checked(settings.mm_processor_kwargs or {})
        except InputError as error:
            raise SettingsError(str(error)) from None
        self._recent: ByteCache[CutImage] = ByteCache(_RECENT_PIXELS if settings.enable_encoder_cache else 0)
        self._sizes: ByteCache[tuple[int, int]] = ByteCache(_RECENT_SIZES if settings.enable_encoder_cache else 0)
        self._in_progress: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def layout(self, image: Image, overrides: Mapping[str, Any]) -> str:
        """Decodes a new image, to find any damage, but keeps no pixels."""
        options, data = self.options(image, overrides), file_bytes(image, self._settings)
        if data is None:
            return self._layout(image, decode_image(image, self._settings).size, options)
        with self._turn(key := hashlib.sha256(data).digest()):
            with self._lock:
                size = self._sizes[key] if key in self._sizes else None  # noqa: SIM401 (not a dict)
            size = size or decode_image(image, self._settings, data).size
            with self._lock:
                self._sizes.put(key, size, 1)
                self._sizes.trim()
        return self._layout(image, size, options)

    def cut(self, image: Image, overrides: Mapping[str, Any], max_tokens: int) -> CutImage:
        options = self.options(image, overrides)
        data = file_bytes(image, self._settings)
        picture = None if data is not None else decode_image(image, self._settings)
        content = repr(picture.size).encode() + picture.tobytes() if picture else data or b""
        with self._turn(key := (hashlib.sha256(content).digest(), repr(sorted(options.items())))):
            with self._lock:
                if key in self._recent:
                    return self._recent[key]
            picture = picture or decode_image(image, self._settings, data)
            # The size alone tells whether the resized pixels are worth their memory.
            tokens = self._layout(image, picture.size, options).count(self.cutter.marker)
            if tokens >= max_tokens:
                raise InputError(f"{image.name} needs {tokens:,} tokens, and the context holds {max_tokens:,}.")
            cut = self.cutter.cut(picture, options)
            with self._lock:
                self._recent.put(key, cut, sum(unit.pixels.nbytes for unit in cut.units))
                self._recent.trim()
            return cut

    def options(self, image: Image, overrides: Mapping[str, Any]) -> Options:
        return self.cutter.with_detail(self._defaults | self.cutter.checked(overrides), image.detail)

    def _turn(self, key: Hashable) -> threading.Semaphore:
        """Requests that arrive together with one image wait for the first, and share its work."""
        with self._lock:
            return self._in_progress.setdefault(key, threading.Semaphore())

    def _layout(self, image: Image, size: tuple[int, int], options: Options) -> str:
        try:
            return self.cutter.layout(*size, options)
        except (ValueError, MemoryError, OverflowError) as error:
            raise InputError(f"This model cannot take {image.name} ({size[0]}x{size[1]}): {summary(error)}.") from None
