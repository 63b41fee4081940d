"""The sizes of some real models, by their Hub ids, so that a benchmark with random weights needs no download at all."""

from typing import Any


def _decoder(width: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 128000,
    }


def _mrope(theta: float, *section: int, **more: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, "mrope_section": list(section), **more}}


def _qwen2_5_vl(decoder: dict[str, Any], is_tied: bool) -> dict[str, Any]:
    return {
        "model_type": "qwen2_5_vl",
        "text_config": decoder | _mrope(1e6, 16, 24, 24),
        "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": decoder["hidden_size"]},
        "tie_word_embeddings": is_tied,
    }


KNOWN_SHAPES: dict[str, dict[str, Any]] = {
    "qwen/qwen2.5-vl-3b-instruct": _qwen2_5_vl(_decoder(2048, 11008, 36, 16, 2, 151936), is_tied=True),
    "qwen/qwen2.5-vl-7b-instruct": _qwen2_5_vl(_decoder(3584, 18944, 28, 28, 4, 152064), is_tied=False),
    "qwen/qwen3.5-4b": {
        "model_type": "qwen3_5",
        "text_config": _decoder(2560, 9216, 32, 16, 4, 248320)
        | _mrope(1e7, 11, 11, 10, mrope_interleaved=True, partial_rotary_factor=0.25)
        | {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
        "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560},
        "tie_word_embeddings": True,
    },
    "qwen/qwen3-vl-30b-a3b-instruct": {
        "model_type": "qwen3_vl_moe",
        "text_config": _decoder(2048, 6144, 48, 32, 4, 151936)
        | _mrope(5e6, 24, 20, 20, mrope_interleaved=True)
        | {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        "vision_config": {"out_hidden_size": 2048},
        "tie_word_embeddings": False,
    },
}
