"""The settings that decide a job's answers. A job resumes only under the same ones."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from vlm.configs.settings import FRAME_SETTINGS, Settings
from vlm.core.sampling import SPEED_ONLY
from vlm.runners.generate.question import Question

_ENGINE = (
    "revision",
    "tokenizer",
    "chat_template",
    "prompt_format",
    "mm_processor_kwargs",
    "quantization",
    "seed",
    "pooling",
)
_MODEL_FILES = (".json", ".safetensors", ".bin", ".jinja", ".model")
_SAMPLE_BYTES = 2**20


def engine_recipe(settings: Settings) -> dict[str, Any]:
    recipe = {name: getattr(settings, name) for name in _ENGINE}
    if settings.chat_template and os.path.isfile(settings.chat_template):  # noqa: PTH113 (it may be too long for a path)
        recipe["chat_template"] = Path(settings.chat_template).read_text(errors="replace")
    recipe |= {name: value for name in FRAME_SETTINGS if (value := getattr(settings, name)) != getattr(Settings, name)}
    recipe |= {
        name: value for name in ("kv_cache_dtype", "compute_dtype") if (value := getattr(settings, name)) != "auto"
    }
    if settings.lora:
        recipe["lora"] = _model(settings.lora)
    if settings.lora_modules:
        recipe["lora_modules"] = {name: _model(path) for name, path in settings.named_adapters.items()}
    return recipe | {"model": _model(settings.model), "dtype": None if settings.dtype == "auto" else settings.dtype}


def recipe_of(question: Question, settings: Settings, engine: dict[str, Any]) -> dict[str, Any]:
    """Returns a job's settings. Unset ones are left out, so that a later release may add more."""
    recipe = engine | settings.sampling | question.params.given() | question.frames
    recipe |= {
        "task": question.pooling and question.pooling.task,
        "prompt": settings.prompt if question.text is None else question.text,
        "system": question.system,
        "raw": question.raw or None,
        "detail": question.detail,
        "truncate": question.truncate,
        "reasoning_effort": question.effort,
    }
    recipe |= dict.fromkeys(SPEED_ONLY)
    return dict(json.loads(json.dumps({name: value for name, value in recipe.items() if value not in (None, {})})))


def _model(name: str) -> str:
    """A folder counts by its files' sizes and ends, so it may move, but not be trained again."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return name
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES and path.is_file()):
        with path.open("rb") as file:
            digest.update(
                f"{path.name} {file.seek(max(0, path.stat().st_size - _SAMPLE_BYTES))}".encode(errors="replace")
            )
            digest.update(file.read())
    return f"files {digest.hexdigest()[:12]}"
