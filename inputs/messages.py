"""Reads chat messages in OpenAI's, vLLM's and transformers' shapes."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm.configs.settings import DEFAULT_PROMPT, Settings
from vlm.core.errors import InputError, shorten
from vlm.core.interest import stop_if_unwanted
from vlm.core.json_fields import describe_schema
from vlm.core.requests import ChatPrompt, Clip, Detail, Media, Message, Prompt
from vlm.inputs.access import Access
from vlm.inputs.documents import Page, PageChoice, pages_of
from vlm.inputs.frames import has_timing, is_frames, timing_of
from vlm.inputs.sources import file_bytes, open_media

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_SOURCE_KEYS = ("image_url", "image", "image_pil", "video_url", "video", "url", "path", "base64")
_IMAGE_KINDS, _VIDEO_KINDS = ("image_url", "image", "image_pil", "input_image"), ("video_url", "video")
_PDF_IN_BASE64 = "JVBERi"
_DETAILS: dict[object, Detail | None] = {None: None, "auto": None, "low": "low", "high": "high", "original": "high"}


def read_detail(value: object) -> Detail | None:
    if not isinstance(value, str | None) or value not in _DETAILS:
        raise InputError(f"detail must be low, high or auto, not {shorten(repr(value))}.")
    return _DETAILS[value]


def check_image_count(images: int, settings: Settings) -> None:
    if images > settings.max_images_per_prompt:
        limit = settings.max_images_per_prompt
        raise InputError(f"The prompt has {images} images, and the limit is {limit}. Raise max_images_per_prompt.")


def usual_prompt(images: Sequence[Media], settings: Settings) -> str:
    is_video = settings.prompt == DEFAULT_PROMPT and all(image.video_format for image in images)
    return "Describe this video." if is_video else settings.prompt


def document_images(whole: Media, choice: PageChoice, settings: Settings) -> list[Media]:
    """Returns the chosen pages of a PDF or a TIFF, not drawn yet, or else the image or video that it is."""
    if whole.video_format or not isinstance(whole.content, bytes | Path):
        return [whole]
    if (pages := pages_of(whole.content, whole.name, choice, settings)) == []:
        raise InputError(f"{whole.name} has none of those pages.")
    return [Media(page, whole.name, whole.detail) for page in pages] if pages else [whole]


def drawn(part: Media, settings: Settings) -> Media:
    return part.content.render(settings, part.detail) if isinstance(part.content, Page) else part


def with_schema(prompt: Prompt, schema: dict[str, Any] | None) -> Prompt:
    """Tells the model a schema's fields, at the end of the user's last message. A raw prompt stays as it is."""
    if not (schema and isinstance(prompt, ChatPrompt) and (text := describe_schema(schema))):
        return prompt
    messages = list(prompt.messages)
    for index in [index for index, message in enumerate(messages) if message.role == "user"][-1:]:
        *parts, last = messages[index].parts
        ending = (f"{last}\n\n{text}".lstrip(),) if isinstance(last, str) else (last, text)
        messages[index] = replace(messages[index], parts=(*parts, *ending))
    return replace(prompt, messages=tuple(messages))


def read_messages(
    messages: object,
    settings: Settings,
    detail: Detail | None = None,
    access: Access | None = None,
    folder: Path = Path(),
) -> tuple[Message, ...]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list with at least one message.", "messages")
    reader = _Reader(settings, detail, access, folder)
    # No page is drawn until all are counted.
    return _each(reader.drawn, _each(reader.message, messages))


def _each(read: Callable[[Any], Message], messages: Sequence[Any]) -> tuple[Message, ...]:
    result = []
    for index, message in enumerate(messages):
        try:
            result.append(read(message))
        except InputError as error:
            raise InputError(f"messages[{index}]: {error}", f"messages[{index}]") from None
    return tuple(result)


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI sends the arguments as JSON text, and templates expect an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError("Each of tool_calls needs a function with a name.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model once wrote them, so they may be anything
            arguments = json.loads(arguments)
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


class _Reader:
    def __init__(self, settings: Settings, detail: Detail | None, access: Access | None, folder: Path) -> None:
        self._folder = folder
        self._settings, self._detail, self._access, self._images = settings, detail, access, 0

    def message(self, message: object) -> Message:
        if not isinstance(message, Mapping):
            raise InputError("A message must be an object with a role and content.")
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or role not in _ROLES:
            raise InputError(f"role must be one of {', '.join(_ROLES)}, not {shorten(repr(role))}.")
        if content is None and role != "assistant":
            raise InputError("The message has no content.")
        parts: Sequence[object] = content if isinstance(content, list | tuple) else [content or ""]
        if not isinstance(content, str | list | tuple | None):
            raise InputError("content must be text or a list of parts.")
        extra = {key: value for key, value in message.items() if key not in ("role", "content") and value is not None}
        if lost := [key for key in extra if key in ("images", "videos", *_SOURCE_KEYS)]:
            raise InputError(f"'{lost[0]}' is not read beside content. Put each image in content as an image_url part.")
        if legacy_call := extra.pop("function_call", None):
            extra["tool_calls"] = [{"function": legacy_call}]
        if calls := extra.pop("tool_calls", None):
            extra["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list | tuple) else [calls]))
        return Message(_ROLES[role], tuple(item for part in parts for item in self._parts(part)) or ("",), extra)

    def drawn(self, message: Message) -> Message:
        parts = (part if isinstance(part, str) else drawn(part, self._settings) for part in message.parts)
        return replace(message, parts=tuple(parts))

    def _parts(self, part: Any) -> Sequence[str | Media]:
        stop_if_unwanted()
        if isinstance(part, Mapping) and (upload := self._upload(part)):
            return self._file({"filename": upload[0], "file_data": upload[1], "detail": part.get("detail")})
        if isinstance(part, Mapping) and part.get("type") in ("file", "input_file"):
            return self._file(part["file"] if isinstance(part.get("file"), Mapping) else part)
        return [self._part(part)]

    def _upload(self, part: Mapping[str, Any]) -> tuple[str, Path] | None:
        file_id = (part["file"] if isinstance(part.get("file"), Mapping) else part).get("file_id")
        return self._access.upload(str(file_id)) if file_id and self._access and self._access.upload else None

    def _file(self, file: Mapping[str, Any]) -> list[Media]:
        """Returns each page of a PDF or TIFF, or else the image or video that it is."""
        if (source := file.get("file_data") or file.get("file_url")) is None:
            raise InputError("A file part needs its content in file_data, or on a server a file_id.")
        if isinstance(source, str) and source.startswith(_PDF_IN_BASE64):
            source = f"data:;base64,{source}"
        detail = read_detail(file.get("detail")) or self._detail
        whole = open_media(source, self._settings, detail, self._access, self._folder)
        images = document_images(
            replace(whole, name=shorten(file.get("filename") or whole.name)), PageChoice(), self._settings
        )
        self._count(len(images))
        return images

    def _count(self, images: int) -> None:
        self._images += images
        check_image_count(self._images, self._settings)

    def _part(self, part: Any) -> str | Media:
        if isinstance(part, str):
            return part
        if not isinstance(part, Mapping):
            raise InputError("A content part must be text or an object with a type.")
        source: Any = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
        kind = part.get("type") or ("text" if source is None else "image")
        if kind in ("text", "input_text", "output_text", "refusal"):
            if not isinstance(text := part.get("text", part.get("refusal")), str):
                raise InputError("A text part needs a string in 'text'.")
            return text
        if kind not in (*_IMAGE_KINDS, *_VIDEO_KINDS):
            remedy = "Use text, image_url, video_url or file."
            raise InputError(f"Content parts of type {shorten(repr(kind))} are not supported. {remedy}")
        detail = part.get("detail")
        if isinstance(source, Mapping):
            detail = source.get("detail", detail)
            source = source.get("url")
        if source is None:
            raise InputError(f"The {kind} part has no {'video' if kind in _VIDEO_KINDS else 'image'}. Give it a url.")
        self._count(1)
        kind = "video" if not part.get("type") and (part.get("video") is source or "video_url" in part) else kind
        if kind in _VIDEO_KINDS and is_frames(source) and not has_timing(source):
            source = source, timing_of(dict(part))
        level = read_detail(detail) or self._detail
        image = open_media(source, self._settings, level, self._access, self._folder, kind in _VIDEO_KINDS)
        return replace(image, name=shorten(part.get("filename") or image.name, 200))


def write_image(image: Media, settings: Settings, is_local: bool = False) -> dict[str, Any]:
    """Returns a content part that needs none of this machine's files. For a local reader, a video stays on disk."""
    if isinstance(clip := image.content, Clip):
        frames = [write_image(frame, settings)["image_url"]["url"] for frame in clip.frames]
        timing = {"timestamps": clip.timestamps or None, "duration": clip.duration}
        return {"type": "video", "video": frames, "detail": image.detail, **timing}
    kind = "video_url" if image.video_format else "image_url"
    if is_local and image.video_format and isinstance(image.content, Path):
        url = image.content.absolute().as_uri()
    else:
        url = "data:application/octet-stream;base64," + base64.b64encode(file_bytes(image, settings) or b"").decode()
    return {"type": kind, kind: {"url": url, "detail": image.detail}, "filename": image.name}


def write_messages(messages: Sequence[Message], settings: Settings, is_local: bool = False) -> list[dict[str, Any]]:
    """Writes messages in OpenAI's format: the reverse of `read_messages`."""

    def written(part: str | Media) -> dict[str, Any]:
        return {"type": "text", "text": part} if isinstance(part, str) else write_image(part, settings, is_local)

    return [{"role": m.role, "content": list(map(written, m.parts)), **m.extra} for m in messages]
