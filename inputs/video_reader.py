"""Decodes single frames of a video file as a player shows them."""

import io
import math
import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, summary
from vlm.core.notices import warn_once
from vlm.core.requests import Media

_MISSING_SECONDS = 1.0  # a file that stops this long before its stated end was cut short
# How far a stand-in for a frame may be. The two fields of an interlaced frame are closer than the first, and a lost
# key frame usually costs less than the second.
_UNNOTICED_SECONDS, _FURTHEST_SECONDS = 0.05, 10


class VideoReader:
    """Knows when each frame is shown, and decodes any of them. It is safe from several threads."""

    def __init__(self, video: Media, settings: Settings) -> None:
        import av

        self._lock, self._name = threading.Lock(), video.name
        self._frames: Iterator[Any] | None = None
        # The last two good frames that were decoded, and whether anything between them was damaged.
        self._before: Any = None
        self._after: Any = None
        self._met_damage = False
        # With the format fixed, a playlist in disguise cannot make FFmpeg open other files or URLs.
        source = str(video.content) if isinstance(video.content, Path) else io.BytesIO(video.content)
        with _decoding():
            self._container = av.open(source, "r", video.video_format, metadata_errors="replace")
            streams = self._container.streams.video
            pictures = [stream for stream in streams if not stream.disposition & stream.disposition.attached_pic]
            if not pictures:
                raise InputError("it has no picture track")
            self._stream: Any = pictures[0]
            self._pixel_shape = float(self._stream.sample_aspect_ratio or 1)
            if math.prod(self._shown_size(self._stream)) > settings.max_image_pixels:
                raise InputError("its frames are over max_image_pixels")
            stored_pixels = settings.max_image_pixels / max(self._pixel_shape, 1 / self._pixel_shape)
            self._stream.codec_context.options = {"max_pixels": str(min(int(stored_pixels), 2**31 - 1))}
            # AVI stores no showing times, so a codec that reorders its frames is counted from the start.
            self._is_counted = video.video_format == "avi" and self._stream.codec_context.name in ("h264", "hevc")
            self._index()

    def picture(self, number: int) -> np.ndarray[Any, Any]:
        """Returns a frame's RGB pixels. For one that is damaged, it returns the nearest good one, with a warning."""
        time, place = self.times[number], f"is damaged at {self.seconds[number]:.1f} s"
        with self._lock, _decoding():
            self._reach(time)
            frame = min(filter(None, (self._after, self._before)), key=lambda one: abs(one.pts - time), default=None)
            distance = float(abs(frame.pts - time) * self._stream.time_base) if frame else math.inf
            if not frame or (distance > _FURTHEST_SECONDS and self._steps_between(frame.pts, time) > 1):
                raise InputError(f"it {place}")
            if distance > (0 if self._met_damage else _UNNOTICED_SECONDS):
                warn_once(f"{self._name} {place}; the nearest good frame is used.")
            width, height = self._shown_size(frame)
            return _upright(frame.to_ndarray(width=width, height=height, format="rgb24"), frame)

    def _steps_between(self, one: int, other: int) -> int:
        return abs(bisect_right(self.times, one) - bisect_right(self.times, other))

    def _shown_size(self, stored: Any) -> tuple[int, int]:
        return round(stored.width * max(1, self._pixel_shape)), round(stored.height / min(1, self._pixel_shape))

    def _reach(self, time: int) -> None:
        """Decodes until `time` is between the last two good frames."""
        latest_key = bisect_right(self._keys, time) - 1
        # Some containers seek only roughly, and may land past the frame. Then start from further back.
        for key in dict.fromkeys((latest_key, latest_key - 1, -1)):
            start = self._keys[key] if key >= 0 else self._start
            earliest = self._before or self._after
            is_on_the_way = earliest and earliest.pts <= time and (not self._after or start <= self._after.pts)
            if self._frames is None or not is_on_the_way:
                self._container.seek(start, stream=self._stream)
                self._frames, self._before, self._met_damage = self._decode(time), None, False
                self._after = next(self._frames, None)
            while self._after and self._after.pts < time:
                self._before, self._met_damage = self._after, False
                self._after = next(self._frames, None)
            if self._before or (self._after and self._after.pts == time):
                return

    def _decode(self, usual_time: int) -> Iterator[Any]:
        """Yields the good frames from the container's position on."""
        import av

        number = 0
        for packet in self._container.demux(self._stream):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                frames, number, self._met_damage = [], number + 1, True
            for frame in frames:
                if self._is_counted:
                    frame.pts = self.times[min(number, len(self.times) - 1)]
                elif frame.pts is None:
                    frame.pts = usual_time if frame.dts is None else frame.dts
                number += 1
                self._met_damage |= frame.is_corrupt
                if not frame.is_corrupt:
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
        self.seconds = np.array([float((time - self.times[0]) * stream.time_base) for time in self.times])


def _upright(pixels: np.ndarray[Any, Any], frame: Any) -> np.ndarray[Any, Any]:
    """Turns and mirrors a frame as its display matrix says: (x, y) goes to (a x + c y, b x + d y)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d, *_ = np.frombuffer(matrix, np.int32).tolist()
    across, down = (a, d) if abs(a) >= abs(b) else (c, b)
    pixels = pixels if abs(a) >= abs(b) else pixels.swapaxes(0, 1)
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # decoders raise every kind of error on a damaged file
        raise InputError(f"it is truncated or damaged ({getattr(error, 'strerror', None) or summary(error)})") from None
