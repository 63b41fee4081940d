"""Qwen3-VL: a tower with learnt positions, whose middle layers also feed the first layers of Qwen3's decoder."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vlm.models.loading.configs import read
from vlm.models.model import DEEPSTACK, EMBEDDINGS, Features
from vlm.models.native.decoder import Decoder
from vlm.models.native.families.qwen2_vl import RENAMES, GridConfig, GridTower, read_decoder
from vlm.models.native.families.qwen3 import Qwen3Config, Qwen3MoeConfig
from vlm.models.native.family import Parts
from vlm.models.native.patches import stretched_positions
from vlm.models.native.vit import grid_attention
from vlm.models.native.weights import Weights
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.grid import GridPreprocessor
from vlm.models.prompts.grid_video import TimestampedVideos


class TextConfig(Qwen3Config, kw_only=True, frozen=True):
    """Qwen3's decoder, under interleaved M-RoPE."""

    max_position_embeddings: int = 128000
    rope_theta: float = 500_000.0

    def window(self, layer: int) -> None:
        return None

    def rope_axes(self) -> list[int]:
        return interleaved_axes(self.rope.get("mrope_section", (24, 20, 20)), self.heads.size // 2)


class MoeTextConfig(Qwen3MoeConfig, kw_only=True, frozen=True):
    """The same, with experts."""

    intermediate_size: int = 5632
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 16
    max_position_embeddings: int = 128000
    rope_theta: float = 500_000.0
    num_experts: int = 60
    num_experts_per_tok: int = 4
    moe_intermediate_size: int = 1408

    def window(self, layer: int) -> None:
        return None

    def rope_axes(self) -> list[int]:
        return interleaved_axes(self.rope.get("mrope_section", (24, 20, 20)), self.heads.size // 2)

    @property
    def normalises(self) -> bool:
        return True


def interleaved_axes(shares: Sequence[int], pairs: int) -> list[int]:
    """Deals the frequencies to the axes in turn, until rows and columns have their share. Time gets the rest."""
    return [pair % 3 if pair // 3 < shares[pair % 3] else 0 for pair in range(pairs)]


class VisionConfig(GridConfig, frozen=True):
    """The keys of `vision_config`, with transformers' defaults."""

    depth: int = 27
    hidden_size: int = 1152
    intermediate_size: int = 4304
    out_hidden_size: int = 3584
    hidden_act: str = "gelu_pytorch_tanh"
    patch_size: int = 16
    num_position_embeddings: int = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class Tower(GridTower):
    """Encodes images of any size, into embeddings and deepstack features."""

    mlp_names, embeds_with_bias = ("mlp.linear_fc1", "mlp.linear_fc2"), True
    merger_names = ("norm", "linear_fc1", "linear_fc2")

    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        super().__init__(config, weights, config.hidden_size, config.intermediate_size, config.out_hidden_size)
        weights /= "model.visual"
        self._positions = weights.tensor("pos_embed.weight", config.num_position_embeddings, self._width)
        self._deepstack = {
            layer: self._patch_merger(weights / f"deepstack_merger_list.{index}", self._merge**2 * self._width)
            for index, layer in enumerate(config.deepstack_visual_indexes)
        }

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        pixels, positions = (
            self._patches(inputs),
            stretched_positions(self._positions, inputs, self._merge, "bilinear", True),
        )
        runs, rotate = grid_attention(inputs, self._merge, self._rotary, self._kernels)

        def encode() -> Features:
            x, rotation, deepstack = self._embed(pixels(), residual=positions()), rotate(), []
            for index, layer in enumerate(self._layers):
                x = layer(x, runs, rotation)
                if index in self._deepstack:
                    deepstack.append(self._deepstack[index](x))
            return {EMBEDDINGS: self._merger(x)} | ({DEEPSTACK: torch.stack(deepstack, dim=1)} if deepstack else {})

        return encode


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    text = MoeTextConfig if stored["model_type"] == "qwen3_vl_moe" else TextConfig
    return with_tower(read_decoder(text, stored), read(VisionConfig, stored.get("vision_config")), folder)


def with_tower(decoder: Decoder, vision: VisionConfig, folder: Path) -> Parts:
    images = GridPreprocessor(folder, vision.patch_size, vision.spatial_merge_size)
    images.videos = TimestampedVideos(folder, images, vision.temporal_patch_size)
    return Parts(decoder, partial(Tower, vision), images, RENAMES)
