"""What a TIFF's tags say about how to show it, where Pillow does not act on them."""

import io
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import PIL.Image
from PIL import TiffImagePlugin

_NEW_SUBFILE_TYPE, _SUBFILE_TYPE, _BITS, _PHOTOMETRIC, _ORIENTATION = 254, 255, 258, 262, 274
_LARGEST_VALUE, _X_RESOLUTION, _Y_RESOLUTION = 281, 282, 283
_REDUCED_OR_MASK, _OLD_REDUCED = 0b101, 2
_LEAST_STRETCH, _MOST_STRETCH = 1.02, 8  # less is rounding, and more is a wrong tag
_FAX_COLUMNS, _FAX_ROWS = (200, 203, 204), (96, 98, 100, 102, 391, 392, 400)  # to the inch


@dataclass(frozen=True)
class Look:
    """How a file's pixels become the picture that a viewer shows."""

    size: tuple[int, int] | None = None  # once upright, if its pixels are not square
    white: int | None = None  # the largest value of a deep grey picture, if that is not its type's
    is_inverted: bool = False

    @classmethod
    def of(cls, picture: PIL.Image.Image) -> Self:
        """Reads the tags. Loading a TIFF removes some, so this comes first."""
        if not isinstance(picture, TiffImagePlugin.TiffImageFile):
            # Other formats' resolutions are often wrong, and viewers ignore them. A converted fax is the exception.
            across, down = (round(one) if math.isfinite(one) else 0 for one in picture.info.get("dpi", (0, 0)))
            is_fax = across in _FAX_COLUMNS and down in _FAX_ROWS
            return cls(_square(picture.size, across, down) if is_fax else None)
        tags: Any = picture.tag_v2
        across, down = (float(_first(tags.get(tag, 0))) for tag in (_X_RESOLUTION, _Y_RESOLUTION))
        if tags.get(_ORIENTATION, 1) in (5, 6, 7, 8):  # it is stored on its side
            across, down = down, across
        white = None
        if picture.mode.startswith("I;16"):
            stated = _first(tags.get(_LARGEST_VALUE, 0))
            white = stated if stated in (1023, 4095, 16383) else 4095 if _first(tags.get(_BITS)) == 12 else None
        return cls(_square(picture.size, across, down), white, tags.get(_PHOTOMETRIC) == 0)


def register_deep_greys() -> None:
    """Lets Pillow open 12-bit and 16-bit greys in either byte order, whichever of white and black is zero."""
    modes = TiffImagePlugin.OPEN_INFO
    for order in (TiffImagePlugin.II, TiffImagePlugin.MM):
        for photometric in (0, 1):
            modes.setdefault((order, photometric, (1,), 1, (12,), ()), ("I;16", "I;12"))
            modes.setdefault((order, photometric, (1,), 1, (16,), ()), modes[order, 1, (1,), 1, (16,), ()])


def page_frames(picture: PIL.Image.Image, most: int | None = None) -> list[int]:
    """Returns the numbers of a TIFF's frames that are pages, and not previews or masks. It stops at `most`."""
    if not isinstance(picture, TiffImagePlugin.TiffImageFile):
        return [0]
    frames: list[int] = []
    for frame in range(picture.n_frames):
        with suppress(SyntaxError, ValueError, OSError):  # its tags are read all the same, and a bad page fails alone
            picture.seek(frame)
        tags: Any = picture.tag_v2
        if not tags.get(_NEW_SUBFILE_TYPE, 0) & _REDUCED_OR_MASK and tags.get(_SUBFILE_TYPE) != _OLD_REDUCED:
            frames.append(frame)
        if len(frames) == most:
            break
    return frames or [0]


def unknown_layout(data: bytes) -> str | None:
    """Names the samples of a TIFF that Pillow does not open, if its tags can be read."""
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[:8])
    file = io.BytesIO(data)
    file.seek(tags.next or 0)
    tags.load(file)
    if 256 not in tags or 273 not in tags or _BITS not in tags:
        return None
    return f"its pixels have {'+'.join(map(str, tags[_BITS]))} bits in a layout that is not supported; save it as PNG"


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) else value


def _square(size: tuple[int, int], across: float, down: float) -> tuple[int, int] | None:
    """Stretches the coarser direction, so that no detail is lost."""
    if not (across > 0 and down > 0 and _LEAST_STRETCH < max(across / down, down / across) <= _MOST_STRETCH):
        return None
    return round(size[0] * max(1, down / across)), round(size[1] * max(1, across / down))
