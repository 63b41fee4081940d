"""Decodes an image as a person would see it: upright, on white, in 8-bit RGB. The content decides the format."""

import io
import logging
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageCms, ImageOps, UnidentifiedImageError

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, summary
from vlm.core.requests import Clip, Media
from vlm.inputs.sources import file_bytes
from vlm.inputs.video import read_clip

logger = logging.getLogger(__name__)

# Pillow knows more, but some of those run outside programs or match almost any bytes.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "ICO", "PPM", "QOI")
_HAVE_FRAMES = ("GIF", "PNG", "WEBP", "TIFF", "AVIF")  # further frames of other formats are previews and depth maps
_NOT_PICTURES = {
    b"%PDF": "a PDF; give it as --input, or as a file part",
    b"<svg": "an SVG drawing; save it as PNG",
    b"<?xml": "SVG or other XML; save it as PNG",
    b"<!doctype html": "a web page",
    b"<html": "a web page",
    b"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
}
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")


def decode_image(image: Media, settings: Settings, data: bytes | None = None) -> PIL.Image.Image:
    """Decodes to upright RGB. `data` spares a second read of the file. A video gives one frame."""
    if isinstance(image.content, Clip):
        image = image.content.frames[0]
    elif image.video_format:
        image = read_clip(image, settings, settings.fps, max_frames=1).frames[0]
    data = data or file_bytes(image, settings)
    try:
        if data is not None:
            picture = _open(data, settings)
        elif isinstance(image.content, PIL.Image.Image):
            picture = image.content
        else:
            picture = _from_array(image.content, settings)
        _check_pixels(picture.width, picture.height, settings)
        if data is not None and picture.format in _HAVE_FRAMES and getattr(picture, "is_animated", False):
            _warn_once(f"{image.name} has several frames or pages; only the first is used.")
        picture.load()
        return _to_rgb(_upright(picture))
    except PIL.Image.DecompressionBombError:
        reason = _too_many_pixels(settings)
    except InputError as error:
        reason = str(error)
    except Exception as error:  # decoders raise every kind of error on a damaged file
        reason = f"it is truncated or damaged ({summary(error)})"
    raise InputError(f"Cannot read {image.name}: {reason}.")


@cache
def _formats() -> tuple[str, ...]:
    import pi_heif

    PIL.Image.init()
    if "HEIF" not in PIL.Image.OPEN:
        pi_heif.register_heif_opener()
    return tuple(name for name in _FORMATS if name in PIL.Image.OPEN)


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _open(data: bytes, settings: Settings) -> PIL.Image.Image:
    if not data:
        raise InputError("it is empty")
    # Pillow's own limit is process-wide, and would refuse what ours allows.
    if PIL.Image.MAX_IMAGE_PIXELS is not None:
        PIL.Image.MAX_IMAGE_PIXELS = max(PIL.Image.MAX_IMAGE_PIXELS, settings.max_image_pixels)
    try:
        return PIL.Image.open(io.BytesIO(data), formats=_formats())
    except UnidentifiedImageError:
        opening = data[:64].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        for prefix, kind in _NOT_PICTURES.items():
            if opening.startswith(prefix.lower()):
                raise InputError(f"it is not an image but {kind}") from None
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


def _to_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I") or picture.mode == "F":
        picture = _narrow_grey(picture)
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        # Inks mean little without their profile. A broken profile leaves the plain formula.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    if picture.has_transparency_data:
        straight = picture.convert("LA") if picture.mode == "La" else picture
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), straight.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _narrow_grey(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = np.asarray(picture)
    grey = _to_bytes(values)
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
