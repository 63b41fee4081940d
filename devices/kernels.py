"""The kernel seam, over torch tensors on any device. The CPU's compiled kernels override it whole."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vlm.core.errors import summary
from vlm.devices.ceilings import Ceilings, by_torch
from vlm.devices.compacted import Compacted
from vlm.devices.layers import Activation, DecoderLayer, Heads, Linear, Norm, PoolShape, Rotation, Shapes
from vlm.devices.operations import Operations
from vlm.devices.quantised import GROUP, Multiply, quantise
from vlm.devices.stack import LayerStack, Reduce, TensorStack

logger = logging.getLogger(__name__)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def _activated(y: Tensor, activation: Activation | None, swiglu: Callable[[Tensor], Tensor] | None) -> Tensor:
    """`swiglu` is given if the matrix is gated."""
    if swiglu and activation == "silu":
        return swiglu(y)
    y, up = y.chunk(2, dim=-1) if swiglu else (y, None)
    y = _ACTIVATIONS[activation](y) if activation else y
    return y if up is None else y * up


@dataclass(frozen=True)
class PlainLinear:
    """A linear layer on torch's own product."""

    weight: Tensor
    bias: Tensor | None
    swiglu: Callable[[Tensor], Tensor] | None

    def __call__(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        return _activated(functional.linear(x, self.weight, self.bias), activation, self.swiglu)

    def rows(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.weight)


@dataclass(frozen=True)
class _QuantisedLinear:
    multiply: Multiply
    bias: Tensor | None
    swiglu: Callable[[Tensor], Tensor] | None

    def __call__(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        y = self.multiply(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])
        return _activated(y if self.bias is None else y + self.bias, activation, self.swiglu)

    def rows(self, indices: Tensor) -> Tensor:
        raise NotImplementedError("an embedding is not quantised")


@dataclass
class Work:
    """What a model has asked of the hardware so far, by its own count."""

    operations: int = 0
    bytes_read: int = 0


class Kernels:
    """Places weights on a device, and computes with them in the best way that the device has."""

    packs_weights = False  # whether its `linear` is better than torch's own
    is_batch_invariant = False  # whether a row's result is the same to the bit in any batch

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
        self.weight_dtype = weight_dtype  # weights are rounded to this first
        self.bits: int | None = None  # of the language model's matrices, if they are quantised
        self.name, self.work = "reference", Work()
        self.operations, self.operation_names = Operations(), dict[str, str]()
        self.checked: Shapes | None = None  # what the operations were tried on, if they had to be
        self.grows_cache, self._few_shapes = grow_cache, few_shapes

    @property
    def head_bits(self) -> int | None:
        """The output layer suffers most from rounding."""
        return self.bits and 8

    @property
    def checked_block_size(self) -> int:
        return self.checked.block_size if self.checked else 4

    def is_checked_for(self, heads: Heads, has_window: bool) -> bool:
        return self.checked is None or (self.checked.heads == heads and self.checked.has_windows >= has_window)

    @property
    def precision(self) -> str:
        return f"int{self.bits}" if self.bits else str(self.weight_dtype or self.dtype).removeprefix("torch.")

    def place(self, weight: Tensor) -> Tensor:
        return self._rounded(weight).to(dtype=self.dtype).contiguous().to(self.device)

    def weight_bytes(self, stored: torch.dtype) -> int:
        """Returns what one weight of a matrix takes in memory, given its type in the checkpoint."""
        return self.dtype.itemsize

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> Linear:
        """Places a linear layer on the device. A gated weight is the gate's rows, then the up projection's."""
        placed_bias = None if bias is None else self.place(bias)
        swiglu = self.operations.swiglu if gated else None
        if not bits:
            return PlainLinear(self.place(weight), placed_bias, swiglu)
        rounded = quantise(weight, bits, weight.shape[1] if bits == 8 else GROUP)
        return _QuantisedLinear(self.operations.quantised_linear(rounded, self.dtype, self.device), placed_bias, swiglu)

    def decoder_linear(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> Linear:
        """Places a matrix that is read whole for every new token, so that its size counts more than its arithmetic."""
        return self.linear(weight, bias, gated, bits)

    def compacted_linear(self, weight: Compacted, bias: Tensor | None, gated: bool) -> Linear | None:
        """Adopts a matrix that was packed ahead, if `decoder_linear` would have made just that."""
        return None

    def decoder_weight_bytes(self, stored: torch.dtype) -> float:
        return self.weight_bytes(stored)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is None:
            return self.operations.norm(x, None, norm)[0]
        return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)

    def project(
        self,
        linear: Linear,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Returns residual + activation(linear(norm(x))). It may overwrite `residual`."""
        y = linear(self.norm(x, norm) if norm else x, activation)
        return y if residual is None else residual + y

    def vision_attention(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float, rotation: Rotation | None = None
    ) -> Tensor:
        """Attends both ways within each run of `lengths` tokens. With a rotation, it may overwrite q and k."""
        if rotation:
            q, k = (self.operations.rotary(x, *rotation) for x in (q, k))
        return self.operations.vision_attention(q, k, v, lengths, scale)

    def block_bytes(self, heads: Heads, block_size: int) -> int:
        """Returns the size of one layer's keys and values for one block."""
        return 2 * block_size * heads.kv * heads.size * self.dtype.itemsize

    def layer_stack(
        self, layers: Sequence[DecoderLayer], heads: Heads, pool: PoolShape, reduce: Reduce | None = None
    ) -> LayerStack:
        """Builds the decoder's layers and KV cache. With `reduce`, they are one rank's share, and give partial sums."""
        stack = TensorStack(layers, heads, pool, self.operations, reduce, self.grows_cache, self._few_shapes)
        try:
            stack.record_graphs()
        except Exception as error:
            logger.warning("Decode steps run without graphs, which could not be recorded: %s.", summary(error))
            self.name = self.name.removesuffix(" + graphs")
        return stack

    def ceilings(self) -> Ceilings:
        return by_torch(self.device, self.dtype)

    def _rounded(self, weight: Tensor) -> Tensor:
        return weight.to(self.weight_dtype) if self.weight_dtype else weight
