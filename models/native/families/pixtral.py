"""Pixtral and Mistral 3: a rotary ViT over an image at its own size, with a marker after each row of its tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from vlm.devices.graphs import padded_size
from vlm.devices.transfer import upload
from vlm.models.loading.configs import Unsupported, read
from vlm.models.model import EMBEDDINGS, IS_TEXT, Features
from vlm.models.native.config import ATTENTION_INPUTS, activation_named
from vlm.models.native.decoder import Decoder
from vlm.models.native.families import text_decoder
from vlm.models.native.families.llava_projector import Config, Projector
from vlm.models.native.family import LLAVA_NAMES, Parts
from vlm.models.native.patches import patches
from vlm.models.native.rotary import RotaryEmbedding
from vlm.models.native.vit import VisionLayer, feature_depths, grid_attention, states_at
from vlm.models.native.weights import Weights
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.pixtral import PixtralPreprocessor

_EPS = 1e-5


class Mistral3Config(Config, frozen=True):
    """Mistral 3 also merges squares of patches."""

    multimodal_projector_bias: bool = False
    vision_feature_layer: int | list[int] = -1
    tie_word_embeddings: bool | None = True
    spatial_merge_size: int = 2


class VisionConfig(Struct, frozen=True):
    """The keys of `vision_config`, with transformers' defaults."""

    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    patch_size: int = 16
    hidden_act: str = "gelu"
    rope_theta: float = 10_000.0
    rope_parameters: dict[str, Any] | None = None


class Tower:
    """Encodes images of any size. With `merge`, each square of patches becomes one token."""

    def __init__(
        self, config: Config, vision: VisionConfig, decoder: Decoder, merge: int | None, weights: Weights
    ) -> None:
        self._vision, self._merge, self._kernels = vision, merge, weights.kernels
        tower, width, size = weights / "model.vision_tower", vision.hidden_size, vision.patch_size
        self.head_size = width // vision.num_attention_heads
        self._embed = tower.linear("patch_conv", width, 3, size, size, bias=False)
        self._first_norm = tower.rms_norm("ln_pre", width, _EPS)
        # Rows and columns take the frequencies in turn.
        theta = (vision.rope_parameters or {}).get("rope_theta", vision.rope_theta)
        each = 1 / theta ** (torch.arange(0, self.head_size, 2).float() / self.head_size)
        axes = [0] * len(each[::2]) + [1] * len(each[1::2])
        self._rotary = RotaryEmbedding(torch.cat((each[::2], each[1::2])), axes, weights.kernels)
        self._depths = feature_depths(config.vision_feature_layer, vision.num_hidden_layers)
        self._layers = [self._layer(tower / f"transformer.layers.{index}") for index in range(max(self._depths))]
        if merge and len(self._depths) > 1:
            raise Unsupported("it merges the patches of several layers")
        if merge:
            projector = weights / "model.multi_modal_projector"
            self._norm = projector.rms_norm("norm", width, decoder.config.rms_norm_eps)
            self._merger = projector.linear("patch_merger.merging_layer", width, width * merge**2, bias=False)
        self._project = Projector(config, width * len(self._depths), decoder.config.hidden_size, weights)

    def _layer(self, weights: Weights) -> VisionLayer:
        width, inner = self._vision.hidden_size, self._vision.intermediate_size
        return VisionLayer(
            heads=self._vision.num_attention_heads,
            attention_norm=weights.rms_norm("attention_norm", width, _EPS),
            qkv=(weights / "attention").linear(ATTENTION_INPUTS, width, width, bias=False),
            out=weights.linear("attention.o_proj", width, width, bias=False),
            mlp_norm=weights.rms_norm("ffn_norm", width, _EPS),
            up=(weights / "feed_forward").linear(("gate_proj", "up_proj"), inner, width, bias=False, gated=True),
            activation=activation_named(self._vision.hidden_act),
            down=weights.linear("feed_forward.down_proj", width, inner, bias=False),
        )

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        kernels, merge = self._kernels, self._merge or 1
        pixels = patches(inputs, kernels, self._vision.patch_size, merge)
        runs, rotate = grid_attention(inputs, merge, self._rotary, kernels)
        is_break = np.concatenate([np.arange(1, one.tokens + 1) % (one.grid[2] + 1) == 0 for one in inputs if one.grid])
        is_break = np.append(is_break, [True] * (padded_size(len(is_break)) - len(is_break))) > 0  # for fewer graphs
        rows, is_text = upload(np.cumsum(~is_break) - 1, kernels.device), upload(is_break[:, None], kernels.device)

        def encode() -> Features:
            x = kernels.normalise(self._embed(pixels()), self._first_norm)
            x = states_at(self._layers, x, self._depths, runs, rotate())
            if self._merge:
                squares = kernels.normalise(x, self._norm).view(-1, merge**2, x.shape[1])
                x = self._merger(squares.transpose(1, 2).flatten(1))
            return {EMBEDDINGS: self._project(x).index_select(0, rows), IS_TEXT: is_text}

        return encode


def with_tower(decoder: Decoder, config: Config, merge: int | None, folder: Path) -> Parts:
    if (kind := config.vision_config.get("model_type", "pixtral")) != "pixtral":
        raise Unsupported(f"its tower is of type {kind}")
    vision = read(VisionConfig, config.vision_config)
    images = PixtralPreprocessor(folder, vision.patch_size * (merge or 1))
    return Parts(decoder, partial(Tower, config, vision, decoder, merge), images, LLAVA_NAMES)


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    config = read(Mistral3Config, stored)
    decoder = Decoder(
        text_decoder(config.text_config, "mistral"), "model.language_model", bool(config.tie_word_embeddings)
    )
    return with_tower(decoder, config, config.spatial_merge_size, folder)
