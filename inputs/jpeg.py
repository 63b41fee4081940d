"""Tells a JPEG that lacks only its end marker from one that is cut short."""

import io
import re
from random import Random

import PIL.Image

_END = b"\xff\xd9"
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")  # of a segment, or the end. Restart markers are part of a scan
_FRAMES, _SCAN = b"\xc0\xc1\xc2\xc9\xca", b"\xda"
_FILLER_BYTES = 256


def without_end_marker(data: bytes) -> PIL.Image.Image | None:
    """Decodes a JPEG if all of its picture is there. Then it makes no difference which bytes follow the file."""
    data = data.rstrip(b"\xff")
    if not _has_every_scan(data):
        return None
    one, other = (PIL.Image.open(io.BytesIO(data + _filler(seed) + _END), formats=["JPEG"]) for seed in (0, 1))
    return one if one.tobytes() == other.tobytes() else None


def _filler(seed: int) -> bytes:
    """Returns noise, with every restart marker in it: the file may stop just where one is due."""
    noise = Random(seed).randbytes(_FILLER_BYTES).replace(b"\xff", b"\0")
    return noise + b"".join(bytes((0xFF, marker)) + noise for marker in range(0xD0, 0xD8))


def _has_every_scan(data: bytes) -> bool:
    """Says whether every coefficient of every component has a scan that brings its last bit."""
    missing: set[tuple[int, int]] | None = None
    position = 2
    while (marker := _MARKER.search(data, position)) and marker[0] != _END:
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        segment = data[marker.end() + 2 : position]
        if position > len(data):
            return False
        if marker[1] in _FRAMES:
            missing = {(component, index) for component in segment[6::3] for index in range(64)}
        elif marker[1] == _SCAN and missing and not segment[-1] & 15:
            components, (first, last) = segment[1:-3:2], segment[-3:-1]
            missing -= {(component, index) for component in components for index in range(first, last + 1)}
    return missing == set()
