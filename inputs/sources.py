"""Every way to name an image or video: path, URL, data URI, bare base64, bytes, stream, PIL image, array."""

import base64
import binascii
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, unquote_to_bytes

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, shorten
from vlm.core.requests import PICKED_FRAMES, Detail, Media
from vlm.core.text import format_size
from vlm.inputs.access import Access
from vlm.inputs.frames import is_frames, read_frames
from vlm.inputs.kinds import OPENING_BYTES, video_format

_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\s]+={0,2}\s*")
# How PNG, JPEG, GIF, WebP, BMP, both TIFFs and HEIC or AVIF begin in base64.
_BASE64_OPENINGS = ("iVBORw0KGg", "/9j/", "_9j_", "R0lGOD", "UklGR", "Qk", "SUkq", "TU0A", "AAAA")
_SHORTEST_BASE64_IMAGE = 32
_BASE64_TURN = threading.Lock()


@dataclass(frozen=True)
class _Limit:
    size: int
    kind: str

    def check(self, size: int, name: str) -> None:
        if size > self.size:
            raise InputError(
                f"Cannot read {name}: it is over the limit of {format_size(self.size)}. Raise max_{self.kind}_size."
            )


def _limit(settings: Settings, is_video: bool) -> _Limit:
    return _Limit(settings.max_video_size, "video") if is_video else _Limit(settings.max_image_size, "image")


