"""Measures the most arithmetic and memory traffic that a device can do."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

MEMORY_BYTES = 2**29  # far more than any cache
_SIDE = 4096
_TRIES = 25  # enough to outlast a slow spell on a shared machine


@dataclass(frozen=True)
class Ceilings:
    """A device's measured arithmetic rate and memory bandwidth."""

    operations_per_second: float
    bytes_per_second: float


def best_rate(amount: int, run: Callable[[], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return amount / min(seconds() for _ in range(_TRIES))


def by_torch(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """Measures a device's ceilings with torch's own operations."""
    side, repeats = (_SIDE // 2, 1) if device.type == "cpu" else (_SIDE, 20)
    matrix = torch.randn(side, side, dtype=dtype).to(device)
    memory = torch.ones(MEMORY_BYTES // dtype.itemsize, dtype=dtype, device=device)
    return Ceilings(
        best_rate(repeats * 2 * side**3, lambda: sum((matrix @ matrix)[0, 0] for _ in range(repeats)).item()),  # type: ignore[union-attr]
        best_rate(repeats * MEMORY_BYTES, lambda: sum(memory.sum() for _ in range(repeats)).item()),  # type: ignore[union-attr]
    )
