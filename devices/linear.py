"""Linear layers over torch tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.layers import Activation, Linear
from vlm.devices.matmul import Multiply, MultiplyScaled
from vlm.devices.scaled import ScaledRows, Scaling

_ALIGNMENT = 8


@dataclass(frozen=True, kw_only=True)
class TensorLinear:
    """A matmul, and then its activation as an operation of its own."""

    activated: Callable[[Tensor, Activation | None, bool], Tensor]
    gated: bool = False

    def __call__(self, x: Tensor, activation: Activation | None = None, plus: Tensor | None = None) -> Tensor:
        y = self.matmul(x)
        return self.activated(y if plus is None else y + plus, activation, self.gated)

    def matmul(self, x: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class PlainLinear(TensorLinear):
    """A linear layer on torch's own matmul."""

    weight: Tensor
    bias: Tensor | None = None

    @property
    def outputs(self) -> int:
        return len(self.weight) // (1 + self.gated)

    def rows(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.weight)

    def matmul(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class SplitTable(TensorLinear):
    """An embedding in strips of columns. Before torch 2.14, MPS reads zeros past a tensor's 2**31st element."""

    strips: tuple[Tensor, ...]

    @property
    def outputs(self) -> int:
        return len(self.strips[0])

    def rows(self, indices: Tensor) -> Tensor:
        return torch.cat([functional.embedding(indices, strip) for strip in self.strips], dim=-1)

    def matmul(self, x: Tensor) -> Tensor:
        parts = x.split([strip.shape[1] for strip in self.strips], dim=-1)
        return reduce(torch.add, map(functional.linear, parts, self.strips))


def with_padding(up: PlainLinear, down: PlainLinear) -> tuple[PlainLinear, PlainLinear]:
    """Returns the same MLP, with an inner width that is a multiple of 8."""
    if not (more := -up.outputs % _ALIGNMENT):
        return up, down

    def longer(rows: Tensor) -> Tensor:
        parts = rows.split(up.outputs)
        return torch.cat([piece for part in parts for piece in (part, part.new_zeros(more, *part.shape[1:]))])

    up = replace(up, weight=longer(up.weight), bias=None if up.bias is None else longer(up.bias))
    return up, replace(down, weight=functional.pad(down.weight, (0, more)))


@dataclass(frozen=True)
class QuantisedLinear(TensorLinear):
    """A linear layer whose weights stay in 8 or 4 bits."""

    multiply: Multiply
    bias: Tensor | None
    outputs: int

    def matmul(self, x: Tensor) -> Tensor:
        y = self.multiply(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias  # type: ignore[no-any-return]


@dataclass(frozen=True)
class ScaledLinear(TensorLinear):
    """A linear layer that rounds its inputs to its weights' 8-bit format, and multiplies in that."""

    scale_rows: Callable[[Tensor, Scaling, Activation | None, bool], ScaledRows]
    scaling: Scaling
    multiply: MultiplyScaled
    bias: Tensor | None
    outputs: int

    def matmul(self, x: Tensor, activation: Activation | None = None, gated: bool = False) -> Tensor:
        """An activation that is still due on x is applied in the pass that rounds it."""
        rows = self.scale_rows(x.reshape(-1, x.shape[-1]), self.scaling, activation, gated)
        y = self.multiply(rows).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias  # type: ignore[no-any-return]


@dataclass(frozen=True)
class JoinedLinear(TensorLinear):
    """Matrices that share their input, but are stored in different formats. If gated: the gate, then the rest."""

    parts: tuple[Linear, ...]

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts) // (1 + self.gated)

    def matmul(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=-1)
