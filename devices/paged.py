"""The KV cache as torch tensors, and the reference for writing and reading it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.batch import ForwardBatch, Indices
from vlm.devices.scaled import FP8, ScaledRows, scaled
from vlm.devices.transfer import upload

# First row of q, tokens, first position, keys, the table's or first key's offset, and how far a token sees ahead.
TILE_FIELDS = 6


class LayerCache:
    """Keys and values, each [blocks, block size, heads, size]. MPS limits a tensor's size, so a layer has its own.

    In FP8, each token has a scale for each head's key and one for its value, so that none is clipped or lost.
    """

    def __init__(
        self, blocks: int, block_size: int, heads: int, size: int, dtype: torch.dtype, device: torch.device, grow: bool
    ) -> None:
        self._blocks = blocks + 1
        shape = (0 if grow else self._blocks, block_size, heads)
        self.keys, self.values = (torch.zeros(*shape, size, dtype=dtype, device=device) for _ in range(2))
        self.scales = torch.zeros(*shape, 2, device=device) if dtype == FP8 else None

    def reserve(self, blocks: int) -> None:
        self.keys, self.values = (grown(x, blocks, self._blocks) for x in (self.keys, self.values))
        if self.scales is not None:
            self.scales = grown(self.scales, blocks, self._blocks)

    def read(self, slots: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns the keys and the values in these slots, each [slots, heads, size]."""
        k, v = (x.flatten(0, 1).index_select(0, slots) for x in (self.keys, self.values))
        if self.scales is not None:
            scales = self.scales.flatten(0, 1).index_select(0, slots).split(1, dim=-1)
            k, v = (ScaledRows(codes, own, dtype).expanded() for codes, own in zip((k, v), scales, strict=True))
        return k.to(dtype), v.to(dtype)


def write_kv(k: Tensor, v: Tensor, cache: LayerCache, slots: Tensor) -> None:
    if cache.scales is not None:
        both = scaled(torch.stack((k, v), dim=2), "float8")
        cache.scales.flatten(0, 1).index_copy_(0, slots, both.scales[..., 0])
        k, v = both.codes.unbind(2)
    cache.keys.flatten(0, 1).index_copy_(0, slots, k.to(cache.keys.dtype))
    cache.values.flatten(0, 1).index_copy_(0, slots, v.to(cache.keys.dtype))


class Attention:
    """One step's attention. Making it uploads the metadata, and every layer then calls it."""

    def __init__(self, batch: ForwardBatch, block_size: int, device: torch.device) -> None:
        self._batch, self._block_size = batch, block_size

    def __call__(self, q: Tensor, cache: LayerCache, tables: Tensor, scale: float, window: int | None) -> Tensor:
        """q and the result are [tokens, heads, size]. `tables` is int32, with each sequence's blocks in turn."""
        raise NotImplementedError


class BlockTable:
    """The device's copy of a block table. A step uploads only the entries that are new."""

    def __init__(self, device: torch.device) -> None:
        self._entries = torch.zeros(0, dtype=torch.int32, device=device)

    def prepare(self, batch: ForwardBatch) -> Callable[[], Tensor]:
        """Uploads the changes. The result applies them, and returns the rows of the batch's sequences."""
        device, (rows, columns) = self._entries.device, batch.new_blocks
        if self._entries.shape != batch.blocks.shape:
            self._entries = self._entries.new_zeros(batch.blocks.shape)
        places = np.zeros(max(len(rows), batch.room_for_new_blocks), np.int64)  # so that steps of one size look alike
        places[: len(rows)] = rows * batch.blocks.shape[1] + columns
        changes = upload(places, device), upload(batch.blocks.take(places), device, np.int32)
        entries, wanted = self._entries, upload(batch.rows, device)

        def tables() -> Tensor:
            entries.view(-1).index_copy_(0, *changes)
            return entries.index_select(0, wanted)

        return tables


def grown(cache: Tensor, needed: int, most: int) -> Tensor:
    """Returns the cache with at least so many entries."""
    if (held := len(cache)) >= needed:
        return cache
    return torch.cat((cache, cache.new_zeros(min(most, max(needed, held * 3 // 2)) - held, *cache.shape[1:])))


def decode_plan(batch: ForwardBatch, decodes: Indices) -> Indices:
    """Returns the tile fields of these sequences of a batch, which have one token each."""
    fields = np.zeros((len(decodes), TILE_FIELDS), np.int32)
    fields[:, 0], fields[:, 1], fields[:, 2] = batch.offsets[decodes], 1, batch.starts[decodes]
    fields[:, 3], fields[:, 4] = batch.ends[decodes], decodes * batch.blocks.shape[1]
    return fields


class PlainAttention(Attention):
    """A sequence at a time."""

    def __init__(self, batch: ForwardBatch, block_size: int, device: torch.device) -> None:
        super().__init__(batch, block_size, device)
        slots = np.concatenate([batch.slots(row, np.arange(end), block_size) for row, _, end, _ in batch.chunks()])
        self._slots = upload(slots, device).split(batch.ends.tolist())
        self._visible_ends = upload(batch.positions + 1 if batch.visible_ends is None else batch.visible_ends, device)

    def __call__(self, q: Tensor, cache: LayerCache, tables: Tensor, scale: float, window: int | None) -> Tensor:
        group, outputs = q.shape[1] // cache.keys.shape[2], []
        for (_, start, end, tokens), slots in zip(self._batch.chunks(), self._slots, strict=True):
            oldest = max(0, start + 1 - window) if window else 0  # older blocks may be gone
            k, v = (x.repeat_interleave(group, dim=1) for x in cache.read(slots[oldest:], q.dtype))
            positions = torch.arange(oldest, end, device=q.device)
            # An explicit boolean mask is the one form that every back end aligns and fuses correctly.
            is_recent = positions[start - oldest :, None] - (window or end) < positions
            visible = is_recent & (positions < self._visible_ends[tokens, None])
            queries, k, v = (x.transpose(0, 1)[None].contiguous() for x in (q[tokens], k, v))
            attended = functional.scaled_dot_product_attention(queries, k, v, visible, scale=scale)
            outputs.append(attended[0].transpose(0, 1))
        return torch.cat(outputs)
