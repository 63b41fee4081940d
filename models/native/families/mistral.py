"""Mistral: the plain decoder, with one sliding window for all layers. Mixtral and Ministral 3 build on it."""

from dataclasses import replace

from vlm.devices.layers import Block
from vlm.models.loading.configs import Unsupported
from vlm.models.native.blocks import Blocks
from vlm.models.native.config import DecoderConfig, check_experts
from vlm.models.native.rotary import Rope


class MistralConfig(DecoderConfig, kw_only=True, frozen=True):
    """Mistral's keys, with transformers' defaults."""

    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    eos_token_id: int | list[int] | None = 2
    sliding_window: int | None = 4096
    layer_types: list[str] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def check(self) -> None:
        super().check()
        if self.layer_types:
            raise Unsupported("it is a Ministral, whose layers differ in their windows")


class MixtralConfig(MistralConfig, kw_only=True, frozen=True):
    """Mistral with a mixture of experts for each MLP."""

    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: int | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 2

    def feed_forward(self, blocks: Blocks, index: int) -> tuple[Block, ...]:
        norm = blocks.norm("post_attention_layernorm")
        return (blocks.experts(norm, self.num_local_experts, self.intermediate_size, self.num_experts_per_tok),)

    def check(self) -> None:
        super().check()
        check_experts(self.num_local_experts, self.num_experts_per_tok)


class Ministral3Config(MistralConfig, kw_only=True, frozen=True):
    """Mistral whose queries grow past the length that it was trained on."""

    vocab_size: int = 131072
    num_hidden_layers: int = 34
    head_dim: int | None = 128
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None

    def rope_of(self, layer: int) -> Rope:
        return replace(super().rope_of(layer), log_growth=self.rope["llama_4_scaling_beta"])

    def check(self) -> None:
        super().check()
        if not isinstance(self.rope.get("llama_4_scaling_beta"), int | float):
            raise Unsupported("its rope_parameters lack llama_4_scaling_beta")
