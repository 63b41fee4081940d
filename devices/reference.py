"""The element-wise operations and a tower's attention in plain torch, against which a device's own are checked."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.layers import Activation, Norm

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def add_and_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Returns the RMS norm of x + residual, and that sum."""
    x = x if residual is None else x + residual
    wide = x.float()
    return norm.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)).to(x.dtype), x


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary embedding. x is [tokens, heads, size], and cos and sin are [tokens, size]."""
    first, second = x.chunk(2, dim=-1)
    return x * cos[:, None] + torch.cat((-second, first), dim=-1) * sin[:, None]


def activated(y: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    """Applies the activation: if gated, to the first half of y, which the second then multiplies."""
    y, up = y.chunk(2, dim=-1) if gated else (y, None)
    y = ACTIVATIONS[activation](y) if activation else y
    return y if up is None else y * up


def swiglu(x: Tensor) -> Tensor:
    return activated(x, "silu", gated=True)


def route(logits: Tensor, chosen: int, normalises: bool, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the float32 weights of each token's best experts, and which they are. Both are [tokens, chosen]."""
    weights, picks = logits.softmax(-1, dtype=torch.float32).topk(chosen)
    if normalises:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights if scales is None else weights * scales[picks], picks


def sum_experts(results: Tensor, weights: Tensor) -> Tensor:
    """Adds up each token's results, [tokens, chosen, width], by their weights."""
    return (weights.to(results.dtype)[:, None] @ results)[:, 0]


class PackedAttention:
    """Attention both ways within each image or window. Making it uploads the metadata, and layers then call it."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = lengths

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """q, k, v and the result are [tokens, heads, size], packed."""
        outputs, start = [], 0
        for length, run in groupby(self.lengths):
            end = start + length * len(list(run))
            queries, keys, values = (
                x[start:end].unflatten(0, (-1, length)).transpose(1, 2).contiguous() for x in (q, k, v)
            )
            attended = functional.scaled_dot_product_attention(queries, keys, values, scale=scale)
            outputs.append(attended.transpose(1, 2).flatten(0, 1))
            start = end
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
