"""The operations that an accelerator may replace one by one, each with its reference in plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vlm.core.plan import Span
from vlm.devices.delta_rule import ChunkedRecurrence, Recurrence
from vlm.devices.layers import Activation, Norm
from vlm.devices.paged import Attention, PlainAttention, write_kv
from vlm.devices.products import GroupedProduct, Multiply, TiledProduct, expand_each_time
from vlm.devices.quantised import Quantised
from vlm.devices.top_p import CutOff, by_sorting

# Runs its first function to warm up, and records the second's device work. The result replays that for a step's spans.
Recorder = Callable[[Callable[[], None], Callable[[], None]], Callable[[Sequence[Span]], None]]
# For each operation, the versions to try before the reference: (name, implementation), fastest first.
Candidates = dict[str, list[tuple[str, Any]]]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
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


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate) * up


def attend_within(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float) -> Tensor:
    """Attends within each image or window. q, k and v are [tokens, heads, size], packed."""
    outputs, start = [], 0
    for length, run in groupby(lengths):
        end = start + length * len(list(run))
        queries, keys, values = (
            x[start:end].unflatten(0, (-1, length)).transpose(1, 2).contiguous() for x in (q, k, v)
        )
        attended = functional.scaled_dot_product_attention(queries, keys, values, scale=scale)
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
        start = end
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


@dataclass(frozen=True)
class Operations:
    """One function for each operation. A device replaces those that it has faster versions of."""

    norm: Callable[[Tensor, Tensor | None, Norm], tuple[Tensor, Tensor]] = add_and_norm
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor] = rotate
    swiglu: Callable[[Tensor], Tensor] = swiglu
    kv_write: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None] = write_kv
    attention: type[Attention] = PlainAttention
    vision_attention: Callable[[Tensor, Tensor, Tensor, Sequence[int], float], Tensor] = attend_within
    quantised_linear: Callable[[Quantised, torch.dtype, torch.device], Multiply] = expand_each_time
    grouped_product: type[GroupedProduct] = TiledProduct
    delta_rule: type[Recurrence] = ChunkedRecurrence
    top_p: CutOff = by_sorting
    graphs: Recorder | None = None

    def activated(self, y: Tensor, activation: Activation | None, gated: bool) -> Tensor:
        """Applies the activation: if gated, to the first half of y, which the second then multiplies."""
        if gated and activation == "silu":
            return self.swiglu(y)
        y, up = y.chunk(2, dim=-1) if gated else (y, None)
        y = _ACTIVATIONS[activation](y) if activation else y
        return y if up is None else y * up
