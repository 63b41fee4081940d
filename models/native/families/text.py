"""The families that are a decoder and nothing else, and that other families put under their towers."""

from typing import Any

from vlm.models.loading.configs import Unsupported, read
from vlm.models.native.config import DecoderConfig
from vlm.models.native.families.llama import LlamaConfig
from vlm.models.native.families.mistral import Ministral3Config, MistralConfig, MixtralConfig
from vlm.models.native.families.qwen2 import Qwen2Config
from vlm.models.native.families.qwen3 import Qwen3Config, Qwen3MoeConfig

# By their model_type.
TEXT_DECODERS: dict[str, type[DecoderConfig]] = {
    "llama": LlamaConfig,
    "ministral3": Ministral3Config,
    "mistral": MistralConfig,
    "mixtral": MixtralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
    "qwen3_moe": Qwen3MoeConfig,
}


def text_decoder(stored: dict[str, Any], usual_type: str) -> DecoderConfig:
    """Reads a vision model's text_config."""
    if (kind := stored.get("model_type", usual_type)) not in TEXT_DECODERS:
        raise Unsupported(f"its decoder is of type {kind}")
    return read(TEXT_DECODERS[kind], stored)
