"""Runs a native tower on a step's images, as a graph where the device can record one."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch

from vlm.devices.graphs import MOST_TOKENS, Graphs, LastingRows, padded_size
from vlm.devices.kernels import Kernels
from vlm.devices.transfer import StagingBuffer
from vlm.models.model import Features
from vlm.models.native.vit import Tower
from vlm.models.prepared import EncoderInput

_RECORDED_PIXEL_BYTES = 2**25  # more than most towers take for a recorded pass. Growing would outdate the graphs


class TowerRunner:
    """Encodes inputs in one pass for each adapter, whichever requests they belong to."""

    def __init__(self, tower: Callable[[int], Tower], kernels: Kernels, dtype: torch.dtype) -> None:
        """`tower` gives an adapter's, which computes on `kernels`. `dtype` is the decoder's."""
        self._tower, self._work, self._dtype = tower, kernels.work, dtype
        self._staging, self._results = StagingBuffer(kernels.device), LastingRows()
        self._recorded_staging = StagingBuffer(kernels.device, _RECORDED_PIXEL_BYTES)
        recorder = kernels.tower_graphs
        self._graphs = Graphs(recorder, self._recorded_staging, "The vision tower runs") if recorder else None
        self._operations: dict[Hashable, int] = {}  # of each recorded pass, whose replays count none themselves

    def __call__(self, inputs: Sequence[EncoderInput]) -> list[Features]:
        features: dict[EncoderInput, Features] = {}
        for adapter in {one.adapter for one in inputs}:
            own = [one for one in inputs if one.adapter == adapter]
            features.update(zip(own, self._each(self._encode(adapter, own), own), strict=True))
        return [features[one] for one in inputs]

    def _encode(self, adapter: int, inputs: Sequence[EncoderInput]) -> Features:
        tower, graphs = self._tower(adapter), self._graphs
        padded = [*inputs, *_padding(inputs)] if graphs and graphs.recorder and _tokens(inputs) <= MOST_TOKENS else ()
        if not (0 < (tokens := _tokens(padded)) <= MOST_TOKENS and graphs):
            with self._staging:
                encode = tower.prepare(inputs)
            return _checked(encode(), _tokens(inputs))
        with self._recorded_staging:
            encode = tower.prepare(padded)
        key = graphs.key(adapter)

        def work() -> None:
            before = self._work.operations
            for name, rows in _checked(encode(), tokens).items():
                self._results.room_for(name, rows)[: len(rows)].copy_(rows)
            self._operations[key], self._work.operations = self._work.operations - before, before

        graphs.run(adapter, work)
        self._work.operations += self._operations.get(key, 0) * _tokens(inputs) // tokens
        return self._results

    def _each(self, features: Features, inputs: Sequence[EncoderInput]) -> list[Features]:
        """Copies out each input's rows, so that the cache can free them on their own."""
        tokens, each = [one.tokens for one in inputs], [Features() for _ in inputs]
        for name, rows in features.items():
            parts = rows[: sum(tokens)].to(self._dtype if rows.is_floating_point() else rows.dtype).split(tokens)
            for own, part in zip(each, parts, strict=True):
                own[name] = part.new_empty(part.shape)
            torch._foreach_copy_([own[name] for own in each], parts)  # in one launch
        return each


def _tokens(inputs: Sequence[EncoderInput]) -> int:
    return sum(one.tokens for one in inputs)


def _checked(features: Features, tokens: int) -> Features:
    for rows in features.values():
        if len(rows) not in (tokens, padded_size(tokens)):
            raise ValueError(f"the vision tower gave {len(rows)} rows where the processor placed {tokens}")
    return features


def _padding(inputs: Sequence[EncoderInput]) -> list[EncoderInput]:
    """Returns black images that bring grids up to one of a few sizes. Tiles have few sizes as they are.

    Each is one row of tokens, and no wider than a real image, so that the tower has positions for it.
    """
    first = inputs[0]
    if not first.grid:
        return []
    total, widest = sum(math.prod(one.grid or ()) for one in inputs), max(one.grid[2] for one in inputs if one.grid)
    more, side = padded_size(total) - total, first.arrays["pixels"].shape[1] // first.grid[1]
    widths = (min(widest, more - start) for start in range(0, more, widest))
    black = ((width, np.zeros((1, side, side * width, 3), np.uint8)) for width in widths)
    return [replace(first, arrays=first.arrays | {"pixels": pixels}, tokens=n, grid=(1, 1, n)) for n, pixels in black]
