"""Reads Microsoft's own Florence-2 repositories as transformers' Florence-2, so that their code need not run."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from vlm.models.loading.checkpoint import Checkpoint
from vlm.models.loading.files import ModelFiles

_NAMES = (
    (r"^(vision_tower\.convs\.\d+)\.proj\.", r"\1.conv."),
    (r"\.(conv\d)\.fn\.dw\.", r".\1."),
    (r"\.(window|channel)_attn\.norm\.", ".norm1."),
    (r"_attn\.fn\.", "_attn."),
    (r"\.ffn\.norm\.", ".norm2."),
    (r"\.ffn\.fn\.net\.", ".ffn."),
    (r"^image_projection$", "image_projection.weight"),
    (r"^image_pos_embed\.", "image_position_embed."),
    (r"^(?=image_|visual_temporal)", "multi_modal_projector."),
    (r"^language_model\.model\.", "language_model."),
    (r"^", "model."),
    (r"^model\.language_model\.lm_head\.", "lm_head."),
)
_PROJECTION = "model.multi_modal_projector.image_projection.weight"
# The repositories' processor adds these to BART's vocabulary as it starts, in this order and with this spelling.
_TASK_WORDS = """cap /cap ncap /ncap dcap /dcap grounding /grounding seg /seg sep region_cap /region_cap
    region_to_desciption /region_to_desciption proposal /proposal poly /poly and"""
_ADDED = ("od", "/od", "ocr", "/ocr", *(f"loc_{number}" for number in range(1000)), *_TASK_WORDS.split())
# The embedding has no row for an image token, so one that no prompt has holds the features' places.
_PLACEHOLDER = "<mask>"


def is_original(stored: dict[str, Any]) -> bool:
    vision = stored.get("vision_config") if stored.get("model_type") == "florence2" else None
    pools = ["spatial_avg_pool", "temporal_avg_pool"]
    return isinstance(vision, dict) and "dim_embed" in vision and vision.get("image_feature_source", pools) == pools


def load_tokenizer(folder: Path) -> Any:
    tokenizer = transformers.BartTokenizer.from_pretrained(folder, extra_special_tokens={"image_token": _PLACEHOLDER})
    tokenizer.add_tokens([f"<{name}>" for name in _ADDED], special_tokens=True)
    return tokenizer


def converted_config(stored: dict[str, Any], folder: Path) -> Any:
    def known(kind: Any, given: dict[str, Any]) -> Any:
        return kind(**{one.name: given[one.name] for one in fields(kind) if given.get(one.name) is not None})

    vision = stored["vision_config"]
    renamed = {
        "embed_dim": vision["dim_embed"],
        "max_position_embeddings": vision.get("image_pos_embed", {}).get("max_pos_embeddings"),
        "max_temporal_embeddings": vision.get("visual_temporal_embedding", {}).get("max_temporal_embeddings"),
    }
    return transformers.Florence2Config(
        text_config=known(transformers.BartConfig, stored.get("text_config") or {}),
        vision_config=known(transformers.Florence2VisionConfig, vision | renamed),
        image_token_id=load_tokenizer(folder).image_token_id,
        dtype=stored.get("dtype") or stored.get("torch_dtype"),
    )


def converted_weights(files: ModelFiles) -> dict[str, Tensor]:
    checkpoint = Checkpoint(files.weights(), _rename)
    weights = {name: checkpoint.read(name, shape) for name, shape in checkpoint.shapes().items()}
    return weights | ({_PROJECTION: weights[_PROJECTION].T.contiguous()} if _PROJECTION in weights else {})


def _rename(name: str) -> str:
    for pattern, replacement in _NAMES:
        name = re.sub(pattern, replacement, name)
    return name
