"""GLM-4.1V, GLM-4.6V-Flash and GLM-OCR: a tower like Qwen2-VL's, over a decoder with a norm after each block too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct, structs
from torch.nn import functional

from vlm.devices.layers import DecoderLayer, Heads, Sublayer
from vlm.models.loading.configs import Unsupported, read
from vlm.models.model import EMBEDDINGS, Features
from vlm.models.native.blocks import Blocks
from vlm.models.native.config import ATTENTION_INPUTS, DecoderConfig, activation_named
from vlm.models.native.decoder import Decoder
from vlm.models.native.families.qwen2_vl import RENAMES, read_decoder, sectioned_axes
from vlm.models.native.family import Parts
from vlm.models.native.patches import patches, stretched_positions
from vlm.models.native.rotary import Rope, grid_rotary
from vlm.models.native.token_head import HeadParts
from vlm.models.native.vit import VisionLayer, grid_attention, states_at
from vlm.models.native.weights import Weights
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.grid import GlmPreprocessor

_GATED = ("gate_proj", "up_proj")


class OcrTextConfig(DecoderConfig, kw_only=True, frozen=True):
    """GLM-OCR's decoder, with transformers' defaults."""

    vocab_size: int = 59392
    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 16
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5

    usual_rotary_share: ClassVar[float | None] = 1

    def rope_of(self, layer: int) -> Rope:
        axes = sectioned_axes(self.rope.get("mrope_section", (8, 12, 12)))
        return replace(super().rope_of(layer), axes=axes, is_interleaved=True)

    def layer(self, blocks: Blocks, index: int) -> DecoderLayer:
        mlp = blocks.mlp(blocks.norm("post_attention_layernorm"), self.intermediate_size, is_stacked=True)
        return [
            Sublayer((self.attention(blocks, index),), blocks.norm("post_self_attn_layernorm")),
            Sublayer((mlp,), blocks.norm("post_mlp_layernorm")),
        ]


class TextConfig(OcrTextConfig, kw_only=True, frozen=True):
    """GLM-4V's decoder, which has biases."""

    vocab_size: int = 151552
    hidden_size: int = 4096
    intermediate_size: int = 13696
    num_hidden_layers: int = 40
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 2
    max_position_embeddings: int = 32768

    @property
    def heads(self) -> Heads:
        return replace(super().heads, size=self.hidden_size // self.num_attention_heads)

    def biased(self) -> tuple[str, ...]:
        return ATTENTION_INPUTS


class VisionConfig(Struct, frozen=True):
    """The keys of GLM-4V's `vision_config`, with transformers' defaults."""

    depth: int = 24
    hidden_size: int = 1536
    intermediate_size: int = 13696
    out_hidden_size: int = 4096
    num_heads: int = 12
    hidden_act: str = "silu"
    attention_bias: bool = False
    rms_norm_eps: float = 1e-5
    image_size: int = 336
    patch_size: int = 14
    spatial_merge_size: int = 2
    temporal_patch_size: int = 2
    rope_parameters: dict[str, Any] | None = None

    is_ocr: ClassVar[bool] = False


class OcrVisionConfig(VisionConfig, frozen=True):
    """GLM-OCR's tower has biases and head norms, and no learnt positions."""

    hidden_size: int = 1024
    intermediate_size: int = 4096
    out_hidden_size: int = 1536
    num_heads: int = 16
    attention_bias: bool = True

    is_ocr: ClassVar[bool] = True


class Tower:
    """Encodes images of any size. A convolution joins each square of patches, and a gated MLP projects it."""

    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        self._config, self._kernels, weights = config, weights.kernels, weights / "model.visual"
        width, size, merge, out = (
            config.hidden_size,
            config.patch_size,
            config.spatial_merge_size,
            config.out_hidden_size,
        )
        self.head_size, self._activation = width // config.num_heads, activation_named(config.hidden_act)
        self._embed = weights.linear("patch_embed.proj", width, 3, config.temporal_patch_size, size, size)
        if not config.is_ocr:
            self._first_norm = weights.rms_norm("post_conv_layernorm", width, config.rms_norm_eps)
            self._positions = weights.tensor(
                "embeddings.position_embedding.weight", (config.image_size // size) ** 2, width
            )
        self._rotary = grid_rotary(config.rope_parameters, self.head_size, weights.kernels)
        self._layers = [self._layer(weights / f"blocks.{index}") for index in range(config.depth)]
        self._norm = weights.rms_norm("post_layernorm", width, config.rms_norm_eps)
        self._downsample = weights.linear("downsample", out, width, merge, merge)
        merger, inner = weights / "merger", 3 * out if config.is_ocr else config.intermediate_size
        self._project = merger.linear("proj", out, out, bias=False)
        self._projected_norm = merger.layer_norm("post_projection_norm", out, 1e-5)
        self._up = merger.linear(_GATED, inner, out, bias=False, gated=True)
        self._down = merger.linear("down_proj", out, inner, bias=False)

    def _layer(self, weights: Weights) -> VisionLayer:
        config, width, eps = self._config, self._config.hidden_size, self._config.rms_norm_eps
        inner = config.intermediate_size if config.is_ocr else config.out_hidden_size
        bias, norm = config.is_ocr and config.attention_bias, partial(weights.rms_norm, width=self.head_size, eps=eps)
        return VisionLayer(
            heads=config.num_heads,
            attention_norm=weights.rms_norm("norm1", width, eps),
            qkv=weights.linear("attn.qkv", 3 * width, width, bias=config.attention_bias),
            qk_norms=(norm("attn.q_norm"), norm("attn.k_norm")) if config.is_ocr else None,
            out=weights.linear("attn.proj", width, width, bias=bias),
            mlp_norm=weights.rms_norm("norm2", width, eps),
            up=(weights / "mlp").linear(_GATED, inner, width, bias=bias, gated=True),
            activation=self._activation,
            down=weights.linear("mlp.down_proj", width, inner, bias=bias),
        )

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        config, kernels, merge = self._config, self._kernels, self._config.spatial_merge_size
        pixels = patches(inputs, kernels, config.patch_size, merge, config.temporal_patch_size)
        positions = None if config.is_ocr else stretched_positions(self._positions, inputs, merge, "bicubic")
        runs, rotate = grid_attention(inputs, merge, self._rotary, kernels)

        def encode() -> Features:
            x = self._embed(pixels())
            x = kernels.normalise(x, self._first_norm) + positions() if positions else x
            x = kernels.normalise(states_at(self._layers, x, [len(self._layers)], runs, rotate()), self._norm)
            squares = x.view(-1, merge**2, config.hidden_size).transpose(1, 2).flatten(1)
            x = functional.gelu(kernels.normalise(self._project(self._downsample(squares)), self._projected_norm))
            return {EMBEDDINGS: self._down(self._up(x, activation=self._activation))}

        return encode


def _head(decoder: Decoder) -> HeadParts:
    """It is stored as a layer after the last."""
    number = decoder.config.num_hidden_layers
    layer = Decoder(structs.replace(decoder.config, num_hidden_layers=1), decoder.prefix, first_layer=number)
    own = f"{decoder.prefix}.layers.{number}"
    return HeadParts(layer, f"{own}.enorm", f"{own}.hnorm", f"{own}.eh_proj", f"{own}.shared_head.norm", False)


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    is_ocr = stored["model_type"] == "glm_ocr"
    if "moe" in (kind := str((stored.get("text_config") or {}).get("model_type"))):
        raise Unsupported(f"its decoder is of type {kind}")
    vision = read(OcrVisionConfig if is_ocr else VisionConfig, stored.get("vision_config"))
    images = GlmPreprocessor(folder, vision.patch_size, vision.spatial_merge_size)
    decoder = read_decoder(OcrTextConfig if is_ocr else TextConfig, stored)
    return Parts(decoder, partial(Tower, vision), images, RENAMES, token_head=partial(_head, decoder))
