"""The kernel seam, over torch tensors on any device. The CPU's compiled kernels override it whole."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vlm.core.errors import summary
from vlm.devices.layers import Activation, DecoderLayer, Heads, Linear, Norm, PoolShape
from vlm.devices.operations import Operations
from vlm.devices.stack import LayerStack, Reduce, TensorStack

logger = logging.getLogger(__name__)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@dataclass(frozen=True)
class PlainLinear:
    weight: Tensor
    bias: Tensor | None
    swiglu: Callable[[Tensor], Tensor] | None  # if it is gated

    def __call__(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        y = functional.linear(x, self.weight, self.bias)
        if self.swiglu and activation == "silu":
            return self.swiglu(y)
        y, up = y.chunk(2, dim=-1) if self.swiglu else (y, None)
        y = _ACTIVATIONS[activation](y) if activation else y
        return y if up is None else y * up

    def rows(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.weight)


class Kernels:
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        grow_cache: bool,
        weight_dtype: torch.dtype | None = None,
        few_shapes: bool = False,
    ) -> None:
        self.device = device
        self.dtype = dtype  # of activations
        self.name = "reference"
        self.operations, self.operation_names = Operations(), dict[str, str]()
        self._grow_cache, self._few_shapes = grow_cache, few_shapes
        self._weight_dtype = weight_dtype  # weights are rounded to this first

    @property
    def precision(self) -> str:
        return str(self._weight_dtype or self.dtype).removeprefix("torch.")

    def place(self, weight: Tensor) -> Tensor:
        return self._rounded(weight).to(dtype=self.dtype).contiguous().to(self.device)

    def weight_bytes(self, stored: torch.dtype) -> int:
        """What one weight of a matrix takes in memory, given its type in the checkpoint."""
        return self.dtype.itemsize

    def linear(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Linear:
        """A gated weight is the gate's rows, then the up projection's."""
        placed_bias = None if bias is None else self.place(bias)
        return PlainLinear(self.place(weight), placed_bias, self.operations.swiglu if gated else None)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.operations.norm(x, None, norm)[0]

    def vision_attention(self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float) -> Tensor:
        return self.operations.vision_attention(q, k, v, lengths, scale)

    def block_bytes(self, layers: int, heads: Heads, block_size: int) -> int:
        return layers * 2 * block_size * heads.kv * heads.size * self.dtype.itemsize

    def layer_stack(
        self, layers: Sequence[DecoderLayer], heads: Heads, pool: PoolShape, reduce: Reduce | None = None
    ) -> LayerStack:
        """With `reduce`, the layers are one rank's share, and their attention and MLP outputs are partial sums."""
        stack = TensorStack(layers, heads, pool, self.operations, reduce, self._grow_cache, self._few_shapes)
        try:
            stack.record_graphs()
        except Exception as error:
            logger.warning("Decode steps run without graphs, which could not be recorded: %s.", summary(error))
            self.name = self.name.removesuffix(" + graphs")
        return stack

    def _rounded(self, weight: Tensor) -> Tensor:
        return weight.to(self._weight_dtype) if self._weight_dtype else weight
