"""A video that the caller gives as frames: a list of images, an array, or vLLM's data:video/jpeg."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.requests import Clip, Media
from vlm.core.values import integer, number

_JPEG_FRAMES = "data:video/jpeg;base64,"
_TIMING = ("timestamps", "duration", "fps", "sample_fps", "frames_indices", "total_num_frames")
_SECONDS, _RATE = number(0, 10**7), number(1e-6, 10**6)


def is_frames(source: Any) -> bool:
    is_listed = isinstance(source, str) and source[: len(_JPEG_FRAMES)].lower() == _JPEG_FRAMES
    return is_listed or isinstance(source, list | tuple) or getattr(source, "ndim", None) == 4


def has_timing(source: Any) -> bool:
    """Says whether it is vLLM's pair of frames and their metadata."""
    is_pair = isinstance(source, list | tuple) and len(source) == 2
    return is_pair and (isinstance(source[1], Mapping) or hasattr(source[1], "frames_indices"))


def timing_of(part: Any) -> dict[str, Any]:
    """Returns the keys that time the frames, from a content part or from transformers' VideoMetadata."""
    given = {name: part.get(name) if isinstance(part, dict) else getattr(part, name, None) for name in _TIMING}
    return {name: value for name, value in given.items() if value is not None}


def read_frames(source: Any, open_frame: Callable[[Any], Media], settings: Settings) -> Clip:
    """Opens every frame. None is left out."""
    source, timing = (source[0], timing_of(source[1])) if has_timing(source) else (source, {})
    if not is_frames(source):
        raise InputError(
            "A video's frames must be a list of images, or an array of frames x height x width x channels."
        )
    if isinstance(source, str):
        source = [f"data:;base64,{frame}" for frame in source[len(_JPEG_FRAMES) :].split(",", settings.max_frames)]
    if not 0 < len(source) <= settings.max_frames:
        remedy = f"over {settings.max_frames} frames. Pick fewer, or raise max_frames" if len(source) else "no frames"
        raise InputError(f"The video has {remedy}.")
    frames = tuple(map(open_frame, source))
    if any(frame.video_format for frame in frames):
        raise InputError("A video's frames must be images. Give each video in a part of its own.")
    try:
        return Clip(frames, *_times(timing, len(frames)))
    except (ValueError, TypeError) as error:
        raise InputError(f"The times of the video's frames are wrong: {error}.") from None


def _times(timing: Mapping[str, Any], count: int) -> tuple[tuple[float, ...], float]:
    rate = timing.get("sample_fps", timing.get("fps"))
    times: Sequence[float]
    if "timestamps" in timing:
        times = [_SECONDS.parse(time) for time in timing["timestamps"]]
    elif rate is not None:
        numbers = range(count) if "sample_fps" in timing else timing.get("frames_indices", range(count))
        times = [integer(0, 10**9).parse(int(one)) / _RATE.parse(rate) for one in numbers]
    else:
        return (), _SECONDS.parse(timing.get("duration", 0))
    if len(times) != count or any(later < earlier for earlier, later in pairwise(times)):
        raise ValueError(f"there must be {count} of them, in order")
    spacing = (times[-1] - times[0]) / (count - 1) if count > 1 else 1
    stated = timing["total_num_frames"] / rate if "total_num_frames" in timing and rate else timing.get("duration")
    return tuple(times), _SECONDS.parse(stated or spacing * count)
