"""Idefics3, SmolVLM and granite-docling: a SigLIP tower on square tiles, a pixel shuffle, and a text decoder."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from vlm.devices.transfer import upload
from vlm.models.loading.configs import read
from vlm.models.model import EMBEDDINGS, Features
from vlm.models.native.clip import SiglipConfig, encoder_layers
from vlm.models.native.decoder import Decoder
from vlm.models.native.families import text_decoder
from vlm.models.native.family import Parts
from vlm.models.native.patches import patches
from vlm.models.native.vit import by_square
from vlm.models.native.weights import Weights
from vlm.models.prepared import Array, EncoderInput
from vlm.models.prompts.tiles import TilePreprocessor


class VisionConfig(SiglipConfig, frozen=True):
    """The keys of `vision_config`."""

    hidden_size: int = 1152
    num_attention_heads: int = 16
    patch_size: int = 32


class Config(Struct, frozen=True):
    """The top-level keys of config.json."""

    text_config: dict[str, Any]
    vision_config: VisionConfig
    scale_factor: int = 2
    tie_word_embeddings: bool = False


class Tower:
    """Encodes tiles of one size. Each square of scale_factor x scale_factor patches becomes a token."""

    def __init__(self, config: Config, text_width: int, weights: Weights) -> None:
        self._config, self._merge, self._kernels = config.vision_config, config.scale_factor, weights.kernels
        vision, weights = config.vision_config, weights / "model"
        width, size, embeddings = vision.hidden_size, vision.patch_size, weights / "vision_model.embeddings"
        self.head_size, self._side = vision.head_size, vision.side
        self._embed = embeddings.linear("patch_embedding", width, 3, size, size)
        self._positions = embeddings.tensor("position_embedding.weight", self._side**2, width)
        self._layers = encoder_layers(vision, weights / "vision_model")
        self._norm = weights.layer_norm("vision_model.post_layernorm", width, vision.layer_norm_eps)
        self._project = weights.linear(
            "connector.modality_projection.proj", text_width, width * self._merge**2, bias=False
        )

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        kernels, size, merge = self._kernels, self._config.patch_size, self._merge
        side = inputs[0].arrays["pixels"].shape[1] // size
        pixels, slots = patches(inputs, kernels, size), upload(_slots(side, self._side), kernels.device)
        runs = kernels.vision_attention([side**2] * len(inputs), kernels.device)

        def encode() -> Features:
            x = self._embed(pixels(), residual=self._positions.index_select(0, slots).repeat(len(runs.lengths), 1))
            for layer in self._layers:
                x = layer(x, runs)
            return {EMBEDDINGS: self._project(by_square(kernels.normalise(x, self._norm), side, merge).flatten(1))}

        return encode


@cache
def _slots(side: int, learnt_side: int) -> Array:
    """Returns which learnt position each patch takes, in a tile of this many patches a side.

    A patch takes the slot that its fractional coordinate falls in. That is decided in float32, as in transformers,
    whose rounding puts some patches one slot early.
    """
    fractions = torch.arange(side) * torch.tensor(side).reciprocal()
    slots = torch.bucketize(fractions, torch.arange(1 / learnt_side, 1, 1 / learnt_side), right=True)
    return (slots[:, None] * learnt_side + slots).flatten().numpy()


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    config = read(Config, stored)
    text = text_decoder(config.text_config)
    return Parts(
        decoder=Decoder(text, "model.text_model", config.tie_word_embeddings or bool(text.tie_word_embeddings)),
        tower=partial(Tower, config, text.hidden_size),
        images=TilePreprocessor(folder, "SmolVLM" if stored["model_type"] == "smolvlm" else "Idefics3"),
    )
