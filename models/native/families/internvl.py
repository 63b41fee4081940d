"""InternVL: a ViT on square tiles, a pixel shuffle, and a text decoder. Its authors' own repositories load too."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from vlm.models.loading.configs import Unsupported, read
from vlm.models.model import EMBEDDINGS, Features
from vlm.models.native.config import ATTENTION_INPUTS, activation_named
from vlm.models.native.decoder import Decoder
from vlm.models.native.families import text_decoder
from vlm.models.native.family import LLAVA_NAMES, Parts
from vlm.models.native.patches import patches
from vlm.models.native.vit import PatchMerger, VisionLayer, by_square, feature_depths, states_at
from vlm.models.native.weights import Weights
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.internvl import InternPreprocessor

_ORIGINAL_NAMES = (
    (r"^vision_model\.", "vision_tower."),
    (r"^mlp1\.0\.", "multi_modal_projector.layer_norm."),
    (r"^mlp1\.1\.", "multi_modal_projector.linear_1."),
    (r"^mlp1\.3\.", "multi_modal_projector.linear_2."),
    (r"\.class_embedding$", ".cls_token"),
    (r"\.position_embedding$", ".position_embeddings"),
    (r"\.patch_embedding\.", ".patch_embeddings.projection."),
    (r"\.encoder\.layers\.", ".encoder.layer."),
    (r"\.attn\.proj\.", ".attention.projection_layer."),
    (r"\.attn\.", ".attention."),
    (r"\.ls(\d)$", r".lambda_\1"),
    (r"\.norm1\.", ".layernorm_before."),
    (r"\.norm2\.", ".layernorm_after."),
)


class VisionConfig(Struct, frozen=True):
    """The keys of `vision_config`, with transformers' defaults."""

    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    hidden_act: str = "gelu"
    attention_bias: bool = False
    use_qk_norm: bool = False
    norm_type: str = "layer_norm"
    layer_norm_eps: float = 1e-6
    image_size: int | tuple[int, int] = 448
    patch_size: int | tuple[int, int] = 14
    use_absolute_position_embeddings: bool = True
    use_mean_pooling: bool = True  # without it, the last layer has a norm after it


class Config(Struct, frozen=True):
    """The top-level keys of config.json."""

    model_type: str
    text_config: dict[str, Any]
    vision_config: VisionConfig
    downsample_ratio: float = 0.5
    projector_hidden_act: str = "gelu"
    vision_feature_layer: int = -1
    vision_feature_select_strategy: str = "default"
    tie_word_embeddings: bool | None = True


def _edge(size: int | tuple[int, int]) -> int:
    if not isinstance(size, int) and size[0] != size[1]:
        raise Unsupported("its tiles are not square")
    return size if isinstance(size, int) else size[0]


