"""Rotary cosines and sines. They come from transformers' own module, so every RoPE scaling is the reference's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm.devices.kernels import Kernels
from vlm.devices.transfer import upload
from vlm.models.prepared import Array

_FIRST_POSITIONS = 1024


class Angles:
    """A table spares each step the module's twenty small operations."""

    def __init__(self, empty: Any, kernels: Kernels) -> None:
        self._module, self._device = type(empty)(empty.config).to(kernels.device), kernels.device
        self._like = torch.empty(0, dtype=kernels.dtype).to(kernels.device)
        self._is_fixed = self._module.rope_type not in ("dynamic", "longrope")  # those follow the longest position
        self._table: tuple[Tensor, ...] = ()

    def __call__(self, positions: Array) -> tuple[Tensor, ...]:
        """Each is [tokens, head size], for positions of [1, tokens], or [3, 1, tokens] under M-RoPE."""
        first = positions.reshape(-1, positions.shape[-1])[0]
        if not self._is_fixed or (positions.ndim == 3 and (positions != first).any()):
            return self._compute(positions)
        last = int(first.max())
        if not self._table or last >= self._table[0].shape[0]:
            length = max(_FIRST_POSITIONS, 1 << last.bit_length())
            self._table = self._compute(np.tile(np.arange(length), (*positions.shape[:-1], 1)))
        rows = upload(first, self._device)
        return tuple(table.index_select(0, rows) for table in self._table)

    def _compute(self, positions: Array) -> tuple[Tensor, ...]:
        return tuple(angles[0] for angles in self._module(self._like, upload(positions, self._device)))
