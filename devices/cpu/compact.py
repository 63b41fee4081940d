"""Packs bfloat16 matrices into the 12-bit form of native/compact.h. It needs no torch, and so can run before it."""

import ctypes
import importlib
import mmap
from contextlib import suppress
from functools import cache
from types import ModuleType

from vlm.configs.settings import Settings
from vlm.devices.compacted import Compacted
from vlm.devices.cpu import abi
from vlm.devices.hardware import likely_accelerator
from vlm.devices.spec import wanted_devices

COMPACT_FORMAT = 5
_HEADER_BYTES = 128
_WEIGHTS_PER_OUTLIER = 256  # with more of them, the 12-bit form would be the slower one


@cache
def native_module() -> ModuleType | None:
    """Returns the compiled kernels, or None if they were not built."""
    try:
        return importlib.import_module("vlm.devices.cpu._native")
    except ImportError:
        return None


def will_compact(settings: Settings) -> bool:
    """Says whether the model is likely to run on this process's CPU kernels, with its weights as they are stored."""
    (spec, *others), _ = wanted_devices(settings)
    if others or not (spec.kind == "cpu" or (spec.kind == "auto" and not likely_accelerator("auto"))):
        return False
    settings = settings.for_device("cpu")
    is_as_stored = settings.dtype != "float16" and not settings.quantization and settings.compute_dtype != "bfloat16"
    return is_as_stored and settings.kernels != "reference" and not settings.enable_shm and bool(native_module())


def huge_pages(size: int) -> mmap.mmap:
    """Maps zeros, which take memory only once they are touched."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # A decode step walks all the weights, and on small pages spends much of its time in the TLB.
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def panel_bytes(rows: int, inputs: int, gated: bool) -> int:
    """Returns the size of a compacted matrix. A gated one has the gate's rows, then the up projection's."""
    panels = -(-(rows // 2) // (abi.PANEL_COLUMNS // 2)) if gated else -(-rows // abi.PANEL_COLUMNS)
    return panels * (_HEADER_BYTES + -(-inputs // 4) * abi.PANEL_COLUMNS * 6)


def most_outliers(rows: int, inputs: int) -> int:
    return rows * inputs // _WEIGHTS_PER_OUTLIER + 16


def compact(weights: memoryview, rows: int, inputs: int, gated: bool, panels: memoryview) -> Compacted | None:
    """Packs a matrix into `panels`, on this thread alone. Returns None if too many of its weights do not fit."""
    module, capacity, used = native_module(), most_outliers(rows, inputs), ctypes.c_int64()
    assert module
    if (len(weights), len(panels)) != (2 * rows * inputs, panel_bytes(rows, inputs, gated)):
        raise ValueError("the buffers do not match the matrix")
    outliers = mmap.mmap(-1, 8 * capacity, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    matrix = abi.Matrix(_address(panels), None, inputs, rows // 2 if gated else rows, COMPACT_FORMAT, gated)
    arguments = abi.CompactArguments(matrix, _address(weights), _address(outliers), capacity, ctypes.addressof(used))
    module.call(module.versions()[0], "compact", arguments, 0, 1)
    return Compacted((rows, inputs), panels, outliers) if used.value <= capacity else None


def _address(memory: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