def open_media(
    source: object,
    settings: Settings,
    detail: Detail | None = None,
    access: Access | None = None,
    folder: Path = Path(),
    expects_video: bool = False,
) -> Media:
    """Opens an image or a video. Files stay on disk; what can be read only once, or from afar, is read now.

    `access` limits what the source may name, for a caller who is not the machine's user. Relative paths
    start from `folder`. The content decides whether it is a video.
    """
    if expects_video and is_frames(source):
        clip = read_frames(source, lambda frame: open_media(frame, settings, detail or "low", access, folder), settings)
        return Media(clip, "the video's frames", detail, PICKED_FRAMES)
    content: object
    limit = _limit(settings, expects_video)
    if isinstance(source, str):
        content, name = _from_text(source, limit, settings.fetch_timeout, access, folder)
    elif isinstance(source, os.PathLike):
        content, name = _from_path(Path(source), limit), os.fspath(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        content, name = bytes(source), f"the {limit.kind}'s bytes"
    elif (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):  # it is slow to import
        content, name = source, str(getattr(source, "filename", "") or "the PIL image")
    elif hasattr(source, "__array__"):
        content, name = source, "the image array"
    elif hasattr(source, "read"):
        name = str(getattr(source, "name", f"the {limit.kind} stream"))
        content = _read(source, name, limit)  # type: ignore[arg-type]
    else:
        kind = type(source).__name__
        raise InputError(f"An image must be a path, URL, data URI, bytes, PIL image or array, not {kind}.")
    container = None
    if isinstance(content, bytes | Path):
        opening, size = _opening_and_size(content, name)
        container = video_format(opening)
        if expects_video and not container:
            raise InputError(
                f"Cannot read {name}: it is not an MP4, MOV, WebM, MKV, AVI, MPEG, MTS, FLV, Ogg or WMV video."
            )
        _limit(settings, bool(container)).check(size, name)
    elif expects_video:
        raise InputError("A video must be a path, URL, data URI, bytes, or its frames as a list or an array.")
    return Media(content, name, detail, container)


def file_bytes(image: Media, settings: Settings) -> bytes | None:
    """Returns the encoded file, or None for an image that is pixels already."""
    if isinstance(image.content, Path):
        return _read_file(image.content, image.name, _limit(settings, bool(image.video_format)))
    return image.content if isinstance(image.content, bytes) else None


def _opening_and_size(content: bytes | Path, name: str) -> tuple[bytes, int]:
    if isinstance(content, bytes):
        return content[:OPENING_BYTES], len(content)
    try:
        with content.open("rb") as file:
            return file.read(OPENING_BYTES), file.seek(0, os.SEEK_END)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None


def _from_text(
    text: str, limit: _Limit, timeout: float, access: Access | None, folder: Path
) -> tuple[bytes | Path, str]:
    trimmed = text.strip()
    scheme = trimmed[:16].partition(":")[0].lower() if ":" in trimmed[:16] else ""
    if not trimmed:
        raise InputError("The image's path or URL is empty.")
    if scheme in ("http", "https"):
        from vlm.inputs.fetch import fetch  # httpx is slow to import

        return fetch(trimmed, limit.size, f"max_{limit.kind}_size", timeout, access), shorten(trimmed)
    if scheme == "data":
        header, comma, payload = trimmed.partition(",")
        if not comma:
            raise InputError("The data URI has no comma. It should look like data:image/png;base64,...")
        if header.lower().rstrip().endswith("base64"):
            return _from_base64(unquote(payload), "the data URI", limit), "the data URI"
        return unquote_to_bytes(payload), "the data URI"
    if scheme == "file":
        return _from_path(folder / _path_of_url(trimmed, access), limit), shorten(trimmed, 200)
    if access or not os.path.exists(folder / text):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        if _looks_like_base64(trimmed):
            return _from_base64(trimmed, "the base64 image", limit), "the base64 image"
        if scheme and trimmed[len(scheme) :].startswith("://"):
            raise InputError(f"Cannot read {shorten(trimmed)}: only http, https, file and data URLs are supported.")
    path = access.local_file(text) if access else Path(text) if text.startswith("~/") else folder / text
    return _from_path(path, limit), shorten(text, 200)


def _looks_like_base64(text: str) -> bool:
    likely = text.startswith(_BASE64_OPENINGS) or len(text) > 1024
    return likely and len(text) >= _SHORTEST_BASE64_IMAGE and bool(_BASE64.fullmatch(text))


def _path_of_url(url: str, access: Access | None) -> Path:
    # People write file://photos/a.jpg for a relative path, and leave '#' and '?' in names unescaped.
    literal = url[len("file:") :].removeprefix("//")
    literal = literal.removeprefix("localhost") if literal.startswith("localhost/") else literal
    if access:
        return access.local_file(unquote(literal))
    return Path(literal if os.path.exists(literal) else unquote(literal))  # noqa: PTH110


def _pieces(text: str, size: int = 2**16) -> Iterator[str]:
    return (text[start : start + size] for start in range(0, len(text), size))


def _from_base64(text: str, name: str, limit: _Limit) -> bytes:
    # In pieces and one image at a time: each call holds the GIL, which a server's event loop and the engine need too.
    try:
        with _BASE64_TURN:
            compact = "".join("".join(piece.split()) for piece in _pieces(text)).rstrip("=")
            limit.check(len(compact) * 3 // 4, name)
            padded = (piece + "=" * (-len(piece) % 4) for piece in _pieces(compact))
            return b"".join(base64.b64decode(piece, altchars=b"-_", validate=True) for piece in padded)
    except InputError:
        raise
    except (binascii.Error, ValueError):
        raise InputError(f"Cannot read {name}: it is not valid base64, or is cut short.") from None


def _from_path(path: Path, limit: _Limit) -> bytes | Path:
    name = shorten(path, 200)
    try:
        path = path.expanduser().absolute()
        status = path.stat()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read the {limit.kind} {name}: {getattr(error, 'strerror', None) or error}.") from None
    if stat.S_ISDIR(status.st_mode):
        raise InputError(f"Cannot read the {limit.kind} {name}: it is a folder.")
    if not stat.S_ISREG(status.st_mode):
        return _read_file(path, name, limit)  # a pipe, as in <(curl ...)
    return path


def _read_file(path: Path, name: str, limit: _Limit) -> bytes:
    try:
        with path.open("rb") as stream:
            return _read(stream, name, limit)
    except OSError as error:
        raise InputError(f"Cannot read the {limit.kind} {name}: {error.strerror}.") from None


def _read(stream: BinaryIO, name: str, limit: _Limit) -> bytes:
    data = bytearray()
    while True:
        chunk: Any = stream.read(1024**2)
        if not chunk:
            return bytes(data)
        if isinstance(chunk, str):
            raise InputError(f"Cannot read {name}: it is open as text. Open it with mode 'rb'.")
        data += chunk
        limit.check(len(data), name)
