"""The families that are a decoder and nothing else, by their model_type."""

from vlm.models.native.config import DecoderConfig
from vlm.models.native.families.llama import LlamaConfig
from vlm.models.native.families.mistral import MistralConfig
from vlm.models.native.families.qwen2 import Qwen2Config
from vlm.models.native.families.qwen3 import Qwen3Config

TEXT_DECODERS: dict[str, type[DecoderConfig]] = {
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
}
