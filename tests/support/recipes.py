"""The model types of the sweep: the route that each must take, and what its tiny checkpoint needs beyond the usual.

`needs_torchvision` marks those whose processor does, and `most_images` those that cannot take two.
"""

from vlm.models.fallback.tiny_recipes import GEMMA4, NATIVE_RECIPES, PIXTRAL, clip, mrope, square

PINS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}


def anyres(**more):
    recipe = clip(**more)
    return recipe | {"images": recipe["images"] | PINS, "config": recipe["config"] | PINS}


MOLMO = [
    "<im_patch>",
    "<im_col>",
    "<im_start>",
    "<low_res_im_start>",
    "<frame_start>",
    "<im_end>",
    "<frame_end>",
    "<im_low>",
]
OVIS = ["<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>", "<IMG_ATOM>"]
HYBRID = {"layer_types": ["conv", "full_attention"]}
VISUAL_CODES = {f"<|visual token {code:06}|>": 400 + code for code in range(64)}
BARE = "{{ messages[0].content[-1].text }}"

RECIPES = {
    "aria": {
        "route": "paged",
        "images": {"max_image_size": 490},
        "config": {"vision_config": {"image_size": 490, "patch_size": 14}},
    },
    "aya_vision": square(
        "paged",
        56,
        14,
        images={"max_patches": 2},
        processor={"img_size": 56},
        tokens=["<|IMG_PATCH|>"],
        ids={"image_token": "<|IMG_PATCH|>"},
    ),
    "cohere2_vision": {"route": "paged", "needs_torchvision": True},
    "deepseek_vl": square("fused", 64, 16, processor={"num_image_tokens": 16}),
    "emu3": {
        "route": "paged",
        "images": {"min_pixels": 32 * 32, "max_pixels": 48 * 48},
        "config": lambda tokenizer: {
            "vocabulary_map": tokenizer.get_vocab() | VISUAL_CODES | {"<|extra_200|>": 499},
            "vq_config": {
                "codebook_size": 64,
                "embed_dim": 4,
                "base_channels": 32,
                "hidden_size": 32,
                "channel_multiplier": [1, 1, 1, 1],
                "num_res_blocks": 1,
                "num_attention_heads": 1,
            },
        },
    },
    "florence2": {
        "images": {"size": {"height": 64, "width": 64}, "do_center_crop": False, "image_seq_length": 5},
        "config": {
            "vision_config": {"embed_dim": [16] * 4, "depths": [1] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4}
        },
        "route": "plain",
        "template": BARE,
        "most_images": 1,
    },
    "fuyu": {
        "route": "paged",
        "backend": "torchvision",
        "needs_torchvision": True,
        "template": BARE,
        "most_images": 1,
        "words": ["|SPEAKER|", "|NEWLINE|"],
    },
    "got_ocr2": square(
        "fused",
        1024,
        16,
        most_images=1,
        tower={"global_attn_indexes": []},
        tokens=["<imgpad>", "<img>", "</img>"],
        ids={"image_token": "<imgpad>"},
    ),
    "idefics2": {"route": "fused", "tokens": ["<fake_token_around_image>"]},
    "lfm2_vl": {"route": "paged", "needs_torchvision": True, "config": {"text_config": HYBRID}},
    "lighton_ocr": {"route": "fused", "needs_torchvision": True},
    "llava (Pixtral)": PIXTRAL
    | {
        "base": {"vision_config": {"model_type": "pixtral"}, "text_config": {"model_type": "mistral"}},
        "config": {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
    },
    "llava_next": anyres(),
    "llava_next_video": anyres(images_like="llava_next"),
    "llava_onevision": square("fused", 56, 14, images=PINS, config=PINS, processor={"num_image_tokens": 16}),
    "minicpmv4_6": {
        "route": "paged",
        "base": {"image_token_id": 0, "video_token_id": 0},
        "images": {"scale_resolution": 112},
        "config": {"insert_layer_id": 0, "vision_config": {"patch_size": 14, "insert_layer_id": 0}},
    },
    "mllama": square(
        "plain",
        56,
        14,
        tower={"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 128},
        config={"text_config": {"cross_attention_layers": [1]}},
    ),
    "molmo2": {
        "route": "plain",
        "tokens": MOLMO,
        "ids": {"image_token": "<im_patch>", "image_patch": "<im_patch>"},
        "needs_torchvision": True,
        "config": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    },
    "ovis2": square(
        "fused",
        56,
        14,
        tower={"hidden_stride": 2},
        tokens=OVIS,
        ids={"image_token": "<IMG_ATOM>"},
        processor={"image_seq_length": 4},
    ),
    "paligemma": square("paged", 56, 14, images={"image_seq_length": 16}, template=BARE, most_images=1),
    "vipllava": clip(config={"vision_feature_layers": [-2, -1], "vision_config": {"image_size": 56}}),
}
_PAGED = """cohere cohere2 exaone4 gemma gemma2 glm glm4 gpt2 gpt_neox granite lfm2 ministral olmo2 olmo3 persimmon phi
    phi3 qwen2_moe smollm3 stablelm starcoder2"""
RECIPES |= NATIVE_RECIPES | {name: {"route": "paged"} for name in _PAGED.split()}
for _name in ("bloom", "falcon", "gpt_oss", "mamba", "opt", "t5"):
    RECIPES[_name] = {"route": "plain"}
for _name, _config in {
    "gemma2": {"attn_logit_softcapping": 2.0},
    "lfm2": HYBRID,
    "ministral": {"head_dim": 16},
    "t5": {"decoder_start_token_id": 0},
}.items():
    RECIPES[_name] = RECIPES[_name] | {"config": _config}
# The other shapes that a native family comes in. Each name starts with its type.
_GEMMA4_SMALL = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 32}},
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
    "use_bidirectional_attention": None,
}
_GEMMA4_EXPERTS = GEMMA4 | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "attention_k_eq_v": True,
    "per_layer_config": {"1": {"head_dim": 32, "num_key_value_heads": 1}},
    "hidden_size_per_layer_input": 0,
}
_GLM_PARTIAL = mrope(2, 1, 1, partial_rotary_factor=0.5)
RECIPES |= {
    "gemma3 (pan and scan)": RECIPES["gemma3"]
    | {"options": {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}},
    "gemma4 (shared KV)": RECIPES["gemma4"]
    | {"config": {"text_config": _GEMMA4_SMALL, "vision_config": {"use_clipped_linears": True}}},
    "gemma4 (experts)": RECIPES["gemma4"]
    | {"config": {"text_config": _GEMMA4_EXPERTS, "vision_config": {"standardize": True}}},
    "glm4v (partial RoPE)": RECIPES["glm4v"] | {"config": {"text_config": _GLM_PARTIAL}},
    "internvl (large tower)": square(
        "fused", 56, 14, images={"max_patches": 2}, processor={"image_seq_length": 4},
        tower={"use_qk_norm": True, "norm_type": "rms_norm"},
    ),
    "llava (SigLIP)": square(
        "fused", 56, 14, images_like="siglip",
        base={"vision_config": {"model_type": "siglip_vision_model"}, "text_config": {"model_type": "qwen2"}},
        config={"vision_feature_layer": [-1, 1], "vision_feature_select_strategy": "full"},
        processor={"patch_size": 14, "vision_feature_select_strategy": "full"},
    ),
    "qwen3_moe (dense layer)": {"route": "fused", "config": {"mlp_only_layers": [0], "norm_topk_prob": True}},
}  # fmt: skip

