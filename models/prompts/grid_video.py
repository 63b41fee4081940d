"""Qwen's videos: each pair of frames is one grid of tokens, and one input of the tower."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

import numpy as np
import PIL.Image
import torch
from torch.nn import functional

from vlm.core.requests import Clip, Detail
from vlm.models.loading.configs import read
from vlm.models.loading.files import read_json
from vlm.models.prepared import Array, EncoderInput
from vlm.models.prompts.grid import LOW_DETAIL_TOKENS, GridConfig, GridPreprocessor, at_least, fitted
from vlm.models.prompts.images import Expansion, Markers, normalisation
from vlm.models.prompts.options import Options

_FEWEST_FRAMES = 4
_USUAL_TOKENS = 768  # of a pair of frames, at most, as in Qwen's own tools
_MODES = {PIL.Image.Resampling.BICUBIC: "bicubic", PIL.Image.Resampling.BILINEAR: "bilinear"}


class GridVideos:
    """The videos of Qwen2-VL and Qwen2.5-VL, whose time is an axis of M-RoPE."""

    _usual_pixels: ClassVar = (128 * 28 * 28, 768 * 28 * 28)
    _usual_levels: ClassVar[dict[str, float]] = {}

    def __init__(
        self, folder: Path, images: GridPreprocessor, depth: int, tokens_per_second: float | None = None
    ) -> None:
        """`depth` is the number of frames in a patch. Without `tokens_per_second`, time counts in patches."""
        stored = read_json(folder / "processor_config.json").get("video_processor")
        stored = stored or read_json(folder / "video_preprocessor_config.json") or images.stored
        self._config = read(GridConfig, self._usual_levels | {k: v for k, v in stored.items() if v is not None})
        self._least, self._most = self._config.pixel_range(*self._usual_pixels).values()
        self._side, self._depth, self._tokens_per_second = images.token_side, depth, tokens_per_second

    def pick(self, total: int, duration: float, fps: float, max_frames: int) -> list[int]:
        count = int(min(max(duration * fps, _FEWEST_FRAMES), max_frames, total))
        count = max(1, count - count % self._depth)
        return [number * total // count for number in range(count)]

    def size(
        self, width: int, height: int, frames: int, options: Options, detail: Detail | None, room: int
    ) -> tuple[int, int]:
        steps, side, asked = -(-frames // self._depth), self._side, options.get("size", {})
        tokens = LOW_DETAIL_TOKENS if detail == "low" else max(LOW_DETAIL_TOKENS, min(_USUAL_TOKENS, room // steps))
        limits = (options.get("max_pixels", asked.get("longest_edge")), None if detail == "high" else tokens * side**2)
        least = options.get("min_pixels", asked.get("shortest_edge"))
        columns, rows = self._tokens(width, height, steps * self._depth, least, min(filter(None, limits), default=None))
        return columns * side, rows * side

    def text(self, size: tuple[int, int], clip: Clip, markers: Markers) -> str:
        assert markers.video
        return markers.video * (math.prod(size) // self._side**2 * -(-len(clip.frames) // self._depth))

    def expand(
        self, pictures: Iterable[PIL.Image.Image], size: tuple[int, int], clip: Clip, options: Options, markers: Markers
    ) -> Expansion:
        (columns, rows), levels = (edge // self._side for edge in size), normalisation(self._config, options)
        resample, inputs = options.get("resample", self._config.resample), []
        frames = [_resized(picture, size, resample) for picture in pictures]
        while frames:
            pixels, frames = np.stack(frames[: self._depth]), frames[self._depth :]
            inputs.append(EncoderInput.of_pixels(pixels, levels, rows * columns, (1, rows, columns)))
        return Expansion(self.text(size, clip, markers), inputs, self._times(clip, len(inputs)))

    def _tokens(self, width: int, height: int, frames: int, least: int | None, most: int | None) -> tuple[int, int]:
        """`least` and `most` are what the request allows one frame."""
        most = min(self._most, most or self._most)
        return fitted(width, height, self._side, min(least or self._least, most), most)

    def _times(self, clip: Clip, steps: int) -> list[int] | None:
        if self._tokens_per_second is None:
            return list(range(steps))
        # In float32, whose rounding decides some of transformers' positions.
        interval = np.float32(self._tokens_per_second) * np.float32(self._depth * clip.duration / len(clip.frames))
        return [int(np.float32(step) * interval) for step in range(steps)]


class TimestampedVideos(GridVideos):
    """The videos of Qwen3-VL and Qwen3.5: each pair of frames stands as an image does, after its time in words."""

    _usual_pixels: ClassVar = (128 * 32 * 32, 768 * 32 * 32)
    _usual_levels: ClassVar = {"image_mean": 0.5, "image_std": 0.5}

    def pick(self, total: int, duration: float, fps: float, max_frames: int) -> list[int]:
        count = min(max(int(duration * fps), _FEWEST_FRAMES), max_frames, total)
        return [round(place) for place in np.linspace(0, total - 1, count).tolist()]

    def text(self, size: tuple[int, int], clip: Clip, markers: Markers) -> str:
        assert markers.video
        (start, end), features, times = (
            markers.others,
            markers.video * (math.prod(size) // self._side**2),
            clip.timestamps,
        )
        steps = (times[first : first + self._depth] for first in range(0, len(times), self._depth))
        return "".join(f"<{(step[0] + step[-1]) / 2:.1f} seconds>{start}{features}{end}" for step in steps)

    def _tokens(self, width: int, height: int, frames: int, least: int | None, most: int | None) -> tuple[int, int]:
        """Its own range is for all the frames together."""
        total = min(self._most, frames * most if most else self._most)
        fewest = min(frames * least if least else self._least, total)
        return fitted(*at_least(width, height, self._side), self._side, fewest, total, frames)

    def _times(self, clip: Clip, steps: int) -> None:
        return None


def _resized(picture: PIL.Image.Image, size: tuple[int, int], resample: int) -> Array:
    """Resizes as torchvision does, which is the only way that transformers has for video."""
    if picture.size == size or resample not in _MODES:
        return np.asarray(picture.resize(size, resample))
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]
    mode = _MODES[PIL.Image.Resampling(resample)]
    return functional.interpolate(pixels, size[::-1], mode=mode, antialias=True)[0].permute(1, 2, 0).numpy()
