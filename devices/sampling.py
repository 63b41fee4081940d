"""Draws tokens from logits, and finds where top-p cuts off."""

from collections.abc import Callable

import torch
from torch import Tensor

from vlm.devices.transfer import is_free_to_read

# Takes float32 weights from 0 to 1, [rows, vocabulary], and the shares, [rows, 1]. Returns [rows, 1]: the largest
# weight such that it and all above it hold that share of their row.
CutOff = Callable[[Tensor, Tensor], Tensor]

_CANDIDATES = 512  # sorting a whole vocabulary can cost more than the model's step, and is seldom needed
_BINS = 1024


def draw(
    logits: Tensor, likeliest: Tensor, filters: Tensor, uniforms: Tensor, has_min_p: bool, most_top_k: int,
    cut_off: CutOff | None,
) -> Tensor:  # fmt: skip
    """Draws a token for each row whose temperature is not 0. The best logit of each must be 0. It changes `logits`."""
    (temperature, min_p, top_k, top_p), size = filters.split(1, dim=1), logits.shape[1]
    is_greedy = temperature == 0
    weights = logits.div_(temperature.masked_fill(is_greedy, 1)).exp_()
    # Ties with a cut-off stay.
    if has_min_p:
        weights.masked_fill_(weights < min_p, 0)
    if most_top_k > 0:
        best = weights.topk(most := min(size, most_top_k)).values
        last = best.gather(1, (top_k.clamp(1, most) - 1).long())
        weights.masked_fill_(weights < last.masked_fill_(top_k <= 0, 0), 0)
    if cut_off:
        is_whole = is_greedy | (top_p >= 1)
        weights.masked_fill_(weights < cut_off(weights, top_p.masked_fill(is_whole, 1)).masked_fill(is_whole, 0), 0)
    # Walking the vocabulary in its own order makes the token a function of this row and one uniform number.
    cumulative = weights.cumsum(-1)
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True).clamp_(max=size - 1)
    # A parallel sum can round upwards across a token of weight 0.
    return torch.where(((weights.gather(1, drawn) > 0) & ~is_greedy)[:, 0], drawn[:, 0], likeliest)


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
