"""PaddleOCR-VL: SigLIP's layers over a whole page at close to its own size, and ERNIE's decoder under M-RoPE."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vlm.models.loading.configs import read
from vlm.models.model import EMBEDDINGS, Features
from vlm.models.native.clip import SiglipConfig, encoder_layers
from vlm.models.native.config import ATTENTION, MLP, DecoderConfig
from vlm.models.native.families.qwen2_vl import RENAMES, read_decoder, sectioned_axes
from vlm.models.native.family import Parts
from vlm.models.native.patches import patches, stretched_positions
from vlm.models.native.rotary import grid_rotary
from vlm.models.native.vit import PatchMerger, grid_attention, states_at
from vlm.models.native.weights import Weights
from vlm.models.prepared import EncoderInput
from vlm.models.prompts.grid import PaddlePreprocessor


class TextConfig(DecoderConfig, kw_only=True, frozen=True):
    """The decoder's keys, with transformers' defaults."""

    vocab_size: int = 103424
    hidden_size: int = 1024
    intermediate_size: int = 3072
    num_hidden_layers: int = 18
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 2
    head_dim: int | None = 128
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 500_000.0
    tie_word_embeddings: bool | None = True
    eos_token_id: int | list[int] | None = 2
    use_bias: bool | None = False

    def biased(self) -> tuple[str, ...]:
        return (*ATTENTION, *MLP) if self.use_bias else ()

    def rope_axes(self) -> list[int]:
        return sectioned_axes(self.rope.get("mrope_section", (16, 24, 24)))


class VisionConfig(SiglipConfig, frozen=True):
    """The keys of `vision_config`, with transformers' defaults."""

    hidden_size: int = 1152
    intermediate_size: int = 4304
    num_hidden_layers: int = 27
    num_attention_heads: int = 16
    image_size: int = 384
    patch_size: int = 14
    spatial_merge_size: int = 2
    rope_parameters: dict[str, Any] | None = None


class Tower:
    """Encodes images of any size, with both learnt and rotary positions."""

    def __init__(self, config: VisionConfig, text_width: int, weights: Weights) -> None:
        self._config, self._kernels, tower = config, weights.kernels, weights / "model.visual.vision_model"
        width, size, square = config.hidden_size, config.patch_size, config.spatial_merge_size**2
        self.head_size, projector = config.head_size, weights / "model.projector"
        self._embed = tower.linear("embeddings.patch_embedding", width, 3, size, size)
        self._positions = tower.tensor("embeddings.position_embedding.weight", config.side**2, width)
        self._rotary = grid_rotary(config.rope_parameters, self.head_size, weights.kernels)
        self._layers = encoder_layers(config, tower)
        self._norm = tower.layer_norm("post_layernorm", width, config.layer_norm_eps)
        self._merger = PatchMerger(
            patches=square,
            norm=projector.layer_norm("pre_norm", width, 1e-5),
            up=projector.linear("linear_1", square * width, square * width),
            down=projector.linear("linear_2", text_width, square * width),
        )

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        kernels, merge = self._kernels, self._config.spatial_merge_size
        pixels = patches(inputs, kernels, self._config.patch_size, merge)
        positions = stretched_positions(self._positions, inputs, merge, "bilinear")
        runs, rotate = grid_attention(inputs, merge, self._rotary, kernels)

        def encode() -> Features:
            x = states_at(
                self._layers, self._embed(pixels(), residual=positions()), [len(self._layers)], runs, rotate()
            )
            return {EMBEDDINGS: self._merger(kernels.normalise(x, self._norm))}

        return encode


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    decoder, vision = read_decoder(TextConfig, stored), read(VisionConfig, stored.get("vision_config"))
    return Parts(
        decoder,
        partial(Tower, vision, decoder.config.hidden_size),
        PaddlePreprocessor(folder, vision.patch_size, vision.spatial_merge_size),
        renames=(*RENAMES, (r"^mlp_AR\.", "model.projector.")),
        idle=("model.visual.vision_model.head.",),
    )
