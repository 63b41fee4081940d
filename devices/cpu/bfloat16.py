"""The compiled kernels in bfloat16 arithmetic: our own for AVX-512 BF16, and torch's matmul for AMX and Arm."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlm.devices.batched import BatchedWithin
from vlm.devices.ceilings import Ceilings, by_torch
from vlm.devices.compacted import Compacted
from vlm.devices.cpu import abi
from vlm.devices.cpu.kernels import CompiledKernels
from vlm.devices.cpu.library import Library
from vlm.devices.cpu.linear import PackedLinear
from vlm.devices.layers import Rotation
from vlm.devices.quantised import Weight
from vlm.devices.reference import PackedAttention

_WEIGHTS_AT_ONCE = 2**22


def _cpu_words() -> set[str]:
    with suppress(OSError):
        return set(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    return set()


def own_instructions(library: Library) -> str | None:
    """Names the bfloat16 instructions of our own kernels, if they beat float32. Intel's are the slower."""
    return library.instructions()[1] if "AuthenticAMD" in _cpu_words() else None


def torchs_instructions() -> str | None:
    """Names the bfloat16 instructions that only torch's matmul uses, if this CPU has them."""
    words = _cpu_words() if torch.backends.mkldnn.is_available() else set()
    return "AMX" if "amx_bf16" in words else "Arm BF16" if "bf16" in words else None


class BridgedLinear(PackedLinear):
    """A bfloat16 matrix that hands many rows to torch's matmul. native/bridge.h does the work around it."""

    rows_for_torch = 128  # with fewer, copying the weights out of their panels costs more than it saves

    def multiply(self, arguments: Any) -> None:
        rows, inputs, library = arguments.rows, self._inputs, self._library
        if rows < self.rows_for_torch:
            return super().multiply(arguments)
        panels = -(-self.outputs * (1 + self.matrix.gated) // abi.PANEL_COLUMNS)
        step = min(panels, max(1, _WEIGHTS_AT_ONCE // (inputs * abi.PANEL_COLUMNS)))
        x = torch.empty(rows, inputs, dtype=torch.bfloat16)
        weights, sums = (x.new_empty(length * step * abi.PANEL_COLUMNS) for length in (inputs, rows))
        bridge = abi.BridgeArguments(arguments, 0, 0, *map(library.address, (x, weights, sums)))
        library.call("narrow_rows", bridge)
        for first in range(0, panels, step):
            bridge.first, bridge.count = first, min(step, panels - first)
            columns = bridge.count * abi.PANEL_COLUMNS
            library.call("unpack_panels", bridge)
            torch.mm(x, weights[: inputs * columns].view(inputs, -1), out=sums[: rows * columns].view(rows, -1))
            library.call("finish_rows", bridge)
        return None


class Bfloat16Kernels(CompiledKernels):
    """Rounds weights and activations to bfloat16 for each product, and adds in float32."""

    def __init__(self, library: Library) -> None:
        super().__init__(library, torch.bfloat16)
        self.cache_dtype = torch.float16
        self.tower_attention, self._probed = "bfloat16", "bfloat16_operations"

    @property
    def arithmetic(self) -> str:
        return "bfloat16"

    def compacted_linear(self, weight: Compacted, bias: Tensor | None, gated: bool) -> None:
        return None

    def decoder_weight_bytes(self, stored: torch.dtype) -> float:
        return self.weight_bytes(stored)

    def _packed(
        self, weight: Weight | Compacted, bias: Tensor | None, gated: bool, compacts: bool = True
    ) -> PackedLinear:
        packed = super()._packed(weight, bias, gated, compacts=False)
        packed.matrix.narrows_rows = isinstance(weight, Tensor)
        return packed


class BridgedKernels(Bfloat16Kernels):
    """Leaves large matmuls and the tower's attention to torch, in bfloat16. Few rows stay in float32."""

    def attend_images(
        self, q: Tensor, k: Tensor, v: Tensor, runs: PackedAttention, scale: float, rotation: Rotation | None = None
    ) -> Tensor:
        if rotation:
            q, k = (self.rotary(x, *rotation) for x in (q, k))
        return BatchedWithin(runs.lengths, q.device)(q.bfloat16(), k.bfloat16(), v.bfloat16(), scale).float()

    def ceilings(self) -> Ceilings:
        return by_torch(self.device, torch.bfloat16)

    def _packed(
        self, weight: Weight | Compacted, bias: Tensor | None, gated: bool, compacts: bool = True
    ) -> PackedLinear:
        kind = BridgedLinear if isinstance(weight, Tensor) else PackedLinear
        return kind(self._library, self._arena, weight, None if bias is None else self.place(bias), gated)
