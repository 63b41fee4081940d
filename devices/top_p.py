"""Finds where top-p cuts off: the largest weight such that it and all above it hold a given share of their row."""

from collections.abc import Callable

import torch
from torch import Tensor

from vlm.devices.transfer import is_free_to_read

# Takes float32 weights from 0 to 1, [rows, vocabulary], and the shares, [rows, 1]. Returns [rows, 1].
CutOff = Callable[[Tensor, Tensor], Tensor]

_CANDIDATES = 512  # sorting a whole vocabulary can cost more than the model's step, and is seldom needed
_BINS = 1024


def by_sorting(weights: Tensor, shares: Tensor) -> Tensor:
    """Sorts the best few weights, and all if those were not enough. On a device, finding that out would be a wait."""
    size, wanted = weights.shape[1], shares * weights.cumsum(-1)[:, -1:]
    for candidates in (min(size, _CANDIDATES), size) if is_free_to_read(weights) else (size,):
        best = weights.topk(candidates).values
        is_short = best.cumsum(-1) < wanted
        if candidates == size or not (is_short[:, -1:] & (shares < 1)).any():
            break
    return best.gather(1, is_short.sum(-1, keepdim=True).clamp(max=candidates - 1))


def by_histograms(weights: Tensor, shares: Tensor) -> Tensor:
    """Settles the cut-off ten bits at a time. Floats up to 1 have 30 bits, and are in the order of those bits."""
    bits, wanted = weights.view(torch.int32), shares * weights.sum(-1, keepdim=True)
    found = torch.zeros_like(bits[:, :1])
    for step in (_BINS**2, _BINS, 1):
        # The first bin takes all that is below the range, and the last all that is above.
        bins = ((bits - found) // step).clamp_(0, _BINS - 1).long()
        mass = weights.new_zeros(len(weights), _BINS).scatter_add_(1, bins, weights)
        is_enough = mass[:, 1:].flip(1).cumsum(1) >= wanted
        found = found.add(is_enough.sum(1, keepdim=True, dtype=torch.int32), alpha=step)
    return found.view(torch.float32)
