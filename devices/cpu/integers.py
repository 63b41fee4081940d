"""The compiled kernels in integer arithmetic: w8a8 and int4. native/rounding.h says how both sides are rounded."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.cpu import abi
from vlm.devices.cpu.kernels import CompiledKernels
from vlm.devices.cpu.library import Library
from vlm.devices.cpu.linear import PackedLinear
from vlm.devices.cpu.memory import Arena
from vlm.devices.cpu.panels import FORMATS, INTEGER_FORMATS, pack_codes
from vlm.devices.cpu.weight_cache import WeightCache
from vlm.devices.layers import Linear
from vlm.devices.quantised import Quantised, Weight

# Inputs that share a scale. A decoder's activations have the larger outliers.
_TOWER_RUN, _DECODER_RUN = 64, 32
_LARGEST_SUM = 2**15 - 1  # of the products in half a run
_NARROWEST = 64  # a tower's smaller matrices, such as an adapter's, gain nothing from rounding


class IntegerLinear(PackedLinear):
    """A matrix of 8-bit or 4-bit codes, whose inputs are quantised to 8 bits."""

    def __init__(
        self, library: Library, arena: Arena, weight: Weight, bias: Tensor | None, gated: bool,
        bits: int = 8, run: int = _DECODER_RUN, cache: WeightCache | None = None,
    ) -> None:  # fmt: skip
        """A quantised weight keeps its codes, and must pass `in_whole_runs` first."""
        self._bits, self._run, self._cache = bits, run, cache
        super().__init__(library, arena, weight, bias, gated)

    def _pack_floats(self, weight: Tensor, arena: Arena) -> None:
        matrix, bits, weight = self.matrix, self._bits, weight.contiguous()
        matrix.format, matrix.scale_format = INTEGER_FORMATS[bits], FORMATS[torch.bfloat16]
        matrix.group = matrix.run = self._run
        matrix.is_rotated, matrix.has_zeros = True, bits == 4
        matrix.input_limit = 181 if bits == 8 else _LARGEST_SUM // 32  # 16 codes of 4 bits have a norm of up to 32
        panels = -(-self.outputs * (1 + matrix.gated) // abi.PANEL_COLUMNS)
        size = (
            panels * abi.PANEL_COLUMNS * -(-self._inputs // self._run) * (self._run * bits // 8 + 2 + 2 * (bits == 4))
        )

        def fill(target: Tensor) -> Tensor:
            matrix.panels = self._library.address(target)
            self._library.call(
                "round", abi.RoundArguments(matrix, self._library.address(weight), FORMATS[weight.dtype])
            )
            return target

        # Rounding to 8 bits is as quick as reading the result back.
        kept = self._cache and bits == 4 and self._cache.panels(weight, bool(matrix.gated), size, fill)
        self._panels = kept if isinstance(kept, Tensor) else fill(arena.zeros(size, torch.uint8))

    def _pack_codes(self, weight: Quantised, arena: Arena) -> None:
        bits = 4 if weight.format == "int4" else 8
        weight = replace(weight, zeros=weight.zero_points()) if bits == 4 else weight
        self._panels = pack_codes(weight, bool(self.matrix.gated), arena, for_integers=True)
        self._describe(weight, INTEGER_FORMATS[bits])
        halves = (rows.reshape(-1, _DECODER_RUN // 4, 2, 2).float() for rows in weight.codes.split(1024))
        norm = max(float(half.square().sum((1, 3)).max()) for half in halves) ** 0.5 if bits == 8 else 32
        self.matrix.run, self.matrix.input_limit = _DECODER_RUN, _LARGEST_SUM // max(1, norm)


def in_whole_runs(weight: Quantised) -> Quantised | None:
    """Returns the weight with groups that the integer kernels can take, or None."""
    _, groups, size = weight.codes.shape
    if weight.format == "float8" or (size % _DECODER_RUN and (groups > 1 or weight.order is not None)):
        return None
    return replace(weight, codes=functional.pad(weight.codes, (0, -size % _DECODER_RUN)))


class IntegerKernels(CompiledKernels):
    """Multiplies in 8-bit integers. `bits` is for the decoder's layers; a tower's layers are in 8 bits."""

    quantises_activations = True

    def __init__(
        self,
        library: Library,
        weight_dtype: torch.dtype | None = None,
        tower_attention: str | None = "integer",
        cache: WeightCache | None = None,
    ) -> None:
        """`tower_attention` is integer, bfloat16, or None for float32."""
        super().__init__(library, weight_dtype)
        self.bits, self.cache_dtype, self._cache = 8, torch.float16, cache
        self.tower_attention, self._probed = tower_attention, "integer_operations"

    @property
    def sensitive_bits(self) -> int:
        return 8

    @property
    def keeps_fragile(self) -> bool:
        return self.bits == 8

    @property
    def head_bits(self) -> int | None:
        return None if self.keeps_fragile else 8

    @property
    def precision(self) -> str:
        return "int4" if self.bits == 4 else "w8a8"

    @property
    def arithmetic(self) -> str:
        return "int8"

    def weight_bytes(self, stored: torch.dtype) -> float:
        return 1 + 2 / _DECODER_RUN

    def linear(
        self, weight: Weight, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> Linear:
        if min(weight.shape) < _NARROWEST:
            return super().linear(weight, bias, gated, bits)
        return self._integers(weight, bias, gated, 8, _TOWER_RUN)

    def end_linear(self, weight: Weight, bias: Tensor | None = None, gated: bool = False) -> Linear:
        return super().linear(weight, bias, gated)

    def decoder_linear(
        self, weight: Weight, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> PackedLinear:
        if isinstance(weight, Tensor) and not bits:
            return super().decoder_linear(weight, bias, gated)
        return self._integers(weight, bias, gated, bits or 8, _DECODER_RUN)

    def _integers(self, weight: Weight, bias: Tensor | None, gated: bool, bits: int, run: int) -> PackedLinear:
        if isinstance(weight, Quantised):
            if (whole := in_whole_runs(weight)) is None and weight.format == "int4":
                return self._packed(weight, bias, gated)
            # Rounding a second time adds little to 8 bits.
            weight, bits = whole or weight.weights(), 8
        placed_bias = None if bias is None else self.place(bias)
        weight = self._prepared(weight, None)
        return IntegerLinear(self._library, self._arena, weight, placed_bias, gated, bits, run, self._cache)
