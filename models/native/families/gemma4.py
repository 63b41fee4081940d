"""Gemma 4's decoder: Gemma 3's, with wider heads in its full layers and, by size, more of the following.

The small ones give each layer an embedding of its own, and let their later layers read an earlier layer's keys and
values. The large ones use their keys as values, or have experts beside each MLP.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from vlm.devices.layers import DecoderLayer, Heads, LayerInput, Norm, SelfAttention, Sublayer
from vlm.models.loading.configs import Unsupported, read
from vlm.models.native.blocks import Blocks
from vlm.models.native.config import check_experts
from vlm.models.native.decoder import Decoder
from vlm.models.native.families.gemma3 import GemmaConfig
from vlm.models.native.families.gemma4_vision import Tower, VisionConfig
from vlm.models.native.family import Parts
from vlm.models.native.rotary import Rope
from vlm.models.native.vit import normed
from vlm.models.native.weights import Weights
from vlm.models.prompts.gemma import SOFT_TOKENS, Gemma4Preprocessor

_USUAL_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class TextConfig(GemmaConfig, kw_only=True, frozen=True):
    """The keys of `text_config`, with transformers' defaults."""

    vocab_size: int = 262144
    num_hidden_layers: int = 30
    sliding_window: int | None = 512
    pad_token_id: int | None = 0
    global_head_dim: int = 512
    num_global_key_value_heads: int | None = None
    per_layer_config: dict[str | int, dict[str, int]] | None = None  # the last two, as transformers 5 saves them
    attention_k_eq_v: bool = False
    num_kv_shared_layers: int = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: int | None = 256
    vocab_size_per_layer_input: int = 262144
    enable_moe_block: bool = False
    num_experts: int | None = None
    top_k_experts: int | None = None
    moe_intermediate_size: int | None = None

    has_uneven_layers: ClassVar[bool] = True

    def layer_type(self, layer: int) -> str:
        return "full_attention" if layer == self.num_hidden_layers - 1 else super().layer_type(layer)

    def heads_of(self, layer: int) -> Heads:
        own: dict[str, Any] = {}
        if self.per_layer_config is not None:
            own = next((keys for index, keys in self.per_layer_config.items() if int(index) == layer), {})
        elif self.layer_type(layer) == "full_attention":
            kv = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = {"head_dim": self.global_head_dim, "num_key_value_heads": kv}
        if unknown := set(own) - {"head_dim", "num_key_value_heads"}:
            raise Unsupported(f"its layers differ in {min(unknown)}")
        heads = self.heads
        return Heads(heads.query, own.get("num_key_value_heads") or heads.kv, own.get("head_dim") or heads.size)

    def rope_of(self, layer: int) -> Rope:
        given = (self.rope_parameters or _USUAL_ROPES).get(self.layer_type(layer)) or {}
        usual_share = {} if given.get("rope_type") == "proportional" else {"partial_rotary_factor": 1}
        return Rope(
            self.with_rope_defaults(given | usual_share), self.heads_of(layer).size, self.max_position_embeddings
        )

    def reused(self, layer: int) -> int | None:
        """Returns the layer whose keys and values this one reads: the last of its type to have its own."""
        owners = range(self.num_hidden_layers - self.num_kv_shared_layers)
        alike = [owner for owner in owners if self.layer_type(owner) == self.layer_type(layer)]
        if not alike:
            raise Unsupported("it reads another model's keys and values")
        return None if layer in owners else alike[-1]

    def attention(self, blocks: Blocks, index: int) -> SelfAttention:
        heads, window, reuses = self.heads_of(index), self.window(index), self.reused(index)
        is_shared = self.attention_k_eq_v and not window
        attention = blocks.attention(heads, self.rope_of(index), window, True, keys_are_values=is_shared, reuses=reuses)
        sees_ahead = bool(window) and self.use_bidirectional_attention == "vision"
        return replace(
            attention, scale=1, v_norm=blocks.weights.plain_norm(heads.size, blocks.eps), sees_ahead=sees_ahead
        )

    def layer(self, blocks: Blocks, index: int) -> DecoderLayer:
        attention = Sublayer((self.attention(blocks, index),), blocks.norm("post_attention_layernorm"))
        inner = self.intermediate_size * (2 if self.use_double_wide_mlp and self.reused(index) is not None else 1)
        mlp = blocks.mlp(blocks.norm("pre_feedforward_layernorm"), inner, self.activation)
        sublayers = [attention, self._with_experts(blocks, Sublayer((mlp,), blocks.norm("post_feedforward_layernorm")))]
        if size := self.hidden_size_per_layer_input:
            gate = blocks.whole("per_layer_input_gate", size, self.hidden_size)
            own = LayerInput(gate, blocks.whole("per_layer_projection", self.hidden_size, size), self.activation)
            sublayers.append(Sublayer((own,), blocks.norm("post_per_layer_input_norm")))
        return [*sublayers[:-1], replace(sublayers[-1], scale=float(blocks.weights.read("layer_scalar", 1).sum()))]

    def _with_experts(self, blocks: Blocks, dense: Sublayer) -> Sublayer:
        if not self.enable_moe_block:
            return dense
        count, chosen, router = self.num_experts or 0, self.top_k_experts or 0, blocks.weights / "router"
        check_experts(count, chosen)
        norm, inner = blocks.norm("pre_feedforward_layernorm_2"), self.moe_intermediate_size or 0
        experts = replace(
            blocks.experts(norm, count, inner, chosen, router="router.proj", name="experts"),
            router_norm=Norm(router.tensor("scale", self.hidden_size) * self.hidden_size**-0.5, blocks.eps),
            activation=self.activation,
            scales=router.tensor("per_expert_scale", count),
        )
        norms = tuple(blocks.norm(f"post_feedforward_layernorm_{number}") for number in (1, 2))
        return replace(dense, blocks=(*dense.blocks, experts), block_norms=norms)


