"""Decodes an image as a person would see it: upright, on white, in 8-bit RGB. The content decides the format."""

import io
import threading
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageCms, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, summary
from vlm.core.notices import warn_once
from vlm.core.requests import Clip, Media
from vlm.core.text import format_size
from vlm.inputs.bmp import with_bit_fields
from vlm.inputs.jpeg import without_end_marker
from vlm.inputs.kinds import TIFF_OPENINGS
from vlm.inputs.scans import Look, page_frames, register_deep_greys, unknown_layout
from vlm.inputs.sources import file_bytes
from vlm.inputs.video import read_clip

# Pillow knows more, but some of those run outside programs or match almost any bytes.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "ICO", "PPM", "QOI")
_HAVE_FRAMES = ("GIF", "PNG", "WEBP", "TIFF", "AVIF")  # further frames of other formats are previews and depth maps
_NOT_PICTURES = {
    b"%PDF": "a PDF; give it as --file or --input, or as a file part",
    b"<svg": "an SVG drawing; save it as PNG",
    b"<?xml": "SVG or other XML; save it as PNG",
    b"<!doctype html": "a web page",
    b"<html": "a web page",
    b"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
}
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", *TIFF_OPENINGS)
_MOST_METADATA = 2**26  # in a PNG, once unpacked
_LOADING = [
    threading.Lock() for _ in range(61)
]  # a caller's picture reads its file on first use, and may be given twice


def decode_image(image: Media, settings: Settings, data: bytes | None = None) -> PIL.Image.Image:
    """Decodes to upright RGB. `data` spares a second read of the file. A video gives one frame."""
    if isinstance(image.content, Clip):
        image = image.content.frames[0]
    elif image.video_format:
        image = read_clip(image, settings, settings.fps, max_frames=1).frames[0]
    data = data or file_bytes(image, settings)
    try:
        if data is not None:
            picture = _first_page(_open(data, settings), image.name)
        elif isinstance(image.content, PIL.Image.Image):
            picture = image.content
        else:
            picture = _from_array(image.content, settings)
        look = Look.of(picture)
        _check_pixels(*look.size or picture.size, settings)
        picture = _loaded(picture, data)
        if not isinstance(picture, TiffImagePlugin.TiffImageFile) and look.size:
            return _upright(_stretched(_to_rgb(picture, look), look))
        return _stretched(_to_rgb(_upright(picture), look), look)
    except PIL.Image.DecompressionBombError:
        reason = _too_many_pixels(settings)
    except InputError as error:
        reason = str(error)
    except Exception as error:  # decoders raise every kind of error on a damaged file
        reason = f"it is truncated or damaged ({summary(error)})"
        if "MAX_TEXT" in str(error):
            reason = f"its metadata unpacks to over {format_size(_MOST_METADATA)}. Remove it"
    raise InputError(f"Cannot read {image.name}: {reason}.")


@cache
def _formats() -> tuple[str, ...]:
    import pi_heif

    PIL.Image.init()
    register_deep_greys()
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MOST_METADATA)
    if "HEIF" not in PIL.Image.OPEN:
        pi_heif.register_heif_opener()
    return tuple(name for name in _FORMATS if name in PIL.Image.OPEN)


def allow_pixels(settings: Settings) -> tuple[str, ...]:
    """Prepares Pillow, and returns the formats that it may open."""
    # Pillow's own limit is process-wide, and would refuse what ours allows.
    if PIL.Image.MAX_IMAGE_PIXELS is not None:
        PIL.Image.MAX_IMAGE_PIXELS = max(PIL.Image.MAX_IMAGE_PIXELS, settings.max_image_pixels)
    return _formats()


def _first_page(picture: PIL.Image.Image, name: str) -> PIL.Image.Image:
    has_more = picture.format in _HAVE_FRAMES and getattr(picture, "is_animated", False)
    if has_more and picture.format == "TIFF":
        first, *others = page_frames(picture, most=2)
        picture.seek(first)
        has_more = bool(others)
    if has_more:
        warn_once(f"{name} has several frames or pages; only the first is used.")
    return picture


