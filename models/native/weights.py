"""Reads a checkpoint's tensors by name, and places them on the device's kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from vlm.devices.kernels import Kernels
from vlm.devices.layers import Activation, Linear, Norm
from vlm.models.loading.checkpoint import Survey, TensorReader

Built = TypeVar("Built")


@dataclass(frozen=True)
class Projection:
    """A tower's linear layer. The norm before it, and the activation and residual after it, run in the same kernel."""

    kernels: Kernels
    linear: Linear
    size: int

    def __call__(
        self, x: Tensor, norm: Norm | None = None, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        self.kernels.work.operations += 2 * self.size * x.shape[:-1].numel()
        return self.kernels.project(self.linear, x, norm, activation, residual)


@dataclass(frozen=True)
class Weights:
    """The tensors whose names start with a prefix. `weights / "mlp"` goes one level down."""

    reader: TensorReader
    kernels: Kernels
    prefix: str = ""

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read(self, name: str, *shape: int, rows: range | None = None, columns: range | None = None) -> Tensor:
        """Reads a tensor as it is stored, on the host."""
        return self.reader.read(self.prefix + name, shape, rows, columns)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.kernels.place(self.read(name, *shape))

    def rms_norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), eps)

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), eps, self.tensor(f"{name}.bias", width))

    def linear(
        self, names: str | Sequence[str], outputs: int, *inputs: int, bias: bool = True, gated: bool = False
    ) -> Projection:
        """Reads a linear layer, or several of one shape that share their input, as one.

        A convolution whose stride is its kernel is a linear layer too, with several `inputs` axes. A gated layer is
        named by its gate and its up projection.
        """
        names = [names] if isinstance(names, str) else names
        weight = stacked([self.read(f"{name}.weight", outputs, *inputs) for name in names]).flatten(1)
        biases = stacked([self.read(f"{name}.bias", outputs) for name in names]) if bias else None
        return Projection(self.kernels, self.kernels.linear(weight, biases, gated), weight.numel())

    def preloaded(
        self, shapes: Mapping[str, Sequence[int]], bias: Tensor | None = None, gated: bool = False
    ) -> Linear | None:
        """Returns the decoder's matrix that these whole tensors make, if it was packed while torch was imported."""
        compacted = self.reader.preloaded({self.prefix + name: shape for name, shape in shapes.items()})
        return self.kernels.compacted_linear(compacted, bias, gated) if compacted else None


def stacked(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def survey(build: Callable[[Weights], Built]) -> tuple[Built, dict[str, Sequence[int]]]:
    """Builds a model's part on empty tensors. Returns it, and the shape of every tensor that it asked for."""
    reader = Survey()
    return build(Weights(reader, Kernels(torch.device("cpu"), torch.float32, grow_cache=True))), reader.shapes
