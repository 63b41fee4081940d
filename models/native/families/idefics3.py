"""Idefics3, SmolVLM and granite-docling: a SigLIP tower on square tiles, a pixel shuffle, and a text decoder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from vlm.models.batch import EMBEDDINGS, Features
from vlm.models.loading.configs import Unsupported, read
from vlm.models.native.config import ATTENTION_INPUTS, activation_named
from vlm.models.native.decoder import Decoder
from vlm.models.native.families.text import TEXT_DECODERS
from vlm.models.native.family import Parts
from vlm.models.native.vit import VisionLayer, patches
from vlm.models.native.weights import Weights
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.tiles import TilePreprocessor


class VisionConfig(Struct, frozen=True):
    """The keys of `vision_config`."""

    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6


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
        self.head_size, self._side = width // vision.num_attention_heads, vision.image_size // size
        self._embed = embeddings.linear("patch_embedding", width, 3, size, size)
        self._positions = embeddings.tensor("position_embedding.weight", self._side**2, width)
        layers = weights / "vision_model.encoder.layers"
        self._layers = [self._layer(layers / str(index)) for index in range(vision.num_hidden_layers)]
        self._norm = weights.layer_norm("vision_model.post_layernorm", width, vision.layer_norm_eps)
        self._project = weights.linear(
            "connector.modality_projection.proj", text_width, width * self._merge**2, bias=False
        )

    def _layer(self, weights: Weights) -> VisionLayer:
        config = self._config
        width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        return VisionLayer(
            heads=config.num_attention_heads,
            attention_norm=weights.layer_norm("layer_norm1", width, eps),
            qkv=(weights / "self_attn").linear(ATTENTION_INPUTS, width, width),
            out=weights.linear("self_attn.out_proj", width, width),
            mlp_norm=weights.layer_norm("layer_norm2", width, eps),
            up=weights.linear("mlp.fc1", inner, width),
            activation=activation_named(config.hidden_act),
            down=weights.linear("mlp.fc2", width, inner),
        )

    def __call__(self, inputs: Sequence[EncoderInput]) -> Features:
        size, merge = self._config.patch_size, self._merge
        side = inputs[0].arrays["pixels"].shape[1] // size
        x = self._embed(patches(inputs, self._kernels, size), residual=self._placed(side).repeat(len(inputs), 1))
        for layer in self._layers:
            x = layer(x, [side**2] * len(inputs))
        squares = self._kernels.norm(x, self._norm).view(-1, merge, side // merge, merge * x.shape[-1]).transpose(1, 2)
        return {EMBEDDINGS: self._project(squares.flatten(2).flatten(0, 1))}

    def _placed(self, side: int) -> Tensor:
        """Returns the learnt positions for a tile of this many patches a side.

        A patch takes the slot that its fractional coordinate falls in. That is decided in float32, as in transformers,
        whose rounding puts some patches one slot early.
        """
        fractions = torch.arange(side) * torch.tensor(side).reciprocal()
        slots = torch.bucketize(fractions, torch.arange(1 / self._side, 1, 1 / self._side), right=True)
        return self._positions.index_select(0, (slots[:, None] * self._side + slots).flatten().to(self._kernels.device))


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    config = read(Config, stored)
    if (text_type := config.text_config.get("model_type", "llama")) not in TEXT_DECODERS:
        raise Unsupported(f"its decoder is of type {text_type}")
    text = read(TEXT_DECODERS[text_type], config.text_config)
    return Parts(
        decoder=Decoder(text, "model.text_model", config.tie_word_embeddings or bool(text.tie_word_embeddings)),
        tower=partial(Tower, config, text.hidden_size),
        images=TilePreprocessor(folder, "SmolVLM" if stored["model_type"] == "smolvlm" else "Idefics3"),
    )
