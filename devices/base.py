"""What the engine needs from any device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from vlm.core.errors import SettingsError
from vlm.devices.host import Memory
from vlm.devices.kernels import Kernels


class Missing(Exception):
    """There is no device of this kind. The message says why, and how to get one."""


@dataclass(frozen=True)
class StepLimits:
    sequences: int
    tokens: int
    image_tokens: int  # how much the vision tower may encode between two decode steps


class Device(ABC):
    kind: ClassVar[str]
    # Memory that the rest of the machine needs too is taken only as it is used.
    shares_host_memory: ClassVar[bool] = False
    limits: ClassVar[StepLimits] = StepLimits(sequences=256, tokens=8192, image_tokens=4096)

    def __init__(self, index: int = 0) -> None:
        self.index = index

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    @property
    def torch_device(self) -> torch.device:
        return torch.device(str(self))

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """How many there are, at least 1. Raises Missing."""

    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def dtypes(self) -> tuple[str, ...]: ...

    def activate(self, threads: int) -> None:
        """Called first on the thread that will own the device."""
        torch.set_num_threads(threads)

    def release_memory(self) -> None:  # noqa: B027 (not every device holds any back)
        """Hand freed tensors back to the system."""

    def kernel_names(self) -> tuple[str, ...]:
        """Fastest first."""
        return ("reference",)

    def kernel_note(self) -> str | None:
        """Why the kernels are slower than they could be."""
        return None

    def kernels(self, name: str, dtype: str, checkpoint_dtype: str | None) -> Kernels:
        self._check_kernels(name)
        chosen = self._choose_dtype(dtype, checkpoint_dtype)
        return Kernels(self.torch_device, getattr(torch, chosen), self.shares_host_memory)

    def _check_kernels(self, name: str) -> str:
        available = self.kernel_names()
        if name not in ("auto", *available):
            raise SettingsError(f"kernels '{name}' cannot run on {self}, which has: {', '.join(available)}.")
        return available[0] if name == "auto" else name

    def _choose_dtype(self, dtype: str, checkpoint_dtype: str | None) -> str:
        available = self.dtypes()
        if dtype == "auto":
            # A float32 checkpoint goes to bfloat16, which keeps its range.
            return next(
                name for name in (checkpoint_dtype, "bfloat16", "float16") if name != "float32" and name in available
            )
        if dtype not in available:
            raise SettingsError(f"{self} ({self.name()}) has no {dtype}. Use one of {', '.join(available)}.")
        return dtype
