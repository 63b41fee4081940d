"""Reads a checkpoint's tensors by name, and places them on the device's kernels."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.kernels import Kernels
from vlm.devices.layers import Activation, Adapted, Linear, Matrix, Norm, Stacked, Table
from vlm.devices.quantised import Weight, joined
from vlm.models.loading.adapters import Adapter
from vlm.models.loading.checkpoint import Rows, ShapeTrace, TensorReader
from vlm.models.loading.parallel import Start, at_once
from vlm.models.loading.unpacking import picked

Built = TypeVar("Built")
_IN_LAYER = re.compile(r"\.(layers?|blocks)\.\d+\.")


@dataclass(frozen=True)
class Piece:
    """A stored linear layer's part in a stacked matrix: all its rows, or some in any order."""

    name: str
    outputs: int
    rows: Rows = None
    bias: bool = False


@dataclass(frozen=True)
class Projection:
    """A tower's linear layer. The norm before it, and the activation and residual after it, run in the same kernel."""

    kernels: Kernels
    linear: Linear
    size: int
    low_rank: tuple[Linear, Linear] | None = None  # an adapter's change

    def __call__(
        self, x: Tensor, norm: Norm | None = None, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        self.kernels.work.operations += 2 * self.size * x.shape[:-1].numel()
        change = self.low_rank[1](self.kernels.project(self.low_rank[0], x, norm)) if self.low_rank else None
        return self.kernels.project(self.linear, x, norm, activation, residual, change)


@dataclass(frozen=True)
class Weights:
    """The tensors whose names start with a prefix. `weights / "mlp"` goes one level down.

    The decoder's matrices serve all the `adapters` at once. Any other part is built once for each `adapter` that
    changes it, and those copies share whatever they leave alone.
    """

    reader: TensorReader
    kernels: Kernels
    adapters: Sequence[Adapter] = ()
    adapter: Adapter | None = None
    prefix: str = ""
    start: Start = at_once
    _placed: dict[Hashable, Any] = field(default_factory=dict)

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read(self, name: str, *shape: int, rows: Rows = None) -> Tensor:
        """Reads a tensor as it is stored, on the host."""
        replacement = self.adapter.replacement(self.prefix + name) if self.adapter else None
        return self.reader.read(self.prefix + name, shape, rows) if replacement is None else picked(replacement, rows)

    def tensor(self, name: str, *shape: int, rows: Rows = None) -> Tensor:
        return self._shared(
            [name], lambda: self.kernels.place(self.read(name, *shape, rows=rows)), rows and tuple(rows)
        )

    def rms_norm(self, name: str, width: int, eps: float, rows: Rows = None, offset: int = 0) -> Norm:
        """Some families store the weight less an `offset` of 1."""
        weight = self.tensor(f"{name}.weight", width, rows=rows)
        return Norm(weight + offset if offset else weight, eps)

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), eps, self.tensor(f"{name}.bias", width))

    def plain_norm(self, width: int, eps: float) -> Norm:
        """Returns an RMS norm that has no weight."""
        return Norm(self.kernels.place(torch.ones(width)), eps)

    def linear(
        self, names: str | Sequence[str], outputs: int, *inputs: int, bias: bool = True, gated: bool = False,
        rows: Rows = None,
    ) -> Projection:  # fmt: skip
        """Reads a tower's linear layer, or several of one shape that share their input, as one.

        A convolution whose stride is its kernel is a linear layer too, with several `inputs` axes. A gated layer is
        named by its gate and its up projection.
        """
        pieces = [Piece(name, outputs, rows, bias) for name in ([names] if isinstance(names, str) else names)]
        stored = [f"{piece.name}.{ending}" for piece in pieces for ending in ("weight", "bias")]
        place = self.kernels.linear if _IN_LAYER.search(self.prefix) else self.kernels.end_linear
        linear = self._shared(stored, lambda: self._stack(pieces, inputs, None, gated, place))
        factors = self._factors(self.adapter, pieces, None) if self.adapter else None
        low_rank = (self.kernels.linear(factors[0]), self.kernels.linear(factors[1])) if factors else None
        return Projection(self.kernels, linear, len(pieces) * torch.Size((outputs, *inputs)).numel(), low_rank)

    def matrix(
        self,
        pieces: Sequence[Piece],
        inputs: int,
        columns: range | None = None,
        gated: bool = False,
        rounds: bool = True,
        is_sensitive: bool = False,
        is_fragile: Callable[[Tensor], bool] | None = None,
    ) -> Matrix:
        """Reads a decoder's matrix, or those `columns` of it.

        Unless it `rounds`, --quantization leaves it alone. A sensitive one may keep more bits than the others, and
        a fragile one all of its own.
        """
        kernels = self.kernels
        bits = kernels.sensitive_bits if is_sensitive else kernels.bits
        is_whole = columns in (None, range(inputs)) and all(p.rows in (None, range(p.outputs)) for p in pieces)
        shapes = {f"{self.prefix}{piece.name}.weight": (piece.outputs, inputs) for piece in pieces}
        compacted = self.reader.preloaded(shapes) if is_whole else None

        def place(weight: Weight, bias: Tensor | None, gated: bool) -> Linear:
            is_kept = kernels.keeps_fragile and is_fragile and isinstance(weight, Tensor) and is_fragile(weight)
            return kernels.decoder_linear(weight, bias, gated, bits if rounds and not is_kept else None)

        base: Linear | None = kernels.compacted_linear(compacted, self._bias(pieces), gated) if compacted else None
        base = base or self._stack(pieces, [inputs], columns, gated, place)
        changes = [self._factors(adapter, pieces, columns) for adapter in self.adapters]
        if not (given := [change for change in changes if change]):
            return base
        rank, none = max(len(down) for down, _ in given), (given[0][0][:0], given[0][1][:, :0])
        downs, ups = zip(none, *(change or none for change in changes), strict=True)
        down = kernels.stacked([functional.pad(down, (0, 0, 0, rank - len(down)))] for down in downs)
        return Adapted(base, down, kernels.stacked([functional.pad(up, (0, rank - up.shape[1]))] for up in ups))

    def experts(self, count: int, inner: int, width: int, own: range) -> tuple[Stacked, Stacked]:
        """Reads the experts' gate and up projections, and their down ones. `own` is a part of the inner width."""
        module, shape, kernels = self.prefix.removesuffix("."), (count, inner, width), self.kernels
        gate_up = kernels.stacked(self.reader.experts(module, shape, own, is_down=False), True, kernels.bits)
        return gate_up, kernels.stacked(self.reader.experts(module, shape, own, is_down=True), False, kernels.bits)

    def table(self, module: str, shape: tuple[int, int], stored_as: str | None = None) -> Table:
        """Reads an embedding or an output layer, with any adapter merged in. Tied ones share a stored tensor."""
        name, adapter = f"{stored_as or module}.weight", self.adapter
        if adapter and adapter.touches([f"{module}.weight"]):
            return self.kernels.table(adapter.merged(module, self.reader.read(name, shape)))
        if name not in self._placed:
            compacted = self.reader.preloaded({name: shape})
            ready = self.kernels.compacted_linear(compacted, None, False) if compacted else None
            self._placed[name] = ready or self.kernels.table(self.reader.read(name, shape))
        return self._placed[name]  # type: ignore[no-any-return]

    def _shared(self, names: Sequence[str], make: Callable[[], Built], variant: Hashable = None) -> Built:
        key = (*(self.prefix + name for name in names), variant)
        if self.adapter and self.adapter.replaces(self.prefix + name for name in names):
            return make()
        if key not in self._placed:
            self._placed[key] = make()
        return self._placed[key]  # type: ignore[no-any-return]

    def _stack(
        self, pieces: Sequence[Piece], inputs: Sequence[int], columns: range | None, gated: bool,
        place: Callable[[Weight, Tensor | None, bool], Linear],
    ) -> Linear:  # fmt: skip
        parts: list[Weight] = []
        for piece in pieces:
            module, shape = self.prefix + piece.name, (piece.outputs, *inputs)
            if self.adapter and self.adapter.replaces([f"{module}.weight"]):
                parts.append(self.read(f"{piece.name}.weight", *shape, rows=piece.rows).flatten(1))
            else:
                parts.append(self.reader.matrix(module, shape, piece.rows, columns))
        if (weight := joined(parts)) is not None:
            return place(weight, self._bias(pieces), gated)
        each = [place(part, self._bias([piece]), False) for part, piece in zip(parts, pieces, strict=True)]
        return self.kernels.joined_linear(each, gated)

    def _bias(self, pieces: Sequence[Piece]) -> Tensor | None:
        biases = [self.read(f"{piece.name}.bias", piece.outputs, rows=piece.rows) for piece in pieces if piece.bias]
        return torch.cat(biases) if biases else None

    def _factors(
        self, adapter: Adapter, pieces: Sequence[Piece], columns: range | None
    ) -> tuple[Tensor, Tensor] | None:
        """Returns the adapter's change to the stacked pieces, as `down` and `up`."""
        downs, ups = [], []
        for piece in pieces:
            if factors := adapter.factors(self.prefix + piece.name):
                downs.append(picked(factors[0].T, columns).T)
            ups.append(picked(factors[1] if factors else torch.zeros(piece.outputs, 0), piece.rows))
        return (torch.cat(downs), torch.block_diag(*ups)) if downs else None


def trace_shapes(build: Callable[[Weights], Built]) -> tuple[Built, ShapeTrace]:
    """Builds a model's part on empty tensors. Returns it, and what it asked for."""
    reader = ShapeTrace()
    return build(Weights(reader, Kernels(torch.device("cpu"), torch.float32, grow_cache=True))), reader