def _loaded(picture: PIL.Image.Image, data: bytes | None) -> PIL.Image.Image:
    try:
        with nullcontext() if data else _LOADING[id(picture) % len(_LOADING)]:
            picture.load()
    except OSError:
        if not (data and picture.format in ("JPEG", "MPO") and (whole := without_end_marker(data))):
            raise
        return whole
    return picture


def _stretched(picture: PIL.Image.Image, look: Look) -> PIL.Image.Image:
    return picture.resize(look.size, PIL.Image.Resampling.BILINEAR) if look.size else picture


def _open(data: bytes, settings: Settings) -> PIL.Image.Image:
    if not data:
        raise InputError("it is empty")
    if picture := with_bit_fields(data, lambda width, height: _check_pixels(width, height, settings)):
        return picture
    try:
        return PIL.Image.open(io.BytesIO(data), formats=allow_pixels(settings))
    except UnidentifiedImageError:
        opening = data[:64].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        for prefix, kind in _NOT_PICTURES.items():
            if opening.startswith(prefix.lower()):
                raise InputError(f"it is not an image but {kind}") from None
        if data.startswith(TIFF_OPENINGS[:2]) and (layout := unknown_layout(data)):
            raise InputError(layout) from None
        if data.startswith(_MAGIC) or data[8:12] in (b"WEBP", b"heic", b"avif"):
            raise InputError("it is truncated or damaged") from None
        raise InputError("it is not a JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF or HEIC image") from None


def _too_many_pixels(settings: Settings) -> str:
    return f"it is over the limit of {settings.max_image_pixels:,} pixels. Shrink it, or raise max_image_pixels"


def _check_pixels(width: int, height: int, settings: Settings) -> None:
    if width * height > settings.max_image_pixels:
        raise InputError(f"at {width}x{height} {_too_many_pixels(settings)}")
    if width * height == 0:
        raise InputError("it has no pixels")


def _upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    with suppress(Exception):  # viewers show a picture whose EXIF block is broken, too
        if picture.getexif().get(PIL.Image.ExifTags.Base.Orientation, 1) != 1:  # type: ignore[attr-defined]
            return ImageOps.exif_transpose(picture)
    return picture


def _to_rgb(picture: PIL.Image.Image, look: Look) -> PIL.Image.Image:
    if picture.mode.startswith("I") or picture.mode == "F":
        picture = _narrow_grey(picture, look)
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        # Inks mean little without their profile. A broken profile leaves the plain formula.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    if picture.has_transparency_data:
        straight = picture.convert("LA") if picture.mode == "La" else picture
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), straight.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _narrow_grey(picture: PIL.Image.Image, look: Look) -> PIL.Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = np.asarray(picture)
    grey = _to_bytes(values)
    if look.white and values.max() <= look.white:
        grey = (values >> (look.white.bit_length() - 8)).astype(np.uint8)
    if look.is_inverted:
        grey = 255 - grey
    if isinstance(transparent := picture.info.get("transparency"), int):
        grey[values == transparent] = 255
    return PIL.Image.fromarray(grey)


def _to_bytes(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "buif" or not np.isfinite(values).all():
        raise InputError(f"its {values.dtype} values are not all finite numbers")
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return np.array(values >> 8, dtype=np.uint8)
    # The type does not tell the range, so take the smallest usual one that holds the values.
    black, brightest = min(0.0, float(values.min())), float(values.max())
    usual = (255, 65535) if values.dtype.kind in "iu" else (1, 255, 65535)
    white = next((level for level in usual if brightest <= level * 1.001), brightest)
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return np.array(np.rint(scaled).clip(0, 255), dtype=np.uint8)


def _from_array(source: Any, settings: Settings) -> PIL.Image.Image:
    values = np.asarray(source.detach().cpu() if hasattr(source, "detach") else source)
    if values.ndim == 3 and values.shape[0] <= 4 < values.shape[2]:
        values = values.transpose(1, 2, 0)  # channels first, as torch has them
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[:, :, 0]
    if values.ndim != 2 and not (values.ndim == 3 and values.shape[2] in (2, 3, 4)):
        raise InputError(f"its shape is {values.shape}, not height x width with up to 4 channels")
    _check_pixels(values.shape[1], values.shape[0], settings)
    return PIL.Image.fromarray(np.ascontiguousarray(_to_bytes(values)))
