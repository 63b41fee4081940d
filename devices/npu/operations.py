"""torch-npu's fused operations for A2, A3 and later. They need CANN, but not NNAL."""

import importlib
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlm.core.plan import Span
from vlm.devices.batched import BatchedAttention
from vlm.devices.layers import Norm
from vlm.devices.products import Matrices, TiledProduct
from vlm.devices.transfer import upload

HEAD_SIZES = (64, 128, 192)
BLOCK_SIZES = (128, 256, 384, 512)
_MOST_SEQUENCES = 4096
_UNMASKED, _CAUSAL, _BAND = 0, 3, 4  # sparse modes; the last two align at the bottom right, as a cached prefix needs


def _ops() -> Any:
    return importlib.import_module("torch_npu")


def add_and_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    if residual is None:
        return _ops().npu_rms_norm(x.contiguous(), norm.weight, norm.eps)[0], x
    normed, _, summed = _ops().npu_add_rms_norm(x.contiguous(), residual.contiguous(), norm.weight, norm.eps)
    return normed, summed


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = (angles[None, :, None].contiguous() for angles in (cos, sin))
    return _ops().npu_rotary_mul(x[None].contiguous(), cos, sin, "half")[0]  # type: ignore[no-any-return]


def swiglu(x: Tensor) -> Tensor:
    return _ops().npu_swiglu(x.contiguous(), -1)  # type: ignore[no-any-return]


def write_kv(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    _ops().npu_scatter_pa_kv_cache(k.contiguous(), v.contiguous(), keys, values, slots, cache_mode="Norm")


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """One fixed mask serves every length. True means hidden."""
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    attend = _ops().npu_fused_infer_attention_score
    return attend(q.contiguous(), k, v, input_layout="TND", num_heads=q.shape[1], **options)[0]  # type: ignore[no-any-return]


class FusedAttention:
    """Paged attention for one step, on Ascend's fused operation."""

    def __init__(self, spans: Sequence[Span], block_size: int, device: torch.device) -> None:
        # Its one fixed mask cannot let an image's tokens see each other.
        self._both_ways = BatchedAttention(spans, block_size, device) if any(span.ahead for span in spans) else None
        table = np.zeros((len(spans), max(len(span.blocks) for span in spans)), np.int32)
        for row, span in zip(table, spans, strict=True):
            row[: len(span.blocks)] = span.blocks
        self._only_decodes = all(len(span) == 1 for span in spans)
        self._options = {
            "block_table": upload(table, device),
            "block_size": block_size,
            "actual_seq_lengths": list(accumulate(map(len, spans))),
            "actual_seq_lengths_kv": [span.end for span in spans],  # each its own, unlike the line above
        }

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        if self._both_ways:
            return self._both_ways(q, keys, values, scale, window)
        masking: dict[str, Any] = {"sparse_mode": _CAUSAL, "atten_mask": _causal_mask(q.device)}
        if window:
            masking |= {"sparse_mode": _BAND, "pre_tokens": window - 1, "next_tokens": 0}
        elif self._only_decodes:
            masking = {"sparse_mode": _UNMASKED}
        # A 4-D cache would be read as [blocks, heads, block size, size].
        k, v = keys.flatten(2), values.flatten(2)
        return _fused_attention(q, k, v, num_key_value_heads=keys.shape[2], scale=scale, **self._options, **masking)


def attend_within(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float) -> Tensor:
    size = q.shape[2]
    # Zeros change neither the scores nor the values.
    padding = next(known for known in HEAD_SIZES if known >= size) - size
    q, k, v = ((functional.pad(x, (0, padding)) if padding else x).contiguous() for x in (q, k, v))
    outputs, start = [], 0
    for first in range(0, len(lengths), _MOST_SEQUENCES):
        ends = list(accumulate(lengths[first : first + _MOST_SEQUENCES]))
        options = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": ends, "num_key_value_heads": k.shape[1]}
        rows, start = slice(start, start + ends[-1]), start + ends[-1]
        outputs.append(_fused_attention(q[rows], k[rows], v[rows], scale=scale, sparse_mode=_UNMASKED, **options))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[..., :size]


class GroupedMatmul:
    """Sorts the rows by their matrix, and multiplies them all with Ascend's grouped product."""

    def __init__(self, picks: Tensor, matrices: int) -> None:
        self._picks, self._matrices = picks, matrices
        self._order = picks.float().argsort()  # integers would be sorted on the card's slow CPU
        self._counts = (picks[:, None] == torch.arange(matrices, device=picks.device)).sum(0)

    @cached_property
    def _tiled(self) -> TiledProduct:
        return TiledProduct(self._picks, self._matrices)

    def __call__(self, x: Tensor, matrices: Matrices) -> Tensor:
        if matrices.format:  # its quantised forms are not ours
            return self._tiled(x, matrices)
        rows = x.index_select(0, self._order // (len(self._order) // len(x)))
        (products,) = _ops().npu_grouped_matmul(
            [rows],
            [matrices.values.transpose(1, 2)],
            group_list=self._counts,
            split_item=2,
            group_type=0,
            group_list_type=1,
        )
        return torch.empty_like(products).index_copy_(0, self._order, products)
