"""The CPU, which is always there."""

import platform
from pathlib import Path

import torch

from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError
from vlm.devices.base import Device, StepLimits
from vlm.devices.cpu.bfloat16 import Bfloat16Kernels, BridgedKernels, own_instructions, torchs_instructions
from vlm.devices.cpu.integers import IntegerKernels
from vlm.devices.cpu.kernels import CompiledKernels
from vlm.devices.cpu.library import Library, compiled_versions, openmp_fork
from vlm.devices.cpu.weight_cache import WeightCache
from vlm.devices.host import Memory, host_memory, keep_to_share, trim_heap, usable_cores
from vlm.devices.kernels import Kernels
from vlm.devices.layers import Shapes
from vlm.devices.ranks import Ranks


class Cpu(Device):
    """The CPU, or an equal share of its cores and memory."""

    kind = "cpu"
    needs_own_process = False
    shares_host_memory = True
    limits = StepLimits(sequences=32, tokens=512, image_tokens=64)
    collectives = "gloo"
    has_fp8_cache = True
    relative_speed = 1

    def __init__(self, index: int = 0, shares: int = 1) -> None:
        """One of so many equal shares of the cores and the memory."""
        super().__init__(index)
        self._shares = shares

    def __str__(self) -> str:
        return "cpu" if self._shares == 1 else f"cpu:{self.index}"

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def count(cls) -> int:
        return 1

    def name(self) -> str:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
        return f"{model or platform.machine()}, {usable_cores()} cores"

    def memory(self) -> Memory:
        memory = host_memory()
        return Memory(memory.free // self._shares, memory.total // self._shares)

    def activate(self, threads: int | None) -> None:
        super().activate(threads or max(1, usable_cores() // self._shares))
        if self._shares > 1 and not threads:
            keep_to_share(self.index, self._shares)

    def dtypes(self) -> tuple[str, ...]:
        return ("float32", "float16", "bfloat16")

    def release_memory(self) -> None:
        trim_heap()

    def kernel_names(self) -> tuple[str, ...]:
        return (*compiled_versions(), "reference")

    def kernel_note(self) -> str | None:
        if not compiled_versions():
            return "the CPU kernels were not built; for the fast path, install a C++ compiler and reinstall vlm"
        if not openmp_fork():
            return "this torch has no OpenMP runtime to share, so the CPU kernels use one thread"
        return None

    def faster_arithmetic(self) -> dict[str, str]:
        if not (versions := compiled_versions()):
            return {}
        library = Library(versions[0])
        bfloat16 = own_instructions(library) or torchs_instructions()
        modes = {"--quantization w8a8": library.instructions()[0], "--compute-dtype bfloat16": bfloat16}
        return {flag: name for flag, name in modes.items() if name and versions[0] != "portable"}

    def _kernels(self, settings: Settings, checkpoint_dtype: str | None) -> Kernels:
        name, dtype = self._kernel_name(settings.kernels), settings.dtype
        # 16-bit weights widen exactly, so float32 needs no wider copy of them.
        weight_dtype = None if dtype in ("auto", "float32") else getattr(torch, dtype)
        if name == "reference":
            return Kernels(self.torch_device, torch.float32, grow_cache=True, weight_dtype=weight_dtype)
        if settings.kv_cache_dtype == "fp8":
            remedy = "Use int8, which is as small and more accurate."
            raise SettingsError(f"The CPU's compiled kernels have no kv_cache_dtype fp8. {remedy}")
        library, wants_bfloat16 = Library(name), settings.compute_dtype == "bfloat16"
        has_own = wants_bfloat16 and own_instructions(library)
        if settings.quantization in ("w8a8", "int4"):
            attention = "bfloat16" if has_own else "integer" if settings.compute_dtype == "auto" else None
            cache = WeightCache(settings.weight_cache_dir, settings.weight_cache_dir_size)
            return IntegerKernels(library, weight_dtype, attention, cache)
        if has_own:
            return Bfloat16Kernels(library)
        return (
            BridgedKernels(library)
            if wants_bfloat16 and torchs_instructions()
            else CompiledKernels(library, weight_dtype)
        )

    def check_kernels(self, kernels: Kernels, settings: Settings, shapes: Shapes, ranks: Ranks) -> None:
        """Does nothing, since the test suite has run these kernels on real hardware."""
