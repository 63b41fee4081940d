"""Reads the prompts of vLLM's and xLLM's offline APIs."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, suggestion
from vlm.core.requests import Detail, RawPrompt
from vlm.inputs.frames import has_timing
from vlm.inputs.messages import check_image_count
from vlm.inputs.sources import open_media

_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs")


def is_token_list(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, Integral) for item in value)


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Mapping) and "role" in item for item in value)


def one_or_many(prompts: Any) -> list[Any]:
    is_one = isinstance(prompts, str | Mapping) or is_token_list(prompts) or not isinstance(prompts, Iterable)
    return [prompts] if is_one else list(prompts)


def read_prompt(prompt: Any, settings: Settings, detail: Detail | None) -> tuple[RawPrompt, dict[str, Any]]:
    """Returns the prompt, and its own processor settings."""
    if isinstance(prompt, str):
        return RawPrompt(prompt), {}
    if is_token_list(prompt):
        prompt = {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        raise InputError(f"A prompt must be a string or a dict, not {type(prompt).__name__}.")
    for key in prompt:
        if key not in _KEYS:
            hint = ". Messages go to chat()." if key in ("role", "content") else suggestion(str(key), _KEYS)
            raise InputError(f"Unknown key '{key}'{hint}")
    content: str | tuple[int, ...]
    if is_token_list(prompt.get("prompt_token_ids")):
        content = tuple(map(int, prompt["prompt_token_ids"]))
    elif isinstance(prompt.get("prompt"), str) and prompt.get("prompt_token_ids") is None:
        content = prompt["prompt"]
    else:
        raise InputError("It needs a string in 'prompt', or a list of ids in 'prompt_token_ids'.")
    images, videos = _sources(_mapping(prompt, "multi_modal_data"))
    check_image_count(len(images) + len(videos), settings)
    media = [open_media(source, settings, detail) for source in images]
    media += [open_media(source, settings, detail, expects_video=True) for source in videos]
    return RawPrompt(content, tuple(media)), _mapping(prompt, "mm_processor_kwargs")


def _mapping(prompt: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = prompt.get(key)
    if not isinstance(value, Mapping | None):
        raise InputError(f"'{key}' must be a dict, not {type(value).__name__}.")
    return dict(value or {})


def _sources(data: dict[str, Any]) -> tuple[list[object], list[object]]:
    """Returns the images and the videos. As in vLLM, a list of pictures under "video" is one video's frames."""
    if others := [key for key, value in data.items() if key not in ("image", "video") and value is not None]:
        raise InputError(f"multi_modal_data has '{others[0]}', and only 'image' and 'video' are supported.")
    images, videos = data.get("image"), data.get("video")
    has_images = isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4
    has_videos = getattr(videos, "ndim", None) == 5 or (
        isinstance(videos, list | tuple) and not has_timing(videos) and not any(map(_is_picture, videos))
    )
    return _listed(images, has_images), _listed(videos, has_videos)


def _listed(given: Any, is_several: bool) -> list[object]:
    return [] if given is None else list(given) if is_several else [given]


def _is_picture(source: Any) -> bool:
    return hasattr(source, "getpixel") or getattr(source, "ndim", None) in (2, 3)
