"""Gemma 3: a SigLIP tower, over a decoder whose layers mostly see a window, and whose images are seen both ways."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct

from vlm.devices.layers import Activation, DecoderLayer, Sublayer
from vlm.models.loading.configs import Unsupported, read
from vlm.models.model import EMBEDDINGS, Features
from vlm.models.native.blocks import Blocks
from vlm.models.native.clip import ClipEncoder, SiglipConfig
from vlm.models.native.config import ATTENTION, DecoderConfig, activation_named, check_layer_types
from vlm.models.native.decoder import Decoder
from vlm.models.native.family import LLAVA_NAMES, Parts
from vlm.models.native.rotary import Rope
from vlm.models.native.vit import by_square
from vlm.models.native.weights import Weights
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.gemma import Gemma3Preprocessor


class GemmaConfig(DecoderConfig, kw_only=True, frozen=True):
    """The keys that Gemma 3 and 4 share, with transformers' defaults."""

    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_attention_heads: int = 8
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 131072
    tie_word_embeddings: bool | None = True
    eos_token_id: int | list[int] | None = 1
    attention_bias: bool = False
    sliding_window: int | None = 4096
    sliding_window_pattern: int = 6
    layer_types: list[str] | None = None
    final_logit_softcapping: float | None = None

    @property
    def activation(self) -> Activation:
        return activation_named(self.hidden_activation)

    def layer_type(self, layer: int) -> str:
        slides = (layer + 1) % max(1, self.sliding_window_pattern)
        return self.layer_types[layer] if self.layer_types else "sliding_attention" if slides else "full_attention"

    def biased(self) -> tuple[str, ...]:
        return ATTENTION if self.attention_bias else ()

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_type(layer) == "sliding_attention" else None

    def check(self) -> None:
        super().check()
        check_layer_types(self, self.layer_types, "sliding_attention")


class TextConfig(GemmaConfig, kw_only=True, frozen=True):
    """Gemma 3's decoder. As in transformers, attn_logit_softcapping has no effect on it."""

    vocab_size: int = 262208
    num_hidden_layers: int = 26
    query_pre_attn_scalar: float = 256
    rope_theta: float = 1e6
    rope_local_base_freq: float = 10_000.0

    norm_offset: ClassVar[int] = 1

    def rope_of(self, layer: int) -> Rope:
        kind = self.layer_type(layer)
        is_full, own = kind == "full_attention", (self.rope_parameters or {}).get(kind) or {}
        given = own | (self.rope_scaling or {}) if is_full else {"rope_theta": self.rope_local_base_freq} | own
        return Rope(self.with_rope_defaults(given), self.heads.size, self.max_position_embeddings)

    def layer(self, blocks: Blocks, index: int) -> DecoderLayer:
        attention = blocks.attention(self.heads, self.rope_of(index), self.window(index), has_qk_norm=True)
        attention = replace(attention, scale=self.query_pre_attn_scalar**-0.5, sees_ahead=True)
        mlp = blocks.mlp(blocks.norm("pre_feedforward_layernorm"), self.intermediate_size, self.activation)
        return [
            Sublayer((attention,), blocks.norm("post_attention_layernorm")),
            Sublayer((mlp,), blocks.norm("post_feedforward_layernorm")),
        ]


class Config(Struct, frozen=True):
    """The top-level keys of config.json."""

    text_config: TextConfig
    vision_config: SiglipConfig
    mm_tokens_per_image: int = 256
    tie_word_embeddings: bool | None = True


class Tower:
    """Encodes images of one size, and averages squares of patches into mm_tokens_per_image tokens."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self._vision, self._kernels, weights = config.vision_config, weights.kernels, weights / "model"
        vision, width = config.vision_config, config.vision_config.hidden_size
        self.head_size, self._merge = vision.head_size, vision.side // math.isqrt(config.mm_tokens_per_image)
        if vision.side**2 != config.mm_tokens_per_image * self._merge**2:
            raise Unsupported("its patches do not divide into its image tokens")
        self._encoder = ClipEncoder(vision, weights / "vision_tower", vision.num_hidden_layers)
        self._norm = weights.layer_norm("vision_tower.post_layernorm", width, vision.layer_norm_eps)
        weights /= "multi_modal_projector"
        self._pooled_norm = weights.rms_norm("mm_soft_emb_norm", width, vision.layer_norm_eps, offset=1)
        projection = weights.read("mm_input_projection_weight", width, config.text_config.hidden_size)
        self._project = self._kernels.linear(projection.T)

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        kernels, states = self._kernels, self._encoder.prepare(inputs, [self._vision.num_hidden_layers])

        def encode() -> Features:
            pooled = by_square(kernels.normalise(states(), self._norm), self._vision.side, self._merge).mean(1)
            return {EMBEDDINGS: kernels.project(self._project, pooled, self._pooled_norm)}

        return encode


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    if stored["model_type"] == "gemma3_text":
        text = read(TextConfig, stored)
        scale, cap = text.hidden_size**0.5, text.final_logit_softcapping
        return Parts(
            Decoder(text, ties_embeddings=bool(text.tie_word_embeddings), embedding_scale=scale, logit_cap=cap)
        )
    config = read(Config, stored)
    text, tokens = config.text_config, config.mm_tokens_per_image
    # transformers caps the logits only of the text model.
    decoder = Decoder(
        text, "model.language_model", bool(config.tie_word_embeddings), embedding_scale=text.hidden_size**0.5,
        longest_span=tokens,
    )  # fmt: skip
    images = Gemma3Preprocessor(folder, config.vision_config.image_size, tokens)
    return Parts(
        decoder, partial(Tower, config), images, LLAVA_NAMES, ("model.vision_tower.head.",), patches_per_token=16
    )
