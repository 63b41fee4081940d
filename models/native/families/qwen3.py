"""Qwen3: Qwen2 with a norm on each head's queries and keys in place of the biases."""

from typing import ClassVar

from vlm.devices.layers import Block
from vlm.models.native.blocks import Blocks
from vlm.models.native.config import ATTENTION, check_experts
from vlm.models.native.families.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, kw_only=True, frozen=True):
    """Qwen3's keys, with transformers' defaults."""

    head_dim: int | None = 128
    attention_bias: bool = False

    has_qk_norm: ClassVar[bool] = True

    def biased(self) -> tuple[str, ...]:
        return ATTENTION if self.attention_bias else ()


class Qwen3MoeConfig(Qwen3Config, kw_only=True, frozen=True):
    """Qwen3 with a mixture of experts in place of most or all of its MLPs."""

    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = 24
    num_key_value_heads: int | None = 4
    head_dim: int | None = None
    num_experts: int = 128
    num_local_experts: int | None = None  # the same, as transformers 5 saves it
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None

    @property
    def experts(self) -> int:
        return self.num_experts if self.num_local_experts is None else self.num_local_experts

    @property
    def normalises(self) -> bool:
        return self.norm_topk_prob

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def feed_forward(self, blocks: Blocks, index: int) -> tuple[Block, ...]:
        if index in (self.mlp_only_layers or ()) or (index + 1) % max(1, self.decoder_sparse_step):
            return super().feed_forward(blocks, index)
        norm, chosen = blocks.norm("post_attention_layernorm"), self.num_experts_per_tok
        return (blocks.experts(norm, self.experts, self.moe_intermediate_size, chosen, self.normalises),)

    def check(self) -> None:
        super().check()
        check_experts(self.experts, self.num_experts_per_tok)
