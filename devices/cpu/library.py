"""Loads the compiled kernels, and lends them torch's threads."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from vlm.devices.cpu.compact import native_module


def compiled_versions() -> tuple[str, ...]:
    """Returns the versions that this CPU can run, fastest first, or none if the kernels were not built."""
    module = native_module()
    return tuple(module.versions()) if module else ()


@cache
def openmp_fork() -> int:
    """Returns the address of GOMP_parallel in torch's OpenMP runtime (GNU's, LLVM's and Intel's have it), or 0."""
    try:
        # A lookup through torch's own handle searches its dependencies, whatever a wheel has renamed them to.
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


class Library:
    """One version of the compiled kernels."""

    def __init__(self, version: str) -> None:
        self.version = version

    def instructions(self) -> tuple[str, str | None]:
        """Names what it multiplies 8-bit integers with on this CPU, and bfloat16 if it can."""
        module = native_module()
        assert module
        return module.instructions(self.version)  # type: ignore[no-any-return]

    def address(self, tensor: Tensor) -> int:
        """Returns a tensor's address. The caller keeps the tensor alive for as long as the kernels may use it."""
        return tensor.data_ptr()

    def call(self, operation: str, arguments: ctypes.Structure) -> None:
        module = native_module()
        assert module
        module.call(self.version, operation, arguments, openmp_fork(), torch.get_num_threads())