class LayerEmbedding:
    """Gives each layer its own input for each token: one looked up, plus one projected from the token's embedding."""

    def __init__(self, config: TextConfig, prefix: str, weights: Weights) -> None:
        self._config, self._kernels, size = config, weights.kernels, config.hidden_size_per_layer_input or 0
        width = config.num_hidden_layers * size
        self._table = weights.table(f"{prefix}.embed_tokens_per_layer", (config.vocab_size_per_layer_input, width))
        self._project = weights.linear(f"{prefix}.per_layer_model_projection", width, config.hidden_size, bias=False)
        self._norm = weights.rms_norm(f"{prefix}.per_layer_projection_norm", size, config.rms_norm_eps)

    def __call__(self, token_ids: Tensor, hidden: Tensor) -> Tensor:
        config, size = self._config, len(self._norm.weight)
        own = self._table.rows(token_ids.where(token_ids >= 0, config.pad_token_id or 0)) * size**0.5
        projected = normed(self._kernels, self._project(hidden) * config.hidden_size**-0.5, self._norm)
        return ((projected + own) * 0.5**0.5).view(len(hidden), -1, size)  # type: ignore[no-any-return]


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    is_text = stored["model_type"] == "gemma4_text"
    text = read(TextConfig, stored if is_text else stored.get("text_config"))
    prefix = "model" if is_text else "model.language_model"
    if text.hidden_size_per_layer_input and text.vocab_size_per_layer_input < text.vocab_size:
        raise Unsupported("some of its tokens have no embeddings for its layers")
    decoder = Decoder(
        *(text, prefix, stored.get("tie_word_embeddings", True)),
        embedding_scale=text.hidden_size**0.5,
        logit_cap=text.final_logit_softcapping,
        layer_inputs=partial(LayerEmbedding, text, prefix) if text.hidden_size_per_layer_input else None,
        longest_span=max(SOFT_TOKENS) if text.use_bidirectional_attention == "vision" else 0,
    )
    reusing = [index for index in range(text.num_hidden_layers) if text.reused(index) is not None]
    idle = [f"{prefix}.layers.{index}.self_attn.{name}_" for index in reusing for name in "kv"]
    idle += ["model.audio_tower.", "model.embed_audio."]
    if not stored.get("vision_config"):
        return Parts(decoder, idle=tuple(idle))
    vision = read(VisionConfig, stored["vision_config"])
    images = Gemma4Preprocessor(folder, vision.patch_size, vision.pooling_kernel_size)
    return Parts(decoder, partial(Tower, vision, text.hidden_size), images, idle=tuple(idle), patches_per_token=9)
