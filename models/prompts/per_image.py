"""The preprocessor of the native families. It handles images one by one, and remembers those it has just seen."""

import hashlib
import re
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from vlm.configs.settings import MIB, Settings
from vlm.core.errors import InputError, summary
from vlm.core.lru import ByteCache
from vlm.core.notices import overhearing
from vlm.core.requests import Clip, Media
from vlm.inputs.decode import decode_image
from vlm.inputs.sources import file_bytes
from vlm.models.prepared import Array, PlacedInput, PreparedPrompt
from vlm.models.prompts.images import Expansion, ImagePreprocessor
from vlm.models.prompts.options import Options, checked_options, default_options
from vlm.models.prompts.preprocessor import FormattedPrompt
from vlm.models.prompts.tokenizer import Tokenizer

_RECENT_PIXELS = 32 * MIB
_RECENT_SIZES = 1024


class PerImagePreprocessor:
    """Builds a prompt from a family's ImagePreprocessor."""

    places_images = needs_image = takes_every_prompt = False

    def __init__(self, images: ImagePreprocessor, tokenizer: Tokenizer, settings: Settings) -> None:
        self._images, self._tokenizer, self._settings = images, tokenizer, settings
        self._markers = images.markers(tokenizer)
        self.marker: str | None = self._markers.image
        self.raw_marker, self.chat_template = self._markers.raw, images.chat_template
        self.videos, self.video_marker = images.videos, self._markers.video if images.videos else None
        self._features = [self._markers.feature or self._markers.image, *filter(None, [self.video_marker])]
        placeholders = list(filter(None, (self.marker, self.video_marker)))
        self._placeholder_ids, self._feature_ids = (
            {*map(tokenizer.special_id, own)} for own in (placeholders, self._features)
        )
        # Timestamped pairs of frames bring their own framing, in place of the template's.
        framed = [self.raw_marker.replace(self._markers.image, self.video_marker)] if self.video_marker else []
        self._placeholders = re.compile("|".join(map(re.escape, (*framed, *placeholders))))
        self._feature_runs = re.compile(f"({'|'.join(map(re.escape, self._features))})\\1*")
        self._known = images.accepted_options()
        self._defaults = default_options(settings, self._known, images.fixed_options())
        remembers, recent_bytes = settings.enable_encoder_cache, min(_RECENT_PIXELS, settings.encoder_cache_size // 4)
        self._recent: ByteCache[Expansion] = ByteCache(recent_bytes if remembers else 0)
        self._sizes: ByteCache[tuple[int, int]] = ByteCache(_RECENT_SIZES if remembers else 0)
        self._in_progress: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def control_tokens(self) -> list[str]:
        return [self._markers.image, *self._markers.others, *self._features]

    def checked(self, options: Mapping[str, Any]) -> Options:
        return checked_options(options, self._known, self._images.fixed_options())

    def options(self, image: Media, overrides: Mapping[str, Any]) -> Options:
        return self._images.with_detail(self._defaults | self.checked(overrides), image.detail)

    def token_ids(self, prompt: FormattedPrompt) -> list[int]:
        return self._expanded(prompt, [self._text_of(media, prompt) for media in prompt.images])

    def prepare(self, prompt: FormattedPrompt) -> PreparedPrompt:
        expansions: list[Expansion] = []
        for media in prompt.images:
            if isinstance(media.content, Clip):
                expansions.append(self._process_video(media, media.content, prompt))
            else:
                expansions.append(self._process(media, self.options(media, prompt.overrides), prompt.limit.context))
            prompt.limit.check(sum(one.tokens for own in expansions for one in own.inputs), "at least ")
        token_ids = prompt.limit.fit(self._expanded(prompt, [own.text for own in expansions]), self.keeps_images)
        starts = np.flatnonzero(np.isin(token_ids, list(self._feature_ids)))
        placed: list[PlacedInput] = []
        for one in (one for own in expansions for one in own.inputs):
            placed.append(PlacedInput(one, int(starts[starts.searchsorted(placed[-1].end if placed else 0)])))
        times = [time for own in expansions for time in own.times or [0] * len(own.inputs)]
        follows = [bool(own.times and index) for own in expansions for index in range(len(own.inputs))]
        positions = grid_positions(len(token_ids), placed, times, follows) if self._images.has_mrope else None
        size = expansions[-1].size if expansions else None
        return PreparedPrompt(token_ids, tuple(placed), rope_positions=positions, last_image_size=size)

    def keeps_images(self, token_ids: list[int], kept: list[int]) -> bool:
        return all(kept.count(feature) == token_ids.count(feature) for feature in self._feature_ids)

    def _expanded(self, prompt: FormattedPrompt, texts: Sequence[str]) -> list[int]:
        left = iter(texts)
        if isinstance(prompt.content, str):
            text = self._placeholders.sub(lambda marker: self._in_place_of(marker[0], next(left)), prompt.content)
            token_ids = self._encode(text, prompt.add_start)
        else:
            each = (
                self._tokenizer.encode(next(left)) if old in self._placeholder_ids else [old] for old in prompt.content
            )
            token_ids = [new for own in each for new in own]
        if sum(map(token_ids.count, self._feature_ids)) != sum(map(self._feature_count, texts)):
            raise InputError(
                f"The prompt has {self._features[0]} tokens of its own. Write {self.raw_marker} for each image."
            )
        return token_ids

    def _encode(self, text: str, add_start: bool | None) -> list[int]:
        """Tokenises one of each run of feature tokens, and repeats its id. An image has thousands."""
        counts = iter([len(run[0]) // len(run[1]) for run in self._feature_runs.finditer(text)])
        token_ids = []
        for token_id in self._tokenizer.encode(self._feature_runs.sub(r"\1", text), add_start):
            token_ids += [token_id] * (next(counts, 1) if token_id in self._feature_ids else 1)
        return token_ids

    def _in_place_of(self, marker: str, text: str) -> str:
        is_framed = any(text.endswith(token) for token in self._markers.others)
        return (
            marker.replace(self.video_marker, text)
            if self.video_marker and self.video_marker in marker and not is_framed
            else text
        )

    def _feature_count(self, text: str) -> int:
        return sum(map(text.count, self._features))

    def _text_of(self, media: Media, prompt: FormattedPrompt) -> str:
        if self.videos and isinstance(clip := media.content, Clip):
            for frame in clip.frames[1:]:
                self._size(frame)  # to find any damage
            return self.videos.text(self._frame_size(media, clip, prompt), clip, self._markers)
        return self._text(media, self._size(media), self.options(media, prompt.overrides))

    def _frame_size(self, video: Media, clip: Clip, prompt: FormattedPrompt) -> tuple[int, int]:
        assert self.videos
        size, options = self._size(clip.frames[0]), self._defaults | self.checked(prompt.overrides)
        room = prompt.limit.context // (2 * sum(isinstance(media.content, Clip) for media in prompt.images))
        with _refusing(video, size):
            return self.videos.size(*size, len(clip.frames), options, video.detail, room)

    def _process_video(self, video: Media, clip: Clip, prompt: FormattedPrompt) -> Expansion:
        assert self.videos
        size, options = self._frame_size(video, clip, prompt), self._defaults | self.checked(prompt.overrides)
        self._check_room(video, self.videos.text(size, clip, self._markers), prompt.limit.context)
        pictures = (decode_image(frame, self._settings) for frame in clip.frames)
        return self.videos.expand(pictures, size, clip, options, self._markers)

    def _check_room(self, media: Media, text: str, context: int) -> None:
        """The size alone tells whether the resized pixels are worth their memory."""
        if (tokens := self._feature_count(text)) >= context:
            raise InputError(f"{media.name} needs {tokens:,} tokens, and the context holds {context:,}.")

    def _size(self, image: Media) -> tuple[int, int]:
        """Decodes a new image, to find any damage, but keeps no pixels."""
        if (data := file_bytes(image, self._settings)) is None:
            return decode_image(image, self._settings).size
        with self._turn(key := hashlib.sha256(data).digest()):
            with self._lock:
                if key in self._sizes:
                    return self._sizes[key]
            with overhearing() as warnings:
                size = decode_image(image, self._settings, data).size
            if not warnings:
                with self._lock:
                    self._sizes.put(key, size, 1)
                    self._sizes.trim()
            return size

    def _process(self, image: Media, options: Options, context: int) -> Expansion:
        data = file_bytes(image, self._settings)
        picture = None if data is not None else decode_image(image, self._settings)
        content = repr(picture.size).encode() + picture.tobytes() if picture else data or b""
        with self._turn(key := (hashlib.sha256(content).digest(), repr(sorted(options.items())))):
            with self._lock:
                if key in self._recent:
                    return self._recent[key]
            with overhearing() as warnings:
                picture = picture or decode_image(image, self._settings, data)
            self._check_room(image, text := self._text(image, picture.size, options), context)
            expansion = Expansion(text, self._images.encoder_inputs(picture, options), size=picture.size)
            if not warnings:
                with self._lock:
                    self._recent.put(key, expansion, sum(one.nbytes for one in expansion.inputs))
                    self._recent.trim()
            return expansion

    def _turn(self, key: Hashable) -> threading.Semaphore:
        """Requests that arrive together with one image wait for the first, and share its work."""
        with self._lock:
            return self._in_progress.setdefault(key, threading.Semaphore())

    def _text(self, image: Media, size: tuple[int, int], options: Options) -> str:
        with _refusing(image, size):
            return self._images.text(*size, options, self._markers)


@contextmanager
def _refusing(media: Media, size: tuple[int, int]) -> Iterator[None]:
    try:
        yield
    except (ValueError, MemoryError, OverflowError) as error:
        raise InputError(f"This model cannot take {media.name} ({size[0]}x{size[1]}): {summary(error)}.") from None


def grid_positions(length: int, inputs: Sequence[PlacedInput], times: Sequence[int], follows: Sequence[bool]) -> Array:
    """Returns M-RoPE's [3, tokens]. Text counts up on all three axes; an image spreads over rows and columns.

    An input that `follows` the one before in a video keeps its origin, and differs only in its time.
    """
    positions = np.empty((3, length), dtype=np.int64)
    index = position = origin = 0
    for placed, time, is_later_step in zip(inputs, times, follows, strict=True):
        assert placed.input.grid
        positions[:, index : placed.start] = position + np.arange(placed.start - index)
        origin = origin if is_later_step else position + placed.start - index
        positions[:, placed.start : placed.end] = origin + np.indices(placed.input.grid).reshape(3, -1)
        positions[0, placed.start : placed.end] += time
        index, position = placed.end, origin + max(*placed.input.grid, time + 1)
    positions[:, index:] = position + np.arange(length - index)
    return positions
