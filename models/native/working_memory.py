"""Estimates the memory that a step takes while it runs, which the KV cache must leave free."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from vlm.devices.layers import DeltaRule, Experts, blocks_of
from vlm.models.native.decoder import Decoder

_SAMPLER_BYTES = 36  # for each logit: its float32 copies, and the bins of top-p
_FEATURE_COPIES = 2  # the tower's result, and the encoder cache's
_MOST_DEEPSTACK = 3


@dataclass(frozen=True)
class TowerSize:
    """What a vision tower's memory depends on."""

    width: int
    inner: int
    itemsize: int
    patches_per_token: int
    most_tokens: int  # of one image, if that is encoded whole whatever its size

    @classmethod
    def of(cls, shapes: Iterable[Sequence[int]], itemsize: int, patches_per_token: int, most_tokens: int) -> Self:
        """Finds the layers' matrices among the tower's tensors: they are the shapes that repeat."""
        counts = Counter(tuple(shape) for shape in shapes if len(shape) == 2)
        sides = [side for shape, count in counts.items() if 4 * count >= max(counts.values()) for side in shape]
        return cls(min(sides), max(sides), itemsize, patches_per_token, most_tokens)


def step_bytes(
    decoder: Decoder,
    tower: TowerSize | None,
    itemsize: int,
    sequences: int,
    tokens: int,
    image_tokens: int,
    is_recorded: bool = False,
) -> int:
    """Returns the peak of a full step. The tower, the layers and the sampler run one after another."""
    width, blocks = decoder.config.hidden_size, [block for _, block in blocks_of(decoder.outline.layers)]
    shapes = decoder.in_layers.shapes
    widest = max(max(shape) for name, shape in shapes.items() if len(shape) == 2 and ".experts." not in name)
    row = _layer_values(width, widest)
    for block in blocks:
        if isinstance(block, Experts):
            inner = max(shape[2] for name, shape in shapes.items() if name.endswith(".experts.down_proj"))
            row = max(row, _layer_values(width, 0) + 3 * block.chosen * (inner + width))
        elif isinstance(block, DeltaRule):
            row = max(row, _layer_values(width, 0) + 32 * block.heads.channels // itemsize)
    decoding = max(tokens * row * itemsize, sequences * decoder.config.vocab_size * _SAMPLER_BYTES)
    if not tower:
        return decoding
    image_tokens = max(image_tokens, 0 if is_recorded else tower.most_tokens)
    encoding = image_tokens * tower.patches_per_token * _layer_values(tower.width, tower.inner) * tower.itemsize
    feature = width * (1 + _MOST_DEEPSTACK) * itemsize
    return max(encoding, decoding + tokens * feature) + image_tokens * feature * _FEATURE_COPIES


def _layer_values(width: int, inner: int) -> int:
    """Counts what one token holds at once in a layer: a gated MLP's three rows, and the attention's beside them."""
    return 3 * inner + 9 * width
