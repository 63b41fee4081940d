"""CLIP's and SigLIP's towers, which several families build on."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from msgspec import Struct
from torch import Tensor

from vlm.models.native.config import ATTENTION_INPUTS, activation_named
from vlm.models.native.patches import patches
from vlm.models.native.vit import VisionLayer, states_at
from vlm.models.native.weights import Weights
from vlm.models.prepared import EncoderInput


class SiglipConfig(Struct, frozen=True):
    """The keys of `vision_config`, with transformers' defaults."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 224
    patch_size: int = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    has_class_token: ClassVar[bool] = False

    @property
    def side(self) -> int:
        """The number of patches along an image's edge."""
        return self.image_size // self.patch_size

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


class ClipConfig(SiglipConfig, frozen=True):
    """CLIP also has a class token, and a norm before its first layer."""

    patch_size: int = 32
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5

    has_class_token: ClassVar[bool] = True


def encoder_layers(config: SiglipConfig, weights: Weights, count: int | None = None) -> list[VisionLayer]:
    """Reads all the layers, or the first `count`."""
    width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
    indices = range(config.num_hidden_layers if count is None else count)
    return [
        VisionLayer(
            heads=config.num_attention_heads,
            attention_norm=layer.layer_norm("layer_norm1", width, eps),
            qkv=(layer / "self_attn").linear(ATTENTION_INPUTS, width, width),
            out=layer.linear("self_attn.out_proj", width, width),
            mlp_norm=layer.layer_norm("layer_norm2", width, eps),
            up=layer.linear("mlp.fc1", inner, width),
            activation=activation_named(config.hidden_act),
            down=layer.linear("mlp.fc2", width, inner),
        )
        for layer in (weights / f"encoder.layers.{index}" for index in indices)
    ]


class ClipEncoder:
    """Runs square images of the config's size through the first `depth` layers."""

    def __init__(self, config: SiglipConfig, weights: Weights, depth: int) -> None:
        self._config, self._kernels, embeddings = config, weights.kernels, weights / "embeddings"
        width, size, is_clip = config.hidden_size, config.patch_size, config.has_class_token
        self._embed = embeddings.linear("patch_embedding", width, 3, size, size, bias=not is_clip)
        self._positions = embeddings.tensor("position_embedding.weight", config.side**2 + is_clip, width)
        if is_clip:
            self._class_token = embeddings.tensor("class_embedding", width)
            self._first_norm = weights.layer_norm("pre_layrnorm", width, config.layer_norm_eps)
        self._layers = encoder_layers(config, weights, depth)

    def prepare(self, inputs: Sequence[EncoderInput], depths: Sequence[int]) -> Callable[[], Tensor]:
        """The result returns [images, tokens, width * depths]: the states after so many layers, side by side."""
        config, kernels, count = self._config, self._kernels, len(inputs)
        pixels = patches(inputs, kernels, config.patch_size)
        runs = kernels.vision_attention([len(self._positions)] * count, kernels.device)

        def encode() -> Tensor:
            x = self._embed(pixels()).unflatten(0, (count, -1))
            if config.has_class_token:
                x = torch.cat((self._class_token.expand(count, 1, -1), x), dim=1)
                x = kernels.normalise(x + self._positions, self._first_norm)
            else:
                x += self._positions
            return torch.unflatten(states_at(self._layers, x.flatten(0, 1), depths, runs), 0, (count, -1))

        return encode
