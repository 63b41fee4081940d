"""Qwen2.5-VL: Qwen2-VL's decoder, under a tower whose layers mostly attend within windows."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vlm.devices.transfer import upload
from vlm.models.loading.configs import read
from vlm.models.model import EMBEDDINGS, Features
from vlm.models.native.families.qwen2_vl import RENAMES, GridConfig, GridTower, TextConfig, read_decoder
from vlm.models.native.family import Parts
from vlm.models.native.patches import frame_lengths, patch_positions
from vlm.models.native.vit import aligned
from vlm.models.native.weights import Projection, Weights
from vlm.models.prepared import Array, EncoderInput
from vlm.models.prompts.grid import GridPreprocessor
from vlm.models.prompts.grid_video import GridVideos


class VisionConfig(GridConfig, frozen=True):
    """The keys of `vision_config`, with transformers' defaults."""

    intermediate_size: int = 3420
    out_hidden_size: int = 3584
    hidden_act: str = "silu"
    tokens_per_second: float = 4  # how fast a video's time positions count
    window_size: int = 112  # in pixels
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)


class Tower(GridTower):
    """Encodes images of any size. Patches are sorted by window, so that each window is one run of rows."""

    _config: VisionConfig
    norm = staticmethod(Weights.rms_norm)

    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        super().__init__(config, weights, config.hidden_size, config.intermediate_size, config.out_hidden_size)

    def _mlp(self, weights: Weights) -> tuple[Projection, Projection]:
        up = weights.linear(("mlp.gate_proj", "mlp.up_proj"), self._inner, self._width, gated=True)
        return aligned(up, weights.linear("mlp.down_proj", self._width, self._inner))

    def prepare(self, inputs: Sequence[EncoderInput]) -> Callable[[], Features]:
        config, merge, kernels = self._config, self._merge, self._kernels
        windows = self._window_of_each_token(inputs)
        order = np.argsort(windows.repeat(merge**2), kind="stable")
        pixels, rotate = self._patches(inputs), self._rotary.prepare(patch_positions(inputs, merge)[:, order])
        by_window, back = upload(order, kernels.device), upload(np.argsort(order[:: merge**2]), kernels.device)
        lengths = frame_lengths(inputs, merge), (np.bincount(windows) * merge**2).tolist()
        whole, windowed = (kernels.vision_attention(own, kernels.device) for own in lengths)

        def encode() -> Features:
            x, rotation = self._embed(pixels()).index_select(0, by_window), rotate()
            for index, layer in enumerate(self._layers):
                x = layer(x, whole if index in config.fullatt_block_indexes else windowed, rotation)
            return {EMBEDDINGS: self._merger(x).index_select(0, back)}

        return encode

    def _window_of_each_token(self, inputs: Sequence[EncoderInput]) -> Array:
        """Numbers the windows from 0, image after image. Those at the right and bottom edges may be smaller."""
        side = self._config.window_size // self._config.spatial_merge_size // self._config.patch_size
        numbers, first = [], 0
        for one in inputs:
            assert one.grid
            time, row, column = np.indices(one.grid).reshape(3, -1)
            down, across = (-(-tokens // side) for tokens in one.grid[1:])
            numbers.append(first + (time * down + row // side) * across + column // side)
            first += one.grid[0] * down * across
        return np.concatenate(numbers)


def parts(stored: dict[str, Any], folder: Path) -> Parts:
    vision = read(VisionConfig, stored.get("vision_config"))
    images = GridPreprocessor(folder, vision.patch_size, vision.spatial_merge_size)
    images.videos = GridVideos(folder, images, vision.temporal_patch_size, vision.tokens_per_second)
    return Parts(
        read_decoder(TextConfig, stored), partial(Tower, vision), images, RENAMES, tower_overflows_float16=True
    )
