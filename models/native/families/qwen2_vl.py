"""Qwen2-VL: a ViT over the whole image at close to its own size, and Qwen2's decoder under M-RoPE."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from torch import Tensor

from vlm.devices.layers import Norm
from vlm.models.loading.configs import read
from vlm.models.model import EMBEDDINGS, Features
from vlm.models.native.config import DecoderConfig, activation_named
from vlm.models.native.decoder import Decoder
from vlm.models.native.families.qwen2 import Qwen2Config
from vlm.models.native.family import Parts
from vlm.models.native.patches import patches
from vlm.models.native.rotary import grid_rotary
from vlm.models.native.vit import PatchMerger, VisionLayer, grid_attention, states_at
from vlm.models.native.weights import Projection, Weights
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.grid import GridPreprocessor
from vlm.models.prompts.grid_video import GridVideos

_EPS = 1e-6  # of every norm in Qwen's towers
RENAMES = ((r"^model\.(?!visual|language_model|projector)", "model.language_model."), (r"^visual\.", "model.visual."))


class TextConfig(Qwen2Config, kw_only=True, frozen=True):
    """Qwen2's decoder, under M-RoPE."""

    vocab_size: int = 152064
    hidden_size: int = 8192
    intermediate_size: int = 29568
    num_hidden_layers: int = 80
    num_attention_heads: int = 64
    num_key_value_heads: int | None = 8
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    max_window_layers: int | None = 80
    eos_token_id: int | list[int] | None = 151645

    def rope_axes(self) -> list[int]:
        return sectioned_axes(self.rope.get("mrope_section", (16, 24, 24)))


def sectioned_axes(sections: Sequence[int]) -> list[int]:
    """Gives the fastest frequencies to time, the next to the rows, and the slowest to the columns."""
    return [axis % 3 for axis, size in enumerate(sections) for _ in range(size)]


def read_decoder(kind: type[DecoderConfig], stored: dict[str, Any]) -> Decoder:
    """Reads the decoder of any Qwen-VL. Older files have its keys at the top level."""
    text = read(kind, stored.get("text_config") or stored)
    return Decoder(text, "model.language_model", bool(stored.get("tie_word_embeddings") or text.tie_word_embeddings))


class GridConfig(Struct, frozen=True):
    """The keys of `vision_config` that every Qwen-VL has, with transformers' defaults."""

    depth: int = 32
    num_heads: int = 16
    hidden_size: int = 3584
    hidden_act: str = "quick_gelu"
    patch_size: int = 14
    spatial_merge_size: int = 2
    temporal_patch_size: int = 2
    rope_parameters: dict[str, Any] | None = None


class GridTower:
    """What Qwen's towers share: patches of any grid, rotary layers, and an MLP that merges squares of patches."""

    norm: Callable[..., Norm] = staticmethod(Weights.layer_norm)
    mlp_names, merger_names, embeds_with_bias = ("mlp.fc1", "mlp.fc2"), ("ln_q", "mlp.0", "mlp.2"), False

    def __init__(self, config: GridConfig, weights: Weights, width: int, inner: int, text_width: int) -> None:
        self._config, self._kernels, weights = config, weights.kernels, weights / "model.visual"
        self._width, self._inner, self._text_width, self._merge = width, inner, text_width, config.spatial_merge_size
        self.head_size, patch = width // config.num_heads, (config.temporal_patch_size, *[config.patch_size] * 2)
        self._embed = weights.linear("patch_embed.proj", width, 3, *patch, bias=self.embeds_with_bias)
        self._rotary = grid_rotary(config.rope_parameters, self.head_size, weights.kernels)
        self._layers = [self._layer(weights / f"blocks.{index}") for index in range(config.depth)]
        self._merger = self._patch_merger(weights / "merger", width)

    def _layer(self, weights: Weights) -> VisionLayer:
        width, (up, down) = self._width, self._mlp(weights)
        return VisionLayer(
            heads=self._config.num_heads,
            attention_norm=self.norm(weights, "norm1", width, _EPS),
            qkv=weights.linear("attn.qkv", 3 * width, width),
            out=weights.linear("attn.proj", width, width),
            mlp_norm=self.norm(weights, "norm2", width, _EPS),
            up=up,
            activation=activation_named(self._config.hidden_act),
            down=down,
        )

    def _mlp(self, weights: Weights) -> tuple[Projection, Projection]:
        up, down = self.mlp_names
        return weights.linear(up, self._inner, self._width), weights.linear(down, self._width, self._inner)

    def _patch_merger(self, weights: Weights, norm_width: int) -> PatchMerger:
        (norm, up, down), merged = self.merger_names, self._merge**2 * self._width
        return PatchMerger(
            patches=self._merge**2,
            norm=self.norm(weights, norm, norm_width, _EPS),
            up=weights.linear(up, merged, merged),
            down=weights.linear(down, self._text_width, merged),
        )

    def _patches(self, inputs: Sequence[EncoderInput]) -> Callable[[], Tensor]:
        return patches(inputs, self._kernels, self._config.patch_size, self._merge, self._config.temporal_patch_size)


class VisionConfig(GridConfig, frozen=True):
    """Here `hidden_size` is the language model's."""

    embed_dim: int = 1280
    mlp_ratio: float = 4


class Tower(GridTower):
    """Encodes images of any size. A patch sees every other patch of its image."""

    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        width = config.embed_dim
        super().__init__(config, weights, width, int(width * config.mlp_ratio), config.hidden_size)

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        pixels, (runs, rotate) = self._patches(inputs), grid_attention(inputs, self._merge, self._rotary, self._kernels)

        def encode() -> Features:
            x = states_at(self._layers, self._embed(pixels()), [len(self._layers)], runs, rotate())
            return {EMBEDDINGS: self._merger(x)}

        return encode


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    vision = read(VisionConfig, stored.get("vision_config"))
    images = GridPreprocessor(folder, vision.patch_size, vision.spatial_merge_size)
    images.videos = GridVideos(folder, images, vision.temporal_patch_size)
    return Parts(read_decoder(TextConfig, stored), partial(Tower, vision), images, RENAMES)
