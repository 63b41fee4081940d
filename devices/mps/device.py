"""Probes and memory."""

import sys

import torch

from vlm.devices import hardware
from vlm.devices.base import Device, Missing, StepLimits
from vlm.devices.checks.choosing import Candidate, Candidates
from vlm.devices.host import Memory, host_memory
from vlm.devices.layers import Shapes
from vlm.devices.mps import operations


class Mps(Device):
    """Apple's GPU, which shares the machine's memory."""

    kind = "mps"
    shares_host_memory = True
    limits = StepLimits(sequences=32, tokens=512, image_tokens=256)
    needs_few_shapes = True
    has_packed_matmuls = True
    relative_speed = 5

    @classmethod
    def count(cls) -> int:
        if torch.backends.mps.is_available():
            return 1
        if sys.platform == "darwin" and not torch.backends.mps.is_built():
            raise Missing(
                "this torch is built without MPS; install the arm64 build of Python and torch",
                hardware.has_apple_silicon(),
            )
        raise Missing("it needs a Mac with Apple silicon and macOS 14 or later", hardware.has_apple_silicon())

    def name(self) -> str:
        return str(torch.backends.mps.get_name())

    def memory(self) -> Memory:
        total = torch.mps.recommended_max_memory()
        return Memory(min(total - torch.mps.driver_allocated_memory(), host_memory().free), total)

    def dtypes(self) -> tuple[str, ...]:
        return ("float32", "float16", "bfloat16")

    def kernel_names(self) -> tuple[str, ...]:
        return ("metal", *super().kernel_names())

    def kernel_note(self) -> str | None:
        if torch.__version__ < "2.13":
            return "torch before 2.13 has no fused prompt attention on MPS, and has known wrong results; upgrade it"
        return None

    def release_memory(self) -> None:
        torch.mps.empty_cache()

    def _fused_operations(self, shapes: Shapes, dtype: torch.dtype) -> Candidates:
        return {
            "norm": [Candidate("metal", operations.add_and_norm)],
            "attention": [Candidate("metal", operations.MetalDecodes)],
        }
