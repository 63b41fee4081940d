"""What a model's config files say: its shape, its context, and how it stops and samples."""

from dataclasses import dataclass
from typing import Any, Literal

from transformers import AutoConfig

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, SettingsError, summary
from vlm.core.sampling import SamplingParams
from vlm.devices.layers import Heads
from vlm.models.files import ModelFiles, read_json

# How images become tokens: as square tiles that are encoded one by one, or as one grid of patches under M-RoPE.
Vision = Literal["tiles", "grid"]

# The fused route's allow-list. A type that only looks alike could give wrong logits without any error.
_TEXT_MODELS = ("llama", "mistral", "qwen2", "qwen3")
_DECODERS = (*_TEXT_MODELS, "qwen2_vl_text", "qwen2_5_vl_text")
_VISION_MODELS: dict[str, Vision] = {"idefics3": "tiles", "smolvlm": "tiles", "qwen2_vl": "grid", "qwen2_5_vl": "grid"}
_MODEL_SAMPLING = ("temperature", "top_p", "top_k", "min_p")


@dataclass(frozen=True)
class Architecture:
    config: Any
    vision: Vision | None
    layers: int
    heads: Heads
    vocab_size: int
    context: int
    checkpoint_dtype: str | None
    eos_token_ids: tuple[int, ...]
    sampling: dict[str, Any]


def read_architecture(files: ModelFiles, settings: Settings) -> Architecture:
    stored = read_json(files.folder / "config.json")
    model_type = stored.get("model_type")
    if model_type not in (*_TEXT_MODELS, *_VISION_MODELS):
        supported = ", ".join((*_VISION_MODELS, *_TEXT_MODELS))
        raise SettingsError(f"'{files.name}' is of type '{model_type}', which vlm cannot run. It runs {supported}.")
    if stored.get("quantization_config"):
        raise SettingsError(f"'{files.name}' is a quantised checkpoint, which vlm cannot run. Use the 16-bit one.")
    if "AutoModelForCausalLM" in stored.get("auto_map", {}):
        raise SettingsError(f"'{files.name}' replaces the {model_type} model with its own code, which vlm cannot run.")
    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=settings.trust_remote_code)
    except Exception as error:
        raise SettingsError(f"Cannot read the config.json of '{files.name}': {summary(error)}.") from error
    text = config.get_text_config()
    if text.model_type not in _DECODERS or text.hidden_act not in ("silu", "swish"):
        raise SettingsError(
            f"'{files.name}' has a {text.model_type} decoder with {text.hidden_act}; vlm cannot run it."
        )

    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    generation = read_json(files.folder / "generation_config.json")
    eos = generation.get("eos_token_id", text.eos_token_id)
    dtype = config.dtype or text.dtype
    return Architecture(
        config=config,
        vision=_VISION_MODELS.get(model_type),
        layers=text.num_hidden_layers,
        heads=Heads(text.num_attention_heads, text.num_key_value_heads, head_size),
        vocab_size=text.vocab_size,
        context=_context(text, settings),
        checkpoint_dtype=dtype and str(dtype).removeprefix("torch."),
        eos_token_ids=tuple(eos) if isinstance(eos, list) else () if eos is None else (eos,),
        sampling=_model_sampling(generation, files),
    )


def _context(text: Any, settings: Settings) -> int:
    rope, longest = text.rope_parameters, int(text.max_position_embeddings)
    original = rope.get("original_max_position_embeddings", longest)
    if rope.get("rope_type") == "longrope":
        longest = original  # past it the frequencies follow the batch's longest sequence, which would mix up answers
    elif rope.get("rope_type") == "yarn":
        longest = max(longest, int(original * (rope.get("factor") or 1)))
    if settings.max_model_len and settings.max_model_len > longest:
        raise SettingsError(f"max_model_len is {settings.max_model_len}, but this model's context is {longest} tokens.")
    return settings.max_model_len or longest


def _model_sampling(generation: dict[str, Any], files: ModelFiles) -> dict[str, Any]:
    names = ("repetition_penalty", *(() if generation.get("do_sample") is False else _MODEL_SAMPLING))
    try:
        return SamplingParams(**{name: generation.get(name) for name in names}).given()
    except InputError as error:
        raise SettingsError(f"{files.folder / 'generation_config.json'}: {error}") from None
