"""Reads a BMP whose channels have bit fields of any size and place. Pillow knows only the commonest."""

import struct
from collections.abc import Callable

import numpy as np
import PIL.Image

_FIELDS, _FIELDS_WITH_ALPHA = 3, 6  # kinds of compression
_FIRST_WITH_ALPHA = 56  # the size of the shortest header that has a fourth mask


def with_bit_fields(data: bytes, check_size: Callable[[int, int], None]) -> PIL.Image.Image | None:
    """Returns the picture, or None if this is another kind of file."""
    if not data.startswith(b"BM") or len(data) < 70:
        return None
    start, header, width, height, _, bits, compression, *masks = struct.unpack_from("<IIiiHHI20x4I", data, 10)
    if header < 40 or compression not in (_FIELDS, _FIELDS_WITH_ALPHA) or bits not in (16, 32) or not any(masks[:3]):
        return None
    check_size(abs(width), abs(height))
    has_alpha = masks[3] and (header >= _FIRST_WITH_ALPHA or compression == _FIELDS_WITH_ALPHA)
    columns = (width * bits + 31) // 32 * 32 // bits  # rows are padded to 32 bits
    pixels = np.frombuffer(data, f"<u{bits // 8}", columns * abs(height), start).reshape(-1, columns)
    pixels = pixels[:: -1 if height > 0 else 1, :width].astype(np.uint32)
    channels = [np.rint((pixels & mask) * np.float32(255 / (mask or 1))).astype(np.uint8) for mask in masks[:3]]
    # Many programs declare an alpha channel and leave it at zero. Viewers then ignore it.
    if has_alpha and (alpha := pixels & masks[3]).any():
        channels.append(np.rint(alpha * np.float32(255 / masks[3])).astype(np.uint8))
    return PIL.Image.fromarray(np.stack(channels, axis=-1))
