"""The KV cache as torch tensors, and the reference for writing and reading it."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlm.core.plan import Span
from vlm.devices.transfer import upload

Indices = np.ndarray[Any, Any]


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
    return np.asarray(span.blocks)[positions // block_size] * block_size + positions % block_size  # type: ignore[no-any-return]


def new_slots(spans: Sequence[Span], block_size: int) -> Indices:
    """Returns the KV cache's slots for the step's tokens."""
    slots = (s.blocks[at // block_size] * block_size + at % block_size for s in spans for at in range(s.start, s.end))
    return np.fromiter(slots, np.int64)


def write_kv(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    keys.flatten(0, 1).index_copy_(0, slots, k)
    values.flatten(0, 1).index_copy_(0, slots, v)


class PlainAttention:
    """A sequence at a time."""

    def __init__(self, spans: Sequence[Span], block_size: int, device: torch.device) -> None:
        self._spans = spans
        slots = np.concatenate([slots_of(span, np.arange(span.end), block_size) for span in spans])
        self._slots = upload(slots, device).split([span.end for span in spans])

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None,
        reach: Tensor | None = None, softcap: float | None = None,
    ) -> Tensor:  # fmt: skip
        """`reach` is [tokens, 2]: the first and last position that each sees, in place of the causal window."""
        group, outputs, row = q.shape[1] // keys.shape[2], [], 0
        for span, slots in zip(self._spans, self._slots, strict=True):
            rows, row = slice(row, row + len(span)), row + len(span)
            oldest = max(0, span.start + 1 - window) if window and reach is None else 0  # older blocks may be gone
            held = (x.flatten(0, 1).index_select(0, slots[oldest:]) for x in (keys, values))
            k, v = (x.repeat_interleave(group, dim=1) for x in held)
            positions = torch.arange(oldest, span.end, device=q.device)
            own = positions[span.start - oldest :, None]
            first = own - (window or span.end) + 1 if reach is None else reach[rows, :1]
            last = own if reach is None else reach[rows, 1:]
            if span.ahead:
                last = upload(span.visible_ends(), q.device)[:, None] - 1
            # An explicit boolean mask is the one form that every back end aligns and fuses correctly.
            visible = (first <= positions) & (positions <= last)
            queries, k, v = (x.transpose(0, 1)[None].contiguous() for x in (q[rows], k, v))
            if softcap:
                scores = ((queries @ k.mT).float() * (scale / softcap)).tanh() * softcap
                attended = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v
            else:
                attended = functional.scaled_dot_product_attention(queries, k, v, visible, scale=scale)
            outputs.append(attended[0].transpose(0, 1))
        return torch.cat(outputs)
