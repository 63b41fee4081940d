"""What a model's small files say, on any route: its shape, its context, and how it stops and samples."""

from dataclasses import dataclass
from typing import Any, Literal

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, SettingsError
from vlm.core.sampling import SamplingParams
from vlm.devices.layers import ByteFormat, Heads

Route = Literal["fused", "paged", "plain"]
_MODEL_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")


@dataclass(frozen=True)
class Architecture:
    """The facts about a model that are needed before its weights are read."""

    model_type: str
    route: Route
    layers: int
    width: int
    heads: Heads
    vocab_size: int
    context: int
    checkpoint_dtype: str | None
    eos_token_ids: tuple[int, ...]
    sampling: dict[str, Any]
    generates: bool = True  # an encoder only embeds
    is_encoder_decoder: bool = False
    scores_pairs: bool = False  # a cross-encoder
    is_dual: bool = False  # like CLIP, it embeds an image or a text as a whole
    stored_bits: int | None = None  # of the decoder's matrices, if the checkpoint is quantised
    stored_activations: ByteFormat | None = None  # the format that such a checkpoint is meant to compute in

    @property
    def is_prequantised(self) -> bool:
        return bool(self.stored_bits)

    @property
    def overflows_float16(self) -> bool:
        """Says whether the decoder's activations are known to pass 65,504."""
        return self.model_type in _OVERFLOW_FLOAT16


@dataclass(frozen=True)
class WeightCounts:
    """How many weights a model has: in all, in its decoder's layers, and in those layers' matrices."""

    total: int
    in_layers: int
    quantisable: int


def usable_context(longest: int, rope: dict[str, Any], settings: Settings, trained_length: int | None = None) -> int:
    """Returns the context length, from the config's max_position_embeddings and its RoPE scaling."""
    original = rope.get("original_max_position_embeddings") or longest
    if rope.get("rope_type") == "longrope":
        longest = original  # past it the frequencies follow the batch's longest sequence, which would mix up answers
    elif rope.get("rope_type") == "yarn":
        longest = max(longest, int(original * (rope.get("factor") or 1)))
    if settings.max_model_len and settings.max_model_len > longest:
        raise SettingsError(f"max_model_len is {settings.max_model_len}, but this model's context is {longest} tokens.")
    return settings.max_model_len or min(filter(None, (longest, trained_length, settings.usual_context)))


def eos_token_ids(generation: dict[str, Any], in_config: int | list[int] | None) -> tuple[int, ...]:
    """Returns the stop ids of generation_config.json, or else those of config.json."""
    eos = generation.get("eos_token_id", in_config)
    return tuple(eos) if isinstance(eos, list) else () if eos is None else (eos,)


def model_sampling(generation: dict[str, Any], folder: object) -> dict[str, Any]:
    """Returns the sampling values of generation_config.json."""
    names = ("repetition_penalty", *(() if generation.get("do_sample") is False else _MODEL_SAMPLING))
    try:
        return SamplingParams(**{name: generation.get(name) for name in names}).given()
    except InputError as error:
        raise SettingsError(f"{folder}/generation_config.json: {error}") from None
