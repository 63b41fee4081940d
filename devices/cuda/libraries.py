"""Attention from kernel libraries that the user has installed: FlashInfer for prompts, FlashAttention for towers."""

import importlib
import importlib.util
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.cuda.attention import TritonAttention
from vlm.devices.layers import Shapes
from vlm.devices.transfer import upload

_WORKSPACE_BYTES = 2**27


def suits_flashinfer(shapes: Shapes) -> bool:
    """Without its built kernels, FlashInfer would compile for minutes. It plans for one kind of layer at a time."""
    is_plain = not (shapes.has_windows or shapes.other_heads or shapes.sees_ahead or shapes.cache_dtype)
    is_installed = all(map(importlib.util.find_spec, ("flashinfer", "flashinfer_jit_cache")))
    return is_plain and shapes.heads.size in (64, 128, 256) and is_installed


def suits_flash_attn(shapes: Shapes) -> bool:
    size = shapes.vision_head_size or 0
    return 0 < size <= 256 and size % 8 == 0 and bool(importlib.util.find_spec("flash_attn_2_cuda"))


@cache
def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


class FlashInferPrompts(TritonAttention):
    """Paged attention for one step: prompts in FlashInfer, and decodes in Triton, whose kernel a graph can hold."""

    def __init__(self, spans: Sequence[Span], block_size: int, device: torch.device) -> None:
        super().__init__(spans, block_size, device)
        self._wrappers: dict[float, Any] = {}  # by scale
        if self._prompts:
            rows = np.concatenate([np.arange(row, row + len(span)) for row, span in self._prompts])
            self._rows = upload(rows, device)

    def _attend_prompts(
        self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, out: Tensor
    ) -> None:
        assert window is None
        if scale not in self._wrappers:
            self._wrappers[scale] = self._planned(q, keys, scale)
        out.index_copy_(0, self._rows, self._wrappers[scale].run(q.index_select(0, self._rows), (keys, values)))

    def _planned(self, q: Tensor, keys: Tensor, scale: float) -> Any:
        size, spans = self._block_size, [span for _, span in self._prompts]
        tables = [span.blocks[: -(-span.end // size)] for span in spans]
        rows, blocks = ([0, *accumulate(map(len, parts))] for parts in (spans, tables))
        # A wrapper of its own, since planning again would overwrite host memory that a running step still reads.
        wrapper = importlib.import_module("flashinfer").BatchPrefillWithPagedKVCacheWrapper(_workspace(q.device), "NHD")
        wrapper.plan(
            torch.tensor(rows, dtype=torch.int32),
            torch.tensor(blocks, dtype=torch.int32),
            upload(np.concatenate(tables), q.device, np.int32),
            torch.tensor([(span.end - 1) % size + 1 for span in spans], dtype=torch.int32),
            *(q.shape[1], keys.shape[2], q.shape[2], size),
            causal=True,
            sm_scale=scale,
            q_data_type=q.dtype,
            non_blocking=False,
        )
        return wrapper


@lru_cache(maxsize=2)  # a tower's layers alternate between windows and the whole image
def _starts(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return upload([0, *accumulate(lengths)], device, np.int32)


def attend_within(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float) -> Tensor:
    attend = importlib.import_module("flash_attn").flash_attn_varlen_func
    starts, longest = _starts(tuple(lengths), q.device), max(lengths)
    return attend(q, k, v, starts, starts, longest, longest, softmax_scale=scale)  # type: ignore[no-any-return]