class Tower:
    """Encodes tiles of one size. Each square of patches becomes a token."""

    def __init__(self, config: Config, text_width: int, weights: Weights) -> None:
        self._config, self._kernels, tower = config, weights.kernels, weights / "model.vision_tower"
        vision, width, projector = (
            config.vision_config,
            config.vision_config.hidden_size,
            weights / "model.multi_modal_projector",
        )
        self.head_size, self._size = width // vision.num_attention_heads, _edge(vision.patch_size)
        self._side, self._merge = _edge(vision.image_size) // self._size, int(1 / config.downsample_ratio)
        self._embed = tower.linear("embeddings.patch_embeddings.projection", width, 3, self._size, self._size)
        self._class_token = tower.tensor("embeddings.cls_token", 1, 1, width)
        self._positions = tower.tensor("embeddings.position_embeddings", 1, self._side**2 + 1, width)
        self._depths = feature_depths(config.vision_feature_layer, vision.num_hidden_layers)
        self._layers = [self._layer(tower / f"encoder.layer.{index}") for index in range(self._depths[0])]
        has_norm = config.vision_feature_layer == -1 and not vision.use_mean_pooling
        self._norm = tower.layer_norm("layernorm", width, vision.layer_norm_eps) if has_norm else None
        self._merger = PatchMerger(
            patches=self._merge**2,
            norm=projector.layer_norm("layer_norm", width * self._merge**2, 1e-5),
            up=projector.linear("linear_1", text_width, width * self._merge**2),
            down=projector.linear("linear_2", text_width, text_width),
            activation=activation_named(config.projector_hidden_act),
        )

    def _layer(self, weights: Weights) -> VisionLayer:
        config, attention = self._config.vision_config, weights / "attention"
        width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        norm = weights.rms_norm if config.norm_type == "rms_norm" else weights.layer_norm
        names, outputs = ("qkv", 3 * width) if self._config.model_type == "internvl_chat" else (ATTENTION_INPUTS, width)
        qk_norm = partial(attention.rms_norm, width=width, eps=1e-6)
        return VisionLayer(
            heads=config.num_attention_heads,
            attention_norm=norm("layernorm_before", width, eps),
            qkv=attention.linear(names, outputs, width, bias=config.attention_bias),
            qk_norms=(qk_norm("q_norm"), qk_norm("k_norm")) if config.use_qk_norm else None,
            out=attention.linear("projection_layer", width, width),
            mlp_norm=norm("layernorm_after", width, eps),
            up=weights.linear("mlp.fc1", inner, width),
            activation=activation_named(config.hidden_act),
            down=weights.linear("mlp.fc2", width, inner),
            scales=(weights.tensor("lambda_1", width), weights.tensor("lambda_2", width)),
        )

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        kernels, pixels = self._kernels, patches(inputs, self._kernels, self._size)
        runs = kernels.vision_attention([self._side**2 + 1] * len(inputs), kernels.device)

        def encode() -> Features:
            tiles = self._embed(pixels()).view(len(runs.lengths), self._side**2, -1)
            x = torch.cat((self._class_token.expand(len(tiles), 1, -1), tiles), dim=1) + self._positions
            x = states_at(self._layers, x.flatten(0, 1), self._depths, runs).view(x.shape)[:, 1:]
            x = kernels.normalise(x, self._norm) if self._norm else x
            return {EMBEDDINGS: self._merger(by_square(x, self._side, self._merge).flatten(0, 1))}

        return encode


def _converted(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of an original repository as transformers would have it."""
    if stored.get("ps_version", "v1") == "v1" or stored.get("pad2square") or not stored.get("use_thumbnail"):
        raise Unsupported("it prepares its tiles in an older way")
    vision, text = stored.get("vision_config") or {}, stored.get("llm_config") or {}
    own = {"attention_bias": vision.get("qkv_bias", False), "use_qk_norm": vision.get("qk_normalization", True)}
    own |= {
        "norm_type": vision.get("norm_type", "rms_norm"),
        "image_size": stored.get("force_image_size") or vision.get("image_size", 224),
    }
    return stored | {
        "text_config": text,
        "vision_config": vision | own,
        "vision_feature_layer": stored.get("select_layer", -1),
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    is_original = stored["model_type"] == "internvl_chat"
    config = read(Config, _converted(stored) if is_original else stored)
    text, vision = text_decoder(config.text_config, "qwen2"), config.vision_config
    if config.vision_feature_select_strategy != "default" or not vision.use_absolute_position_embeddings:
        raise Unsupported("its tower keeps its class token, or has no positions")
    tile = _edge(vision.image_size)
    tokens = int(tile // _edge(vision.patch_size) * config.downsample_ratio) ** 2
    images = InternPreprocessor(folder, tile, tokens, stored if is_original else None)
    decoder = Decoder(text, "model.language_model", bool(config.tie_word_embeddings))
    renames = (*_ORIGINAL_NAMES, *LLAVA_NAMES) if is_original else LLAVA_NAMES
    return Parts(decoder, partial(Tower, config, text.hidden_size), images, renames)
