"""Qwen3.5: Qwen3-VL's tower, over a decoder in which three layers in four are a gated delta rule."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from vlm.devices.layers import Block, DeltaHeads
from vlm.models.loading.configs import Unsupported, read
from vlm.models.native.blocks import Blocks
from vlm.models.native.config import ATTENTION, DecoderConfig, check_experts, check_layer_types
from vlm.models.native.decoder import Decoder
from vlm.models.native.families import qwen3_vl
from vlm.models.native.families.qwen2_vl import read_decoder
from vlm.models.native.family import Parts
from vlm.models.native.token_head import HeadParts


class TextConfig(DecoderConfig, kw_only=True, frozen=True):
    """The keys of `text_config`, with transformers' defaults."""

    vocab_size: int = 248320
    intermediate_size: int = 12288
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    max_position_embeddings: int = 32768
    attention_bias: bool = False
    layer_types: list[str] | None = None
    full_attention_interval: int = 4
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4

    norm_offset: ClassVar[int] = 1
    usual_rotary_share: ClassVar[float | None] = 0.25

    def biased(self) -> tuple[str, ...]:
        return ATTENTION if self.attention_bias else ()

    def rope_axes(self) -> list[int]:
        pairs = int(self.heads.size * self.rope["partial_rotary_factor"]) // 2
        return qwen3_vl.interleaved_axes(self.rope.get("mrope_section", (11, 11, 10)), pairs)

    def attention(self, blocks: Blocks, index: int) -> Block:
        is_full = (index + 1) % max(1, self.full_attention_interval) == 0
        if self.layer_types[index] == "full_attention" if self.layer_types else is_full:
            return blocks.attention(self.heads, self.rope_of(index), has_qk_norm=True, is_gated=True)
        sizes = (self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim)
        return blocks.delta_rule(DeltaHeads(self.linear_num_key_heads, self.linear_num_value_heads, *sizes))

    def check(self) -> None:
        super().check()
        check_layer_types(self, self.layer_types, "linear_attention")
        if self.linear_num_key_heads < 1 or self.linear_num_value_heads % self.linear_num_key_heads:
            raise Unsupported("its numbers of linear attention heads do not fit together")


class MoeTextConfig(TextConfig, kw_only=True, frozen=True):
    """The same with experts, and one more that every token shares."""

    hidden_size: int = 2048
    num_hidden_layers: int = 40
    num_key_value_heads: int | None = 2
    num_experts: int = 256
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512

    def feed_forward(self, blocks: Blocks, index: int) -> tuple[Block, ...]:
        norm = blocks.norm("post_attention_layernorm")
        experts = blocks.experts(norm, self.num_experts, self.moe_intermediate_size, self.num_experts_per_tok)
        shared = blocks.mlp(norm, self.shared_expert_intermediate_size, name="mlp.shared_expert")
        return experts, replace(shared, weight=blocks.whole("mlp.shared_expert_gate", 1, self.hidden_size))

    def check(self) -> None:
        super().check()
        check_experts(self.num_experts, self.num_experts_per_tok)


def _head(config: DecoderConfig) -> HeadParts:
    layer = Decoder(msgspec.structs.replace(config, num_hidden_layers=1, layer_types=["full_attention"]), "mtp")
    return HeadParts(layer, "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", True)


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    kind = MoeTextConfig if "moe" in stored["model_type"] else TextConfig
    if stored["model_type"].endswith("_text"):
        text = read(kind, stored)
        decoder = Decoder(text, ties_embeddings=bool(text.tie_word_embeddings))
        return Parts(decoder, renames=((r"^model\.language_model\.", "model."),), token_head=partial(_head, text))
    vision = read(qwen3_vl.VisionConfig, stored.get("vision_config"))
    vision = msgspec.structs.replace(vision, deepstack_visual_indexes=())
    decoder = read_decoder(kind, stored)
    return replace(qwen3_vl.with_tower(decoder, vision, folder), token_head=partial(_head, decoder.config))
