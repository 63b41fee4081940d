"""The native families. Each file reads its config, and names its blocks, tensors, tower and preprocessor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlm.models.loading.configs import read
from vlm.models.native.config import DecoderConfig
from vlm.models.native.decoder import Decoder
from vlm.models.native.families import (
    gemma3,
    gemma4,
    glm4v,
    idefics3,
    internvl,
    llava,
    paddleocr_vl,
    pixtral,
    qwen2_5_vl,
    qwen2_vl,
    qwen3_5,
    qwen3_vl,
)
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
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), qwen3_vl.parts),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), qwen3_5.parts),
    **dict.fromkeys(("gemma3", "gemma3_text"), gemma3.parts),
    **dict.fromkeys(("gemma4", "gemma4_text"), gemma4.parts),
    **dict.fromkeys(("glm4v", "glm46v", "glm_ocr"), glm4v.parts),
    **dict.fromkeys(("internvl", "internvl_chat"), internvl.parts),
    "llava": llava.parts,
    "mistral3": pixtral.parts,
    "paddleocr_vl": paddleocr_vl.parts,
}
# Their authors' repositories come with code, which the family replaces.
REPLACES_OWN_CODE = ("internvl_chat", "paddleocr_vl")
