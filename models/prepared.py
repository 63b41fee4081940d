"""A prompt as the engine takes it: token ids, and the pixels behind the image tokens."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


@dataclass(eq=False)
class ImageUnit:
    """What the vision tower encodes on its own: a tile, or a whole image."""

    pixels: Array  # uint8 with the channel on axis 1, a quarter of the size of the tower's input
    levels: Array  # [channel, 256]: the tower's input for each pixel value
    tokens: int
    grid: tuple[int, int] | None = None  # the rows and columns of its tokens, where positions depend on them
    key: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.pixels = np.ascontiguousarray(self.pixels, dtype=np.uint8)
        # The processor's settings act only through these, so equal keys mean equal features.
        digest = hashlib.sha256(repr((self.pixels.shape, self.grid)).encode() + self.levels.tobytes())
        digest.update(self.pixels.data)
        self.key = digest.digest()

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes

    def tower_input(self) -> Array:
        channels = [levels.take(self.pixels[:, channel]) for channel, levels in enumerate(self.levels)]
        return np.stack(channels, axis=1)


@dataclass(eq=False)
class PromptUnit:
    """All of a prompt's images, and the text between them, for a model that builds its decoder's inputs itself."""

    inputs: dict[str, Any]  # the processor's output for the whole prompt
    start: int
    tokens: int
    is_tied_to_place: bool  # its features hold positions
    key: bytes = field(init=False)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        # The text before and after stays out of the key, so that other questions can share the features.
        own = slice(self.start, self.start + self.tokens)
        digest, self.nbytes = hashlib.sha256(repr(self.start * self.is_tied_to_place).encode()), 0
        for name, value in self.inputs.items():
            follows_text = isinstance(value, np.ndarray) and value.shape[:2] == self.inputs["input_ids"].shape
            for leaf in _leaves(value[:, own] if follows_text and value.dtype.kind != "f" else value):
                array = np.ascontiguousarray(leaf)
                digest.update(repr((name, array.shape)).encode() + array.tobytes())
                self.nbytes += array.nbytes
        self.key = digest.digest()


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list | tuple) else [value]


Unit = ImageUnit | PromptUnit


@dataclass(frozen=True)
class PlacedUnit:
    unit: Unit
    start: int

    @property
    def end(self) -> int:
        return self.start + self.unit.tokens


@dataclass(frozen=True)
class PreparedPrompt:
    token_ids: list[int]
    units: tuple[PlacedUnit, ...] = ()
    text: str | None = None
    rope_positions: Array | None = None  # [3, tokens] under M-RoPE, where images bend the positions


def grid_positions(length: int, units: tuple[PlacedUnit, ...]) -> Array:
    """M-RoPE: text counts up on all three axes; an image's tokens share a time, and spread over rows and columns."""
    positions = np.empty((3, length), dtype=np.int64)
    index = position = 0
    for placed in units:
        assert isinstance(placed.unit, ImageUnit) and placed.unit.grid
        positions[:, index : placed.start] = position + np.arange(placed.start - index)
        position += placed.start - index
        positions[:, placed.start : placed.end] = position + np.indices((1, *placed.unit.grid)).reshape(3, -1)
        index, position = placed.end, position + max(placed.unit.grid)
    positions[:, index:] = position + np.arange(length - index)
    return positions
