"""The native families. Each file reads its config, and names its blocks, tensors, tower and preprocessor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlm.models.loading.configs import read
from vlm.models.native.config import DecoderConfig
from vlm.models.native.decoder import Decoder
from vlm.models.native.families import idefics3, qwen2_5_vl, qwen2_vl, qwen3_vl
from vlm.models.native.families.text import TEXT_DECODERS
from vlm.models.native.family import Parts

# By the model_type of a text config. These decoders also run under towers that are not native.
DECODERS: dict[str, type[DecoderConfig]] = {
    **TEXT_DECODERS,
    "qwen2_vl_text": qwen2_vl.TextConfig,
    "qwen2_5_vl_text": qwen2_vl.TextConfig,
    "qwen3_vl_text": qwen3_vl.TextConfig,
}


def _text_model(stored: dict[str, Any], folder: Path) -> Parts:
    config = read(DECODERS[stored["model_type"]], stored)
    return Parts(Decoder(config, ties_embeddings=bool(config.tie_word_embeddings)))


# By the model_type of config.json. Each takes that file's content and the model's folder.
FAMILIES: dict[str, Callable[[dict[str, Any], Path], Parts]] = {
    **dict.fromkeys(TEXT_DECODERS, _text_model),
    "idefics3": idefics3.parts,
    "smolvlm": idefics3.parts,
    "qwen2_vl": qwen2_vl.parts,
    "qwen2_5_vl": qwen2_5_vl.parts,
    "qwen3_vl": qwen3_vl.parts,
}
