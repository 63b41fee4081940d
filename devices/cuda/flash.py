"""torch's own flash attention over packed sequences, which the start-up check times against our kernel."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vlm.devices.batch import ForwardBatch, Indices, pack
from vlm.devices.cuda.plans import padded_runs
from vlm.devices.paged import LayerCache
from vlm.devices.reference import PackedAttention
from vlm.devices.transfer import frozen, upload

_KEYS_A_TOKEN = 4  # its pages are larger than ours, so keys are copied out. With more, the copies would cost too much


def _edges(ends: Indices, device: torch.device) -> Tensor:
    """Uploads where runs begin and the last ends. Padding adds empty runs."""
    return upload(np.append(0, ends.take(np.arange(padded_runs(len(ends))), mode="clip")), device, np.int32)


def _flash(
    q: Tensor, k: Tensor, v: Tensor, edges: Sequence[Tensor], longest: Sequence[int], is_causal: bool, scale: float
) -> Tensor:
    # This is what torch.nn.attention.varlen calls. That takes no shared KV heads before torch 2.12.
    attend = torch.ops.aten._flash_attention_forward
    return attend(q, k, v, *edges, *longest, 0.0, is_causal, False, scale=scale)[0].contiguous()  # type: ignore[no-any-return]


class FlashPrompts:
    """Attends a step's prompts to copies of their keys. The rows of its decodes see no keys, and are left to fill."""

    def __init__(self, batch: ForwardBatch, block_size: int, device: torch.device) -> None:
        is_prompt = batch.counts > 1
        keys = batch.ends * is_prompt
        # Decodes that are side by side make one run, since every run gets programs for the longest.
        ends_run = is_prompt | np.append(is_prompt[1:], True)
        self._edges = [_edges(ends[ends_run], device) for ends in (batch.offsets[1:], keys.cumsum())]
        slots = np.zeros(_KEYS_A_TOKEN * batch.tokens, np.int64)
        slots[: keys.sum()] = batch.slots(batch.rows.repeat(keys), pack(np.zeros_like(keys), keys)[1], block_size)
        self._slots = upload(slots, device)

    @staticmethod
    def suits(batch: ForwardBatch) -> bool:
        return batch.visible_ends is None and bool(batch.ends[batch.counts > 1].sum() <= _KEYS_A_TOKEN * batch.tokens)

    def __call__(self, q: Tensor, cache: LayerCache, scale: float) -> Tensor:
        k, v = cache.read(self._slots, q.dtype)
        return _flash(q, k, v, self._edges, (len(q), len(k)), True, scale)


class FlashWithin(PackedAttention):
    """A tower's attention."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        super().__init__(lengths, device)
        self._edges, self._longest = _edges(np.cumsum(lengths), device), frozen(1 << (max(lengths) - 1).bit_length())

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return _flash(q, k, v, [self._edges] * 2, [self._longest] * 2, False, scale)
