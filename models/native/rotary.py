"""Rotary embeddings: plain, scaled, over several axes (M-RoPE), and over an image's rows and columns."""

import math
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from vlm.devices.kernels import Kernels
from vlm.devices.layers import Rotation
from vlm.devices.transfer import upload
from vlm.models.loading.configs import Unsupported, read
from vlm.models.native.config import DecoderConfig
from vlm.models.prepared import Array

_FIRST_POSITIONS = 1024


class _Scaling(Struct):
    rope_type: str
    rope_theta: float
    original_max_position_embeddings: int
    factor: float | None = None
    attention_factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: list[float] | None = None


def _periods(theta: float, size: int) -> Tensor:
    """Returns the inverse of each pair's frequency."""
    return theta ** (torch.arange(0, size, 2).float() / size)


def frequencies(config: DecoderConfig) -> tuple[Tensor, float]:
    """Returns the radians by which each pair of a head turns per position, and a factor on the cosines and sines."""
    rope, size = read(_Scaling, config.rope), config.heads.size
    periods, trained = _periods(rope.rope_theta, size), rope.original_max_position_embeddings
    factor = rope.factor or config.max_position_embeddings / trained
    match rope.rope_type:
        case "default" | "mrope" | "dynamic":  # dynamic scaling starts only past the context
            return 1 / periods, 1.0
        case "linear":
            return 1 / periods / factor, 1.0
        case "llama3":
            turns = trained / (2 * math.pi * periods)
            kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
            return torch.lerp(1 / periods / factor, 1 / periods, kept), 1.0
        case "yarn":
            return torch.lerp(1 / periods, 1 / (factor * periods), _yarn_ramp(rope, size)), _yarn_gain(rope, factor)
        case "longrope" if rope.short_factor:  # the context ends before the long factors begin
            gain = math.sqrt(1 + math.log(max(1, factor)) / math.log(trained))
            return 1 / (torch.tensor(rope.short_factor) * periods), rope.attention_factor or gain
    raise Unsupported(f"its RoPE scaling is {rope.rope_type}")


def _yarn_ramp(rope: _Scaling, size: int) -> Tensor:
    """Returns how far each pair is slowed down: 0 for the fast ones, 1 for those that barely turned in training."""

    def pair_that_makes(turns: float) -> float:
        return size / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)

    first, last = pair_that_makes(rope.beta_fast or 32), pair_that_makes(rope.beta_slow or 1)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return ((torch.arange(size // 2) - first) / (last - first or 0.001)).clamp(0, 1)


def _yarn_gain(rope: _Scaling, factor: float) -> float:
    growth = 0.1 * math.log(max(1, factor))
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth


class RotaryEmbedding:
    """Looks up cosines and sines by position, in a table that grows with the longest sequence."""

    def __init__(self, frequencies: Tensor, gain: float, axes: list[int] | None, kernels: Kernels) -> None:
        """`axes` says which axis of the positions turns each frequency, if there are several."""
        self._frequencies, self._gain, self._kernels = frequencies.repeat(2), gain, kernels
        self._axes = None if axes is None else upload(axes * 2, kernels.device)
        self._length = 0
        self._tables: Any = ()

    @property
    def has_axes(self) -> bool:
        return self._axes is not None

    def __call__(self, positions: Array) -> Rotation:
        """Takes positions as [axes, tokens]."""
        if (last := int(positions.max())) >= self._length:
            self._grow(max(_FIRST_POSITIONS, 1 << last.bit_length()))
        cos, sin = self._tables
        if self._axes is None:
            rows = upload(positions[0], cos.device)
            return cos.index_select(0, rows), sin.index_select(0, rows)
        rows = upload(np.ascontiguousarray(positions.T), cos.device).index_select(1, self._axes)
        return cos.gather(0, rows), sin.gather(0, rows)

    def _grow(self, length: int) -> None:
        angles = torch.arange(length).float()[:, None] * self._frequencies
        self._length = length
        self._tables = [
            (values * self._gain).to(self._kernels.dtype).to(self._kernels.device)
            for values in (angles.cos(), angles.sin())
        ]


def grid_rotary(rope_parameters: dict[str, Any] | None, head_size: int, kernels: Kernels) -> RotaryEmbedding:
    """Makes a vision tower's embedding, in which a patch's row turns half of the pairs and its column the rest."""
    each = 1 / _periods((rope_parameters or {}).get("rope_theta", 10_000.0), head_size // 2)
    return RotaryEmbedding(each.repeat(2), 1.0, [0] * len(each) + [1] * len(each), kernels)
