"""The KV cache as torch tensors, and the reference for writing and reading it."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlm.core.plan import Span
from vlm.devices.transfer import upload

Indices = np.ndarray[Any, Any]
Placed = Sequence[tuple[int, Span]]  # spans, each with its first row in the step

FP8 = torch.uint8  # a cache holds e4m3 floats as bytes, since cards before Ada have no such type
FP8_LARGEST = 448
# First row of q, tokens, first position, keys, the table's or first key's offset, and how far a token sees ahead.
TILE_FIELDS = 6


class Attention(Protocol):
    """One step's attention. Making it builds the metadata, and every layer then calls it."""

    def __init__(self, spans: Sequence[Span], block_size: int, device: torch.device) -> None: ...

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        """q and the result are [tokens, heads, size]. keys and values are one layer's whole cache."""


def grown(cache: Tensor, needed: int, most: int) -> Tensor:
    """Returns the cache with at least so many entries."""
    if (held := len(cache)) >= needed:
        return cache
    return torch.cat((cache, cache.new_zeros(min(most, max(needed, held * 3 // 2)) - held, *cache.shape[1:])))


class LayerCache:
    """Keys and values, each [blocks, block size, heads, size]. MPS limits a tensor's size, so a layer has its own."""

    def __init__(
        self, blocks: int, block_size: int, heads: int, size: int, dtype: torch.dtype, device: torch.device, grow: bool
    ) -> None:
        self._blocks = blocks + 1
        shape = (0 if grow else self._blocks, block_size, heads, size)
        self.keys, self.values = (torch.zeros(shape, dtype=dtype, device=device) for _ in range(2))

    def reserve(self, blocks: int) -> None:
        self.keys, self.values = (grown(x, blocks, self._blocks) for x in (self.keys, self.values))


def slots_of(span: Span, positions: Indices, block_size: int) -> Indices:
    return np.asarray(span.blocks, np.int64)[positions // block_size] * block_size + positions % block_size  # type: ignore[no-any-return]


def new_slots(spans: Sequence[Span], block_size: int) -> Indices:
    """Returns the KV cache's slots for the step's tokens."""
    if sum([s.end - s.start for s in spans]) == len(spans):  # a decode step
        return np.array([s.blocks[s.start // block_size] * block_size + s.start % block_size for s in spans], np.int64)
    slots = [s.blocks[at // block_size] * block_size + at % block_size for s in spans for at in range(s.start, s.end)]
    return np.array(slots, np.int64)


def write_kv(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    keys.flatten(0, 1).index_copy_(0, slots, to_cache(k, keys.dtype))
    values.flatten(0, 1).index_copy_(0, slots, to_cache(v, values.dtype))


def to_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn).view(FP8) if dtype == FP8 else x.to(dtype)


def from_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.view(torch.float8_e4m3fn) if x.dtype == FP8 else x).to(dtype)


def decodes_and_prompts(spans: Sequence[Span]) -> tuple[Placed, Placed]:
    lengths = [span.end - span.start for span in spans]
    placed = list(zip(accumulate(lengths, initial=0), spans, strict=False))
    if max(lengths) == 1:
        return placed, ()
    return [one for one in placed if len(one[1]) == 1], [one for one in placed if len(one[1]) > 1]


def joined_tables(spans: Sequence[Span]) -> tuple[Indices, Indices]:
    """Returns the block tables end to end, and where each starts."""
    joined = array("i")
    for span in spans:
        joined.extend(span.blocks)
    return np.frombuffer(joined, np.int32), np.cumsum([0, *[len(span.blocks) for span in spans[:-1]]])


def decode_plan(decodes: Placed) -> Indices:
    """Describes decodes to a kernel: each one's tile fields, then the block tables."""
    rows, spans = zip(*decodes, strict=True)
    (tables, starts), fields = joined_tables(spans), np.zeros((TILE_FIELDS, len(spans)), np.int32)
    fields[0], fields[1], fields[3], fields[4] = rows, 1, [span.end for span in spans], fields.size + starts
    fields[2] = fields[3] - 1
    return np.concatenate((fields.T.ravel(), tables))


class PlainAttention:
    """A sequence at a time."""

    def __init__(self, spans: Sequence[Span], block_size: int, device: torch.device) -> None:
        self._spans = spans
        slots = np.concatenate([slots_of(span, np.arange(span.end), block_size) for span in spans])
        self._slots = upload(slots, device).split([span.end for span in spans])

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        group, outputs, row = q.shape[1] // keys.shape[2], [], 0
        for span, slots in zip(self._spans, self._slots, strict=True):
            rows, row = slice(row, row + len(span)), row + len(span)
            oldest = max(0, span.start + 1 - window) if window else 0  # older blocks may be gone
            held = (from_cache(x.flatten(0, 1).index_select(0, slots[oldest:]), q.dtype) for x in (keys, values))
            k, v = (x.repeat_interleave(group, dim=1) for x in held)
            positions = torch.arange(oldest, span.end, device=q.device)
            own = positions[span.start - oldest :, None]
            last = upload(span.visible_ends(), q.device)[:, None] - 1 if span.ahead else own
            # An explicit boolean mask is the one form that every back end aligns and fuses correctly.
            visible = (own - (window or span.end) < positions) & (positions <= last)
            queries, k, v = (x.transpose(0, 1)[None].contiguous() for x in (q[rows], k, v))
            attended = functional.scaled_dot_product_attention(queries, k, v, visible, scale=scale)
            outputs.append(attended[0].transpose(0, 1))
        return torch.cat(outputs)
