"""What LLaVA and Pixtral share: the top of their configs, and the MLP between the tower and the decoder."""

from typing import Any, Literal

from msgspec import Struct
from torch import Tensor

from vlm.models.native.config import activation_named
from vlm.models.native.weights import Weights


class Config(Struct, frozen=True):
    """The top-level keys of config.json, with LLaVA's defaults."""

    text_config: dict[str, Any]
    vision_config: dict[str, Any]
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = True
    vision_feature_layer: int | list[int] = -2
    vision_feature_select_strategy: Literal["default", "full"] = "default"  # the first drops the first token
    tie_word_embeddings: bool | None = False


class Projector:
    """Takes a tower's features to the decoder's width."""

    def __init__(self, config: Config, width: int, text_width: int, weights: Weights) -> None:
        weights, bias = weights / "model.multi_modal_projector", config.multimodal_projector_bias
        self._up = weights.linear("linear_1", text_width, width, bias=bias)
        self._down = weights.linear("linear_2", text_width, text_width, bias=bias)
        self._activation = activation_named(config.projector_hidden_act)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._up(x, activation=self._activation))
