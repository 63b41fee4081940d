"""Checks that a checkpoint is what vlm expects, from its small files and its tensors' headers."""

import io
import math
from collections.abc import Callable, Iterator
from typing import Any

import PIL.Image

from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError, VlmError
from vlm.core.notices import overhearing
from vlm.core.requests import ChatPrompt, Media, Message, Request
from vlm.core.text import count
from vlm.frontend.processor import Processor
from vlm.models.loader import ModelLoader

Shapes = dict[str, list[int]]
_TEXT = "Zoë paid 1,234.50 € for\nthe 猫."
_PACKED = ("qweight", "weight_packed")


def verify_shapes(settings: Settings) -> dict[str, Any]:
    loader = ModelLoader(settings)
    about, parameters = loader.architecture, loader.source.weight_counts().total
    config = f"{about.model_type} on the {about.route} route, "
    config += f"with {parameters:,} parameters and a context of {about.context:,}."
    rows = [{"name": "config", "passed": True, "detail": config}]
    checks: dict[str, Callable[[ModelLoader], str]] = {
        "tensors": _tensors,
        "tokenizer": _tokenizer,
        "template": _template,
    }
    for name, check in checks.items():
        try:
            rows.append({"name": name, "passed": True, "detail": check(loader)})
        except VlmError as error:
            rows.append({"name": name, "passed": False, "detail": str(error)})
    return {"model": settings.model, "checks": rows, "passed": all(row["passed"] for row in rows)}


def _tensors(loader: ModelLoader) -> str:
    expected, rename = loader.source.expected_tensors()
    stored = {rename(name): shape for name, shape in loader.files.tensor_shapes().items()}
    is_packed = loader.architecture.is_prequantised
    if faults := [fault for name, shape in expected.items() for fault in _faults(name, list(shape), stored, is_packed)]:
        raise SettingsError(f"{count(len(faults), 'fault')}: {'; '.join(faults[:3])}{'; ...' if faults[3:] else '.'}")
    return f"All {len(expected):,} are there, with their {'names' if is_packed else 'shapes'}."


def _faults(name: str, shape: list[int], stored: Shapes, is_packed: bool) -> Iterator[str]:
    module, _, ending = name.rpartition(".")
    if module.endswith(".experts") and len(shape) == 3:
        if name in stored:  # some have the inputs first
            shape = shape if list(stored[name]) == shape else [shape[0], shape[2], shape[1]]
        else:  # each expert has tensors of its own
            is_mixtral, is_down = any(key.startswith(f"{module}.0.w1.") for key in stored), ending == "down_proj"
            own = (("gate_proj", "up_proj"), ("down_proj",), ("w1", "w3"), ("w2",))[2 * is_mixtral + is_down]
            for part in (f"{module}.{index}.{projection}.weight" for index in range(shape[0]) for projection in own):
                yield from _faults(part, [shape[1] // len(own), shape[2]], stored, is_packed)
            return
    if name not in stored:
        if not (is_packed and ending == "weight" and any(f"{module}.{packed}" in stored for packed in _PACKED)):
            yield f"{name} is missing"
    elif list(stored[name]) != shape and not (is_packed and math.prod(stored[name]) < math.prod(shape)):
        yield f"{name} is {list(stored[name])}, and config.json calls for {shape}"


def _tokenizer(loader: ModelLoader) -> str:
    tokenizer, about = loader.prompt_parts[0], loader.architecture
    ids = tokenizer.encode(_TEXT)
    if (largest := max(*ids, *about.eos_token_ids, 0)) >= about.vocab_size:
        raise SettingsError(f"It has the token {largest:,}, and the model has only {about.vocab_size:,}.")
    if not about.generates:
        return f"A sample has {count(len(ids), 'token')}."
    stops = dict.fromkeys(one for one in (*about.eos_token_ids, tokenizer.eos_token_id) if one is not None)
    if not stops:
        raise SettingsError("No token ends an answer. Set eos_token_id in generation_config.json.")
    return f"Answers end at {', '.join(map(tokenizer.token_name, stops))}."


def _template(loader: ModelLoader) -> str:
    processor, images = Processor(loader), list[Media]()
    if not loader.architecture.generates:
        return "An encoder needs none."
    if processor.vision:
        PIL.Image.new("RGB", (224, 224)).save(file := io.BytesIO(), "PNG")
        images.append(Media(file.getvalue(), "a sample", "low"))
    turns = Message("system", ("Be brief.",)), Message("user", (*images, "One?")), Message("assistant", ("Yes.",))
    with overhearing() as warnings:
        tokens = len(processor.tokenize(Request("", ChatPrompt((*turns, Message("user", ("Two?",)))))))
    facts, shown = processor.facts(), " and an image" * len(images)
    kind = "It is the model's own" if facts.has_chat_template else "The model has none, so a plain one stands in"
    tools = ", with tools" * facts.carries_tools
    return " ".join([f"{kind}{tools}. Four turns{shown} make {count(tokens, 'token')}.", *warnings])
