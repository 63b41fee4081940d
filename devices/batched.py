"""Attention as a few batched SDPA calls, within what MPS gets right and can afford.

Tensors are 4-D and contiguous, masks are explicit, and score matrices are small. Sizes come from a short list, because
MPS compiles and keeps a graph for each shape that it meets.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.batch import ForwardBatch, Indices
from vlm.devices.graphs import bucket
from vlm.devices.paged import Attention, LayerCache, decode_plan
from vlm.devices.reference import PackedAttention
from vlm.devices.transfer import upload

_MOST_QUERIES = 512
_MOST_SCORES = 2**22  # of one head in one call
_MOST_KEYS = 2**16  # gathered for one call
_FEWEST_KEYS = 64


@dataclass(frozen=True)
class _Piece:
    """Some queries of one sequence, and the keys that they may need."""

    rows: Indices
    slots: Indices
    newest: Indices  # for each query, the index in `slots` of the last key that it sees
    oldest: Indices | None = None  # and of the first, if that is not 0


@dataclass(frozen=True)
class _SdpaCall:
    rows: Tensor
    slots: Tensor
    visible: Tensor  # [pieces, 1, queries, keys]


def _padded(columns: Sequence[Indices], count: int, length: int) -> Indices:
    """Padding repeats real entries: a query is then computed twice, and a key is hidden by the mask."""
    filled = [column[np.minimum(np.arange(length), len(column) - 1)] for column in columns]
    return np.stack(filled + filled[-1:] * (count - len(filled)))


def _plan(pieces: Sequence[_Piece], device: torch.device) -> list[_SdpaCall]:
    alike: dict[tuple[int, int], list[_Piece]] = defaultdict(list)
    for piece in pieces:
        alike[bucket(len(piece.rows)), bucket(max(_FEWEST_KEYS, len(piece.slots)))].append(piece)
    calls = []
    for (queries, keys), group in alike.items():
        at_once = max(1, min(_MOST_SCORES // (queries * keys), _MOST_KEYS // keys))
        for some in (group[start : start + at_once] for start in range(0, len(group), at_once)):
            count = bucket(len(some))
            rows = _padded([piece.rows for piece in some], count, queries)
            slots = _padded([piece.slots for piece in some], count, keys)
            newest = upload(_padded([piece.newest for piece in some], count, queries), device)
            visible = torch.arange(keys, device=device) <= newest[:, None, :, None]
            if limits := [piece.oldest for piece in some if piece.oldest is not None]:
                oldest = upload(_padded(limits, count, queries), device)
                visible &= torch.arange(keys, device=device) >= oldest[:, None, :, None]
            calls.append(_SdpaCall(upload(rows.ravel(), device), upload(slots.ravel(), device), visible))
    return calls


def _run(
    calls: Sequence[_SdpaCall],
    q: Tensor,
    read: Callable[[Tensor], Sequence[Tensor]],
    scale: float,
    out: Tensor,
    softcap: float | None = None,
) -> Tensor:
    """Fills the calls' rows of `out`. `read` gives the keys and the values in some slots."""
    for call in calls:
        count, _, length, _ = call.visible.shape
        queries = q.index_select(0, call.rows).unflatten(0, (count, length)).transpose(1, 2)
        k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in read(call.slots))
        heads, kv_heads = q.shape[1], k.shape[1]
        if length == 1:
            # The heads that share a key pose as its queries, so a decode step copies no key twice.
            queries = queries.reshape(count, kv_heads, heads // kv_heads, -1)
        elif heads != kv_heads:
            k, v = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (k, v))
        queries, k, v = (x.contiguous() for x in (queries, k, v))
        visible = call.visible.expand(-1, -1, queries.shape[2], -1).contiguous()
        if softcap:
            scores = ((queries @ k.mT).float() * (scale / softcap)).tanh() * softcap
            attended = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v
        else:
            attended = functional.scaled_dot_product_attention(queries, k, v, visible, scale=scale)
        out.index_copy_(0, call.rows, attended.reshape(count, heads, length, -1).transpose(1, 2).flatten(0, 1))
    return out


class BatchedAttention(Attention):
    """Paged attention for one step, as a few padded calls to SDPA. A subclass may take the decodes to a kernel."""

    def __init__(
        self, batch: ForwardBatch, block_size: int, device: torch.device,
        reach: Indices | None = None, softcap: float | None = None,
    ) -> None:  # fmt: skip
        """`reach` is [tokens, 2]: the first and last position that each sees, in place of the causal window."""
        super().__init__(batch, block_size, device)
        self._reach, self._softcap, is_decode = reach, softcap, batch.counts == 1
        self._decodes, self._prompts = is_decode.nonzero()[0], (~is_decode).nonzero()[0]
        self._calls: dict[int | None, list[_SdpaCall]] = {}

    def __call__(self, q: Tensor, cache: LayerCache, tables: Tensor, scale: float, window: int | None) -> Tensor:
        out = q.new_empty(q.shape)
        self._by_sdpa(np.append(self._decodes, self._prompts), q, cache, scale, window, out)
        return out

    def _by_sdpa(
        self, sequences: Indices, q: Tensor, cache: LayerCache, scale: float, window: int | None, out: Tensor
    ) -> None:
        if window not in self._calls:
            self._calls[window] = _plan(self._pieces(sequences, window), q.device)
        _run(self._calls[window], q, partial(cache.read, dtype=q.dtype), scale, out, self._softcap)

    def _pieces(self, sequences: Indices, window: int | None) -> list[_Piece]:
        batch, pieces = self._batch, []
        positions, is_limited = batch.positions, window or self._reach is not None
        firsts = np.maximum(0, positions + 1 - window) if window else np.zeros_like(positions)
        lasts = positions if batch.visible_ends is None else batch.visible_ends - 1
        if self._reach is not None:
            firsts, lasts = np.maximum(0, self._reach).T
        for row, begin, end in zip(batch.rows[sequences], *batch.offsets[[sequences, sequences + 1]], strict=True):
            for start in range(begin, end, _MOST_QUERIES):
                tokens = np.arange(start, min(end, start + _MOST_QUERIES))
                first = firsts[tokens].min()
                slots = batch.slots(row, np.arange(first, lasts[tokens].max() + 1), self._block_size)
                pieces.append(
                    _Piece(tokens, slots, lasts[tokens] - first, firsts[tokens] - first if is_limited else None)
                )
        return pieces


class KernelDecodes(BatchedAttention):
    """Takes the decodes to a subclass's kernel, with a plan of their tiles, and leaves the prompts to SDPA."""

    def __init__(self, batch: ForwardBatch, block_size: int, device: torch.device) -> None:
        super().__init__(batch, block_size, device)
        if len(self._decodes):
            self._decode_plan = upload(decode_plan(batch, self._decodes), device)


@lru_cache(maxsize=2)  # a tower's layers alternate between windows and the whole image
def _plan_within(lengths: tuple[int, ...], device: torch.device) -> list[_SdpaCall]:
    pieces = []
    for length, end in zip(lengths, accumulate(lengths), strict=True):
        own = np.arange(end - length, end)
        for rows in np.split(own, range(_MOST_QUERIES, length, _MOST_QUERIES)):
            pieces.append(_Piece(rows, own, np.full(1, length - 1)))
    return _plan(pieces, device)


class BatchedWithin(PackedAttention):
    """A tower's attention, as a few padded calls to SDPA."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        calls = _plan_within(tuple(self.lengths), q.device)
        return _run(calls, q, lambda slots: [x.index_select(0, slots) for x in (k, v)], scale, q.new_empty(q.shape))
