"""The kernel seam, and its reference: plain torch, on any device. A device overrides what it can do faster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vlm.core.plan import Span
from vlm.devices.layers import Activation, DecoderLayer, Heads, Linear, Norm
from vlm.devices.paged import PagedCache

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}

# Runs every layer on (hidden [tokens, width], cos and sin [tokens, head size], spans). It owns the KV cache, and
# may overwrite `hidden`.
LayerStack = Callable[[Tensor, Tensor, Tensor, Sequence[Span]], Tensor]


@dataclass(frozen=True)
class PlainLinear:
    weight: Tensor
    bias: Tensor | None
    gated: bool

    def __call__(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        y = functional.linear(x, self.weight, self.bias)
        y, up = y.chunk(2, dim=-1) if self.gated else (y, None)
        y = _ACTIVATIONS[activation](y) if activation else y
        return y if up is None else y * up

    def rows(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.weight)


class Kernels:
    name = "reference"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, grow_cache: bool, weight_dtype: torch.dtype | None = None
    ) -> None:
        self.device = device
        self.dtype = dtype  # of activations
        self._grow_cache = grow_cache
        self._weight_dtype = weight_dtype  # weights are rounded to this first

    def place(self, weight: Tensor) -> Tensor:
        return self._rounded(weight).to(dtype=self.dtype).to(self.device)

    def weight_bytes(self, stored: torch.dtype) -> int:
        """What one weight of a matrix takes in memory, given its type in the checkpoint."""
        return self.dtype.itemsize

    def linear(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Linear:
        """A gated weight is the gate's rows, then the up projection's."""
        return PlainLinear(self.place(weight), None if bias is None else self.place(bias), gated)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        wide = x.float()
        return norm.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)).to(x.dtype)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat((-second, first), dim=-1) * sin[:, None]

    def vision_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Every token sees every token of its own image. All are [images, tokens, heads, head size]."""
        q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)

    def block_bytes(self, layers: int, heads: Heads, block_size: int) -> int:
        return layers * 2 * block_size * heads.kv * heads.size * self.dtype.itemsize

    def layer_stack(self, layers: Sequence[DecoderLayer], heads: Heads, blocks: int, block_size: int) -> LayerStack:
        cache = PagedCache(len(layers), heads, blocks, block_size, self.dtype, self.device, self._grow_cache)
        return partial(self._run_layers, layers, heads, cache)

    def _run_layers(
        self,
        layers: Sequence[DecoderLayer],
        heads: Heads,
        cache: PagedCache,
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
        spans: Sequence[Span],
    ) -> Tensor:
        step = cache.prepare(spans)
        for index, layer in enumerate(layers):
            qkv = layer.qkv(self.rms_norm(hidden, layer.attention_norm)).unflatten(-1, (-1, heads.size))
            q, k, v = qkv.split([heads.query, heads.kv, heads.kv], dim=1)
            if layer.q_norm and layer.k_norm:
                q, k = self.rms_norm(q, layer.q_norm), self.rms_norm(k, layer.k_norm)
            cache.write(index, self.rotary(k, cos, sin), v, step)
            hidden = hidden + layer.out(cache.attend(index, self.rotary(q, cos, sin), step, layer.window).flatten(1))
            hidden = hidden + layer.down(layer.gate_up(self.rms_norm(hidden, layer.mlp_norm), "silu"))
        return hidden

    def _rounded(self, weight: Tensor) -> Tensor:
        return weight.to(self._weight_dtype) if self._weight_dtype else weight
