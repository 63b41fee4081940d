"""A prompt as the engine takes it: token ids, and the encoder inputs behind the image tokens."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from vlm.core.boxes import View

Array = np.ndarray[Any, Any]
Grid = tuple[int, int, int]  # time, rows, columns


@dataclass(frozen=True, eq=False)
class EncoderInput:
    """What the vision tower encodes in one piece: a tile, an image, or all the images of a prompt."""

    arrays: dict[str, Any]
    tokens: int
    key: bytes  # equal keys mean equal features
    grid: Grid | None = None  # of its tokens, for a model whose positions follow it
    offset: int = 0  # where its tokens start, if the arrays hold a whole prompt
    adapter: int = 0  # the one whose tower encodes it

    @classmethod
    def of_pixels(cls, pixels: Array, normalisation: Array, tokens: int, grid: Grid | None = None) -> Self:
        """Makes the input of a native tower.

        `pixels` is uint8 [frames, height, width, 3], and a still image has one frame. The tower sees
        pixels * normalisation[0] + normalisation[1], which is computed on the device.
        """
        pixels = np.ascontiguousarray(pixels, dtype=np.uint8)
        digest = hashlib.sha256(repr((pixels.shape, grid)).encode() + normalisation.tobytes())
        digest.update(pixels.data)
        return cls({"pixels": pixels, "normalisation": normalisation}, tokens, digest.digest(), grid)

    def keyed_by(self, more: bytes) -> Self:
        return replace(self, key=hashlib.sha256(self.key + more).digest())

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in leaves(list(self.arrays.values())))


def leaves(value: Any) -> Iterator[Array]:
    """Yields the arrays in nested lists."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield np.ascontiguousarray(value)


@dataclass(frozen=True)
class PlacedInput:
    """An encoder input, and the position of its first token in the prompt."""

    input: EncoderInput
    start: int

    @property
    def end(self) -> int:
        return self.start + self.input.tokens


@dataclass(frozen=True)
class PreparedPrompt:
    """A tokenised prompt with its encoder inputs."""

    token_ids: list[int]
    encoder_inputs: tuple[PlacedInput, ...] = ()
    text: str | None = None
    rope_positions: Array | None = None  # [3, tokens] under M-RoPE, where images bend the positions
    adapter: int = 0  # its number among the model's LoRA adapters, from 1
    segments: list[int] | None = None  # of a cross-encoder's pair: 0 for each token of the query, 1 for the others
    salt: bytes = b""  # prompts share cached work only if theirs are the same
    last_image_size: tuple[int, int] | None = None  # upright, before it was resized
    view: View | None = None

    def with_salt(self, salt: str) -> Self:
        digest = hashlib.sha256(ascii(salt).encode()).digest()
        inputs = (replace(one, input=one.input.keyed_by(digest)) for one in self.encoder_inputs)
        return replace(self, salt=digest, encoder_inputs=tuple(inputs))

    def with_adapter(self, adapter: int, tower_identity: str | None) -> Self:
        """Returns the prompt for an adapter. One that changes the tower has an identity, and features of its own."""
        if tower_identity is None:
            return replace(self, adapter=adapter)

        def own(one: EncoderInput) -> EncoderInput:
            return replace(one.keyed_by(ascii(tower_identity).encode()), adapter=adapter)

        inputs = tuple(PlacedInput(own(placed.input), placed.start) for placed in self.encoder_inputs)
        return replace(self, adapter=adapter, encoder_inputs=inputs)

    @cached_property
    def answer_shift(self) -> int:
        """Under M-RoPE an answer counts on from the prompt's largest position, which its last token has on one axis."""
        known = self.rope_positions
        return 0 if known is None else int(known[:, -1].max()) + 1 - known.shape[1]

    def inputs_in(self, start: int, end: int) -> Iterator[PlacedInput]:
        """Yields the encoder inputs that overlap the tokens [start, end)."""
        if start < len(self.token_ids):
            yield from (placed for placed in self.encoder_inputs if placed.start < end and start < placed.end)
