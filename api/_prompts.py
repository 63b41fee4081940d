"""Reads the prompts of vLLM's and xLLM's offline APIs."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, suggestion
from vlm.core.requests import Detail, RawPrompt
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
    sources = _image_sources(_mapping(prompt, "multi_modal_data"))
    check_image_count(len(sources), settings)
    images = tuple(open_media(source, settings, detail) for source in sources)
    return RawPrompt(content, images), _mapping(prompt, "mm_processor_kwargs")


def _mapping(prompt: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = prompt.get(key)
    if not isinstance(value, Mapping | None):
        raise InputError(f"'{key}' must be a dict, not {type(value).__name__}.")
    return dict(value or {})


def _image_sources(data: dict[str, Any]) -> list[object]:
    if others := [key for key, value in data.items() if key != "image" and value is not None]:
        raise InputError(f"multi_modal_data has '{others[0]}', and only 'image' is supported. chat() takes videos.")
    images = data.get("image")
    is_several = isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4
    return [] if images is None else list(images) if is_several else [images]
