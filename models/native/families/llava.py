"""LLaVA: a middle layer of CLIP or SigLIP, through a small MLP, into a text decoder."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vlm.models.loading.configs import Unsupported, read
from vlm.models.model import EMBEDDINGS, Features
from vlm.models.native.clip import ClipConfig, ClipEncoder, SiglipConfig
from vlm.models.native.decoder import Decoder
from vlm.models.native.families import pixtral, text_decoder
from vlm.models.native.families.llava_projector import Config, Projector
from vlm.models.native.family import LLAVA_NAMES, Parts
from vlm.models.native.vit import feature_depths
from vlm.models.native.weights import Weights
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.square import SquarePreprocessor

_TOWERS = {"clip_vision_model": ClipConfig, "siglip_vision_model": SiglipConfig}


class Tower:
    """Encodes images of one size. It has only the layers that its features come from."""

    def __init__(self, config: Config, vision: SiglipConfig, text_width: int, weights: Weights) -> None:
        self.head_size, self._skipped = vision.head_size, config.vision_feature_select_strategy == "default"
        self._depths = feature_depths(config.vision_feature_layer, vision.num_hidden_layers)
        self._encoder = ClipEncoder(vision, weights / "model.vision_tower", max(self._depths))
        self._project = Projector(config, vision.hidden_size * len(self._depths), text_width, weights)

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        states = self._encoder.prepare(inputs, self._depths)
        return lambda: {EMBEDDINGS: self._project(states()[:, int(self._skipped) :].flatten(0, 1))}


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    config = read(Config, stored)
    text, kind = text_decoder(config.text_config), config.vision_config.get("model_type", "clip_vision_model")
    decoder = Decoder(text, "model.language_model", bool(config.tie_word_embeddings or text.tie_word_embeddings))
    if kind == "pixtral" and config.vision_feature_select_strategy == "full":
        return pixtral.with_tower(decoder, config, None, folder)
    if kind not in _TOWERS:
        raise Unsupported(f"its tower is of type {kind}")
    vision = read(_TOWERS[kind], config.vision_config)
    tokens = vision.side**2 + vision.has_class_token - (config.vision_feature_select_strategy == "default")
    used = max(feature_depths(config.vision_feature_layer, vision.num_hidden_layers))
    idle = [f"encoder.layers.{index}." for index in range(used, vision.num_hidden_layers)] + [
        "head.",
        "post_layernorm.",
    ]
    return Parts(
        decoder,
        partial(Tower, config, vision, text.hidden_size),
        SquarePreprocessor(folder, vision.image_size, tokens),
        LLAVA_NAMES,
        tuple(f"model.vision_tower.{prefix}" for prefix in idle),
    )