_ovis = RECIPES["ovis2"]["config"]
RECIPES["ovis2"]["config"] = lambda tokenizer: (
    _ovis | {"visual_indicator_token_ids": tokenizer.convert_tokens_to_ids(OVIS[:5])}
)

# For the table in docs/models.md. test_real_models.py has the first, and test_sweep.py tries the second on these.
REAL_WEIGHTS = {
    "idefics3": "SmolVLM-256M, granite-docling",
    "smolvlm": "SmolVLM2-256M-Video",
    "llama": "SmolLM2-135M",
    "gpt2": "GPT-2",
}
CONFIGS = {
    "aria": "aria",
    "deepseek_vl": "deepseek-vl-1.3b",
    "emu3": "emu3-chat",
    "florence2": "florence-2-large",
    "fuyu": "fuyu-8b",
    "gemma3": "gemma-3-4b",
    "gemma4": "gemma-4-e2b",
    "glm4v": "glm-4.1v-9b",
    "glm_ocr": "glm-ocr",
    "got_ocr2": "got-ocr2",
    "gpt2": "gpt2",
    "idefics2": "idefics2-8b",
    "idefics3": "smolvlm-256m smolvlm-500m granite-docling idefics3-8b",
    "internvl": "internvl3-8b",
    "llama": "smollm2-135m",
    "llava": "llava-1.5-7b",
    "llava (Pixtral)": "pixtral-12b",
    "llava_next": "llava-1.6-7b",
    "llava_onevision": "llava-onevision-7b",
    "minicpmv4_6": "minicpm-v-4.6",
    "mistral": "mistral-7b",
    "mistral3": "mistral-small-3.1",
    "mllama": "llama-3.2-11b-vision",
    "molmo2": "molmo2-8b",
    "ovis2": "ovis2-2b",
    "paddleocr_vl": "paddleocr-vl",
    "paligemma": "paligemma2-3b",
    "qwen2": "qwen2-7b",
    "qwen2_5_vl": "qwen2.5-vl-3b qwen2.5-vl-7b",
    "qwen2_vl": "qwen2-vl-7b",
    "qwen3": "qwen3-8b",
    "qwen3_5": "qwen3.5-4b qwen3.5-9b",
    "qwen3_vl": "qwen3-vl-8b",
    "qwen3_vl_moe": "qwen3-vl-30b-a3b",
    "smolvlm": "smolvlm2-2.2b",
}
