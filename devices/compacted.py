"""A weight matrix that was packed before the kernels were chosen. It needs no torch."""

import mmap
from dataclasses import dataclass


@dataclass(frozen=True)
class Compacted:
    """A bfloat16 matrix in the CPU kernels' 12-bit form. Its panels point into `outliers`."""

    shape: tuple[int, int]
    panels: memoryview
    outliers: mmap.mmap
