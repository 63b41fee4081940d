"""The settings that decide a job's answers. A job resumes only under the same ones."""

import hashlib
import json
from typing import Any

from vlm.configs.settings import FRAME_SETTINGS, Settings
from vlm.core.errors import shorten
from vlm.core.sampling import SPEED_ONLY
from vlm.models.loading.identity import identities, is_same
from vlm.runners.generate.limits import LIMIT_SETTINGS
from vlm.runners.generate.migration import name_in_1
from vlm.runners.generate.question import Question

Recipe = dict[str, Any]
_ENGINE = ("revision", "prompt_format", "mm_processor_kwargs", "quantization", "seed", "pooling")
_TYPES = ("dtype", "kv_cache_dtype", "compute_dtype")


def engine_recipe(settings: Settings) -> Recipe:
    recipe = {name: getattr(settings, name) for name in _ENGINE} | identities(settings)
    if settings.quantization == "fp8":  # one name for a quantised checkpoint; any other model can only mean fp8 by it
        recipe["quantization"] = "checkpoint"
    recipe |= {name: value for name in FRAME_SETTINGS if (value := getattr(settings, name)) != getattr(Settings, name)}
    recipe |= {name: value for name in _TYPES if (value := getattr(settings, name)) != "auto"}
    for identity in filter(None, (recipe["model"], recipe.get("lora"), *recipe.get("lora_modules", {}).values())):
        identity["older_name"] = name_in_1(identity["name"])
    if settings.tokenizer:
        recipe["tokenizer"]["older_name"] = settings.tokenizer
    return _stored(recipe)


def recipe_of(question: Question, settings: Settings, engine: Recipe) -> Recipe:
    """Returns a job's settings."""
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
    return _stored(recipe | dict.fromkeys((*SPEED_ONLY, *LIMIT_SETTINGS)))


def _stored(recipe: Recipe) -> Recipe:
    """Leaves out what is unset, so that a later release may add more."""
    return dict(json.loads(json.dumps({name: value for name, value in recipe.items() if value not in (None, {})})))


def difference(then: Recipe, now: Recipe) -> str | None:
    """Names the first setting that has changed, in words that follow "was made with"."""
    for name in now | then:
        if not is_same(was := then.get(name), value := now.get(name)):
            if _is_identity(was) and _shown(was) == _shown(value):
                return f"{name} {_shown(was)}, whose files have changed since"
            return f"{name} {_shown(was)}, and now that is {_shown(value)}"
    return None


def updated(then: Any, now: Any) -> Any:
    """Returns equal settings as they are to be stored: with every digest that either of them knows."""
    if _is_identity(now):
        return {"name": now["name"], "digest": now["digest"] or (then or {}).get("digest")}
    if isinstance(now, dict):
        return {name: updated((then or {}).get(name), value) for name, value in now.items()}
    return now


def index_fields(recipe: Recipe, question: Question) -> dict[str, Any]:
    """Returns what each row of an index says of its vector, so that a query can be embedded in the same way."""
    made_with = {name: value for name, value in updated(None, recipe).items() if name not in ("task", "prompt")}
    return {"model": recipe["model"]["name"], "made_with": _stored(made_with | {"text": question.text})}


def recipe_digest(recipe: Recipe) -> str:
    """Returns a short text that changes when the settings do, but not when the model's folder moves."""

    def content(value: Any) -> Any:
        if _is_identity(value):
            return value["digest"] or value["name"]
        return {name: content(item) for name, item in value.items()} if isinstance(value, dict) else value

    return hashlib.sha256(json.dumps(content(recipe), sort_keys=True).encode()).hexdigest()[:16]


def _is_identity(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str) and "digest" in value


def _shown(value: Any) -> str:
    return str(value["name"]) if _is_identity(value) else "unset" if value is None else shorten(repr(value), 60)
