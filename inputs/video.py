"""Picks a video's frames, and decodes each only when it is asked for."""

import io
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, summary
from vlm.core.requests import Clip, Media

_EDGE_SECONDS = 1  # left out at both ends of a long video, which often fades in and out
_MISSING_SECONDS = 1.0  # a file that stops this long before its stated end was cut short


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
        reader = _Reader(video, settings)
    except InputError as error:
        raise InputError(f"Cannot read {video.name}: {error}.") from None
    numbers = pick(len(reader.times), reader.duration, fps, max_frames)
    return Clip(
        tuple(Media(_Frame(reader, number), video.name, video.detail or "low") for number in numbers),
        tuple(reader.seconds(number) for number in numbers),
        reader.duration,
    )


class _Reader:
    def __init__(self, video: Media, settings: Settings) -> None:
        import av

        self._lock, self._position = threading.Lock(), float("inf")
        self._frames: Iterator[Any] = iter(())
        # With the format fixed, a playlist in disguise cannot make FFmpeg open other files or URLs.
        source = str(video.content) if isinstance(video.content, Path) else io.BytesIO(video.content)
        with _decoding():
            self._container = av.open(source, "r", video.video_format, metadata_errors="replace")
            streams = self._container.streams.video
            pictures = [stream for stream in streams if not stream.disposition & stream.disposition.attached_pic]
            if not pictures:
                raise InputError("it has no picture track")
            self._stream: Any = pictures[0]
            if self._stream.width * self._stream.height > settings.max_image_pixels:
                raise InputError("its frames are over max_image_pixels")
            self._stream.codec_context.options = {"max_pixels": str(min(settings.max_image_pixels, 2**31 - 1))}
            # AVI stores no showing times, so a codec that reorders its frames is counted from the start.
            self._is_counted = video.video_format == "avi" and self._stream.codec_context.name in ("h264", "hevc")
            self._index()

    def seconds(self, number: int) -> float:
        return float((self.times[number] - self.times[0]) * self._stream.time_base)

    def picture(self, number: int) -> np.ndarray[Any, Any]:
        time = self.times[number]
        latest_key = bisect_right(self._keys, time) - 1
        with self._lock, _decoding():
            # Some containers seek only roughly, and may land past the frame. Then start from further back.
            for key in dict.fromkeys((latest_key, latest_key - 1, -1)):
                start = self._keys[key] if key >= 0 else self._start
                if not start <= self._position < time:
                    self._container.seek(start, stream=self._stream)
                    self._frames = self._decode()
                frame = next((f for f in self._frames if f.pts is None or f.pts >= time), None)
                self._position = time if frame and frame.pts == time else float("inf")
                if frame and (frame.pts == time or key < 0) and not frame.is_corrupt:
                    return np.asarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
        raise InputError(f"it is damaged at {self.seconds(number):.1f} s")

    def _decode(self) -> Iterator[Any]:
        for number, frame in enumerate(self._container.decode(self._stream)):
            if self._is_counted:
                frame.pts = self.times[min(number, len(self.times) - 1)]
            yield frame

    def _index(self) -> None:
        """Reads when each frame is shown, without decoding any."""
        stream, container = self._stream, self._container
        self.times: list[int] = []
        self._keys: list[int] = []
        self._start, packets, end, last_length = 0, 0, 0.0, 0
        for packet in container.demux():
            if (time := packet.dts if packet.pts is None else packet.pts) is None:
                continue
            end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                self._start, packets = min(self._start, packet.dts or 0), packets + 1
                self._keys += [time] * (packet.is_keyframe and not self._is_counted)
                if not packet.is_discard:  # trimmed away by an editor
                    self.times.append(time)
                    last_length = packet.duration or last_length
        self.times.sort()
        self._keys.sort()
        stated = max((container.duration or 0) / 1e6, stream.frames / float(stream.average_rate or "inf"))
        if not self.times or (end < stated - _MISSING_SECONDS and packets != stream.frames):
            raise InputError("it is truncated or damaged")
        self.duration = float((self.times[-1] + last_length - self.times[0]) * stream.time_base)


@dataclass(frozen=True)
class _Frame:
    reader: _Reader
    number: int

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray[Any, Any]:
        return self.reader.picture(self.number)


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # decoders raise every kind of error on a damaged file
        raise InputError(f"it is truncated or damaged ({getattr(error, 'strerror', None) or summary(error)})") from None
