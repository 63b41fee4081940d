"""Weight matrices packed for the compiled kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vlm.devices.compacted import Compacted
from vlm.devices.cpu import abi
from vlm.devices.cpu.compact import COMPACT_FORMAT, most_outliers, panel_bytes
from vlm.devices.cpu.library import Library
from vlm.devices.cpu.memory import Arena
from vlm.devices.cpu.panels import CODE_FORMATS, FORMATS, pack_codes, pack_floats, panel_halves
from vlm.devices.layers import Activation, Norm
from vlm.devices.quantised import Quantised, Weight

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
ACTIVATIONS = {
    None: abi.Activation(0, 0),
    "silu": abi.Activation(1, 0),
    "gelu": abi.Activation(1, 0, True),
    "quick_gelu": abi.Activation(1.702, 0),
    "gelu_tanh": abi.Activation(_GELU_SLOPE, _GELU_SLOPE * 0.044715),
}


def norm_struct(library: Library, norm: Norm | None) -> Any:
    if norm is None:
        return abi.Norm()
    return abi.Norm(library.address(norm.weight), None if norm.bias is None else library.address(norm.bias), norm.eps)


def rows_struct(library: Library, rows: Tensor | None) -> Any:
    return abi.Rows() if rows is None else abi.Rows(library.address(rows), rows.stride(0))


def struct_table(structs: Sequence[Any]) -> Tensor:
    return torch.frombuffer(bytearray(b"".join(map(bytes, structs))), dtype=torch.uint8)


class PackedStack:
    """Packed matrices of one shape, with the table through which the kernels find them."""

    def __init__(self, matrices: Sequence["PackedLinear"]) -> None:
        self._matrices, self.outputs = matrices, matrices[0].outputs
        self.table = struct_table([one.matrix for one in matrices])

    def __len__(self) -> int:
        return len(self._matrices)


class PackedLinear:
    """A weight matrix in the panels that the compiled kernels read."""

    rows_for_torch: float = math.inf  # from this many rows on, `multiply` is more than one call to the kernels

    def __init__(
        self,
        library: Library,
        arena: Arena,
        weight: Weight | Compacted,
        bias: Tensor | None,
        gated: bool,
        compacts: bool = False,
    ) -> None:
        self._library, self._compacts = library, compacts
        self.outputs, self._inputs = weight.shape[0] // (2 if gated else 1), weight.shape[1]
        self._bias = None if bias is None else torch.cat(panel_halves(bias[:, None], gated), dim=1).contiguous()
        bias_address = None if self._bias is None else library.address(self._bias)
        self.matrix = abi.Matrix(None, bias_address, self._inputs, self.outputs, COMPACT_FORMAT, gated)
        if isinstance(weight, Compacted):
            self._panels, self._compacted = torch.frombuffer(weight.panels, dtype=torch.uint8), weight
        elif isinstance(weight, Quantised):
            self._pack_codes(weight, arena)
        else:
            self._pack_floats(weight if weight.dtype in FORMATS else weight.float(), arena)
        self.matrix.panels, self.size = library.address(self._panels), self._panels.nbytes

    def __call__(
        self,
        x: Tensor,
        activation: Activation | None = None,
        plus: Tensor | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Returns activation(norm(x) @ weight.T + bias + plus), added in place to `residual` if there is one."""
        if x.shape[-1] != self._inputs or x.dtype != torch.float32:
            raise ValueError(f"expected float32 rows of {self._inputs}, got {x.dtype} {tuple(x.shape)}")
        x, shape, rows = x.contiguous(), (*x.shape[:-1], self.outputs), x.numel() // self._inputs
        if residual is not None and (residual.shape != shape or residual.dtype != torch.float32):
            raise ValueError(f"expected a float32 residual of {shape}, got {residual.dtype} {tuple(residual.shape)}")
        y = x.new_empty(shape) if residual is None else residual.contiguous()
        arguments = self.arguments(x, y, norm)
        arguments.activation, arguments.accumulate = ACTIVATIONS[activation], residual is not None
        if plus is not None:
            plus = plus.float().contiguous().view(rows, self.outputs * (1 + self.matrix.gated))
            arguments.plus = rows_struct(self._library, plus)
        self.multiply(arguments)
        return y

    def arguments(self, x: Tensor, y: Tensor, norm: Norm | None) -> Any:
        """Describes y = norm(x) @ weight.T + bias, for contiguous tensors."""
        address, norm_fields = self._library.address, norm_struct(self._library, norm)
        rows = abi.Rows(address(y), self.outputs)
        return abi.LinearArguments(self.matrix, norm_fields, x=address(x), y=rows, rows=x.numel() // self._inputs)

    def multiply(self, arguments: Any) -> None:
        self._library.call("linear", arguments)

    @property
    def is_compact(self) -> bool:
        return bool(self.matrix.format == COMPACT_FORMAT)

    @property
    def is_exact(self) -> bool:
        """Says whether it has its weights as they were given, and multiplies them in float32 with no bias."""
        is_float = self.is_compact or self.matrix.format in FORMATS.values()
        return is_float and not (self.matrix.narrows_rows or self.matrix.bias) and self.rows_for_torch == math.inf

    def rows(self, indices: Tensor) -> Tensor:
        """Reads the weights of these outputs back, unless they are in 4 bits."""
        address, indices = self._library.address, indices.long().contiguous()
        out = torch.empty(*indices.shape, self._inputs, dtype=torch.float32)
        self._library.call("rows", abi.RowsArguments(self.matrix, address(indices), address(out), indices.numel()))
        return out

    def _pack_floats(self, weight: Tensor, arena: Arena) -> None:
        if not (self._compacts and weight.dtype == torch.bfloat16 and self._compact(weight.contiguous(), arena)):
            self.matrix.format = FORMATS[weight.dtype]
            self._panels = pack_floats(weight, bool(self.matrix.gated), arena)

    def _pack_codes(self, weight: Quantised, arena: Arena) -> None:
        self._panels = pack_codes(weight, bool(self.matrix.gated), arena)
        self._describe(weight, CODE_FORMATS[weight.format])

    def _describe(self, weight: Quantised, format: int) -> None:
        matrix = self.matrix
        matrix.format, matrix.scale_format = format, FORMATS[weight.scales.dtype]
        matrix.group, matrix.has_zeros = weight.codes.shape[2], weight.zeros is not None
        if weight.order is not None:
            self._order = weight.order.int()
            matrix.order, matrix.inputs = self._library.address(self._order), len(self._order)
            matrix.width = self._inputs

    def _compact(self, weight: Tensor, arena: Arena) -> bool:
        """Packs the weights in 12 bits. Returns False if too many weights are far smaller than their neighbours."""
        address, capacity = self._library.address, most_outliers(*weight.shape)
        size = panel_bytes(len(weight), self._inputs, bool(self.matrix.gated))
        self._panels, used = arena.zeros(size, torch.uint8), torch.zeros(1, dtype=torch.int64)
        self._outliers = torch.empty(capacity, dtype=torch.int64)
        self.matrix.panels = address(self._panels)
        arguments = abi.CompactArguments(self.matrix, address(weight), address(self._outliers), capacity, address(used))
        self._library.call("compact", arguments)
        if int(used) > capacity:
            arena.give_back(self._panels)
        return int(used) <= capacity
