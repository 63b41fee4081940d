"""Rotary embeddings: plain, scaled, over several axes (M-RoPE), and over an image's rows and columns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from vlm.devices.kernels import Kernels
from vlm.devices.layers import Rotation
from vlm.devices.transfer import frozen, upload
from vlm.models.loading.configs import Unsupported, read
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
    partial_rotary_factor: float = 1.0


def _periods(theta: float, size: int) -> Tensor:
    """Returns the inverse of each pair's frequency."""
    return theta ** (torch.arange(0, size, 2).float() / size)


@dataclass(frozen=True)
class Rope:
    """One rotary embedding of a decoder.

    The kernels know one form: each value in a head's first half turns with its match in the second. A partial or an
    interleaved embedding becomes that by reordering the rows of the projections, which leaves every score as it was.
    """

    parameters: dict[str, Any]
    size: int  # of a head
    context: int
    axes: list[int] | None = None  # under M-RoPE, what turns each frequency: 0 for time, 1 for rows, 2 for columns
    is_interleaved: bool = False  # neighbours turn together
    log_growth: float = 0  # with it, queries grow with the logarithm of their position

    @property
    def turned(self) -> int:
        """How many of a head's values turn."""
        rope = read(_Scaling, self.parameters)
        return self.size if rope.rope_type == "proportional" else int(self.size * rope.partial_rotary_factor)

    def order(self) -> list[int] | None:
        """Returns the stored place of each of a head's values, if that differs from the kernels'."""
        turned, half = self.turned, self.turned // 2
        firsts, seconds = (
            (range(0, turned, 2), range(1, turned, 2)) if self.is_interleaved else (range(half), range(half, turned))
        )
        order = [*firsts, *range(turned, self.size, 2), *seconds, *range(turned + 1, self.size, 2)]
        return None if order == list(range(self.size)) else order

    def frequencies(self) -> tuple[Tensor, float]:
        """Returns the radians by which each turning pair moves per position, and a factor on cosines and sines."""
        if self.turned % 2 or self.size % 2 or self.turned > self.size:
            raise Unsupported("its rotary embedding does not turn whole pairs")
        if self.axes is not None and len(self.axes) != self.turned // 2:
            raise Unsupported("its mrope_section does not match its heads")
        return _frequencies(read(_Scaling, self.parameters), self.turned, self.context)

    def embedding(self, kernels: Kernels) -> "RotaryEmbedding":
        (frequencies, gain), still = self.frequencies(), (self.size - self.turned) // 2
        gains = torch.tensor([gain] * len(frequencies) + [1.0] * still)
        growth = self.log_growth, self.parameters["original_max_position_embeddings"]
        axes = self.axes and self.axes + [0] * still
        return RotaryEmbedding(torch.cat((frequencies, torch.zeros(still))), axes, kernels, gains, growth)


def _frequencies(rope: _Scaling, size: int, context: int) -> tuple[Tensor, float]:
    periods, trained = _periods(rope.rope_theta, size), rope.original_max_position_embeddings
    factor = rope.factor or context / trained
    match rope.rope_type:
        case "default" | "mrope" | "dynamic":  # dynamic scaling starts only past the context
            return 1 / periods, 1.0
        case "linear":
            return 1 / periods / factor, 1.0
        case "proportional":  # the slowest pairs stand still
            turns = torch.arange(size // 2) < rope.partial_rotary_factor * size // 2
            return turns / periods / (rope.factor or 1), 1.0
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

    def __init__(
        self, frequencies: Tensor, axes: Sequence[int] | None, kernels: Kernels, gains: Tensor | None = None,
        growth: tuple[float, int] = (0, 1),
    ) -> None:  # fmt: skip
        """`axes` says which axis of the positions turns each frequency, if there are several.

        `growth` is a rate and a length. The gains grow at that rate with the logarithm of the lengths passed.
        """
        self._frequencies, self._growth, self._kernels = frequencies.repeat(2), growth, kernels
        self._gains = torch.ones(1) if gains is None else gains.repeat(2)
        self._axes = None if axes is None else upload([*axes, *axes], kernels.device)
        self._length = 0
        self._tables: Any = ()

    def prepare(self, positions: Array) -> Callable[[], Rotation]:
        """Uploads positions, as [axes, tokens] or one row for all three. The result looks them up."""
        if (last := int(positions.max())) >= self._length:
            self.grow(max(_FIRST_POSITIONS, 1 << last.bit_length()))
        (cos, sin), axes, device = self._tables, self._axes, self._kernels.device
        frozen(self._length)  # a graph holds the tables that it was recorded with
        if axes is None:
            rows = upload(positions[0], device)
            return lambda: (cos.index_select(0, rows), sin.index_select(0, rows))
        by_axis = upload(positions.T.repeat(3 if len(positions) == 1 else 1, axis=1), device)

        def look_up() -> Rotation:
            rows = by_axis.index_select(1, axes)
            return cos.gather(0, rows), sin.gather(0, rows)

        return look_up

    def grow(self, length: int) -> None:
        angles = torch.arange(length).float()[:, None] * self._frequencies
        self._length, (rate, stretch) = length, self._growth
        gains = self._gains * (1 + rate * (torch.arange(length)[:, None] // stretch).log1p())
        self._tables = [
            (values * gains).to(self._kernels.dtype).to(self._kernels.device) for values in (angles.cos(), angles.sin())
        ]


def grid_rotary(
    rope_parameters: dict[str, Any] | None, head_size: int, kernels: Kernels, theta: float = 10_000.0
) -> RotaryEmbedding:
    """Makes a vision tower's embedding, in which a patch's row turns half of the pairs and its column the rest."""
    each = 1 / _periods((rope_parameters or {}).get("rope_theta", theta), head_size // 2)
    return RotaryEmbedding(each.repeat(2), [0] * len(each) + [1] * len(each), kernels)
