"""Picks a video's frames, and decodes each only when it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.requests import Clip, Media
from vlm.inputs.video_reader import VideoReader

_EDGE_SECONDS = 1  # left out at both ends of a long video, which often fades in and out
_STEADY_RATE = 25

# Takes a video's number of frames and its duration, then fps and max_frames, and returns the frames to look at.
Picker = Callable[[int, float, float, int], list[int]]


def pick_evenly(total: int, duration: float, fps: float, max_frames: int) -> list[int]:
    """Picks the frames that transformers picks for SmolVLM2."""
    first, last = 0, total - 1
    if duration - 2 * _EDGE_SECONDS > max_frames * fps:
        edge = _EDGE_SECONDS * total / duration
        first, last = int(edge), min(last, int(total - edge))
    wanted = max(1, min(round(fps * duration), max_frames))
    return list(map(int, np.unique(np.linspace(first, last, wanted, dtype=int))))


def read_clip(video: Media, settings: Settings, fps: float, max_frames: int, pick: Picker = pick_evenly) -> Clip:
    """Picks a video's frames, unless the caller has. Then `fps` is their rate, if they came without times."""
    if isinstance(given := video.content, Clip):
        if (count := len(given.frames)) > max_frames:
            raise InputError(f"The video has {count} frames, and max_frames is {max_frames}.")
        duration = given.duration or count / fps
        return Clip(given.frames, given.timestamps or tuple(n * duration / count for n in range(count)), duration)
    try:
        reader = VideoReader(video, settings)
    except InputError as error:
        raise InputError(f"Cannot read {video.name}: {error}.") from None
    numbers, times = _picked(reader, pick, fps, max_frames)
    frames = tuple(Media(_Frame(reader, number), video.name, video.detail or "low") for number in numbers)
    return Clip(frames, tuple(times), reader.duration)


def _picked(reader: VideoReader, pick: Picker, fps: float, max_frames: int) -> tuple[list[int], list[float]]:
    """Returns the numbers and the times of the frames to look at."""
    times, duration = reader.seconds, reader.duration
    interval = times[-1] / max(1, len(times) - 1)
    is_steady = (
        np.abs(times - np.arange(len(times)) * interval).max() <= interval and duration - times[-1] <= 2 * interval
    )
    if is_steady or not interval:
        numbers = pick(len(times), duration, fps, max_frames)
        return numbers, times[numbers].tolist()
    # The rate varies, as in a screen recording. Pick from a steady video that shows the same at every moment.
    total = max(len(times), round(duration * _STEADY_RATE))
    moments = np.array(pick(total, duration, fps, max_frames)) * duration / total
    return (np.searchsorted(times, moments + 1e-6, side="right") - 1).tolist(), moments.tolist()


@dataclass(frozen=True)
class _Frame:
    reader: VideoReader
    number: int

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray[Any, Any]:
        return self.reader.picture(self.number)
