"""Reads weights one tensor at a time, so that loading never holds the model twice."""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from vlm.core.errors import SettingsError, summary
from vlm.devices.compacted import Compacted
from vlm.devices.quantised import Weight
from vlm.models.loading.preload import Preload
from vlm.models.loading.schemes import Scheme
from vlm.models.loading.tensor_file import Entry, TensorFile, file_stamp
from vlm.models.loading.unpacking import Lookup, Unpacked, picked, unpack

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_OTHER_DTYPES = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
_OTHER_DTYPES |= {"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_OTHER_DTYPES |= {"F8_E8M0": torch.float8_e8m0fnu, "U16": torch.uint16, "U32": torch.uint32}
# An expert's gate, up and down projections, as most checkpoints name them and as Mixtral's do.
_EXPERT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
Rows = Sequence[int] | None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = "it holds more than tensors" if "Weights only load failed" in str(error) else summary(error)
        raise SettingsError(f"Cannot read {path}: {reason}. If it is cut short, download it again.") from error


@dataclass(frozen=True)
class _Stored:
    path: Path
    name: str
    shape: list[int]
    dtype: torch.dtype | None  # if it is a usual floating-point one
    read: Callable[[tuple[slice, ...]], Tensor]  # the empty index reads all of it


def _open(path: Path) -> dict[str, _Stored]:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt", backend="pread"):  # which checks the header against the file
            file = TensorFile(path)
        return {
            name: _Stored(path, name, entry.shape, _DTYPES.get(entry.dtype), partial(_read, file, entry))
            for name, entry in file.entries.items()
        }
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {
        name: _Stored(path, name, list(x.shape), x.dtype if x.dtype in _DTYPES.values() else None, partial(_copy, x))
        for name, x in tensors.items()
    }


def _read(file: TensorFile, entry: Entry, index: tuple[slice, ...]) -> Tensor:
    if not (dtype := (_DTYPES | _OTHER_DTYPES).get(entry.dtype)):
        raise ValueError(f"it holds a tensor in {entry.dtype}")
    rows = range(entry.shape[0])[index[0]] if index else None
    shape = entry.shape if rows is None else [len(rows), *entry.shape[1:]]
    # NumPy asks for huge pages, which a read fills faster.
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    file.read_into(data.data, entry.offset + (rows.start * len(data) // len(rows) if rows else 0))
    tensor = torch.from_numpy(data).view(dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)
    return tensor[:, index[1]].contiguous() if index[1:] else tensor


def _copy(tensor: Tensor, index: tuple[slice, ...]) -> Tensor:
    return tensor[index].clone()


def stored_dtypes(paths: Sequence[Path]) -> set[torch.dtype]:
    """Returns the floating-point types in the files. It raises for a damaged one, with a clear message."""
    dtypes = set()
    for path in paths:
        with _reading(path):
            dtypes |= {stored.dtype for stored in _open(path).values() if stored.dtype}
    return dtypes


class TensorReader(Protocol):
    """Gives a model's tensors by name."""

    def has(self, name: str) -> bool: ...

    def is_quantised(self, module: str) -> bool:
        return False

    def read(self, name: str, shape: Sequence[int], rows: Rows = None, columns: range | None = None) -> Tensor:
        """Reads a tensor, or some of its rows and columns. `shape` is what the config says that the whole has."""

    def matrix(self, module: str, shape: Sequence[int], rows: Rows = None, columns: range | None = None) -> Weight:
        """Reads a linear layer's weight as a matrix, which stays quantised if it is."""

    def experts(self, module: str, shape: tuple[int, int, int], own: range, is_down: bool) -> Iterable[list[Weight]]:
        """Reads each expert's gate and up projections, or its down one. `own` is the part of its inner width to take.

        `shape` is the number of experts, their inner width and the model's.
        """

    def preloaded(self, shapes: Mapping[str, Sequence[int]]) -> Compacted | None:
        """Returns these whole tensors as one stacked matrix, if that was packed ahead."""
        return None


class ShapeTrace(TensorReader):
    """Notes what a model asks for, and reads nothing. So a model's own code also tells its tensors and its size."""

    def __init__(self) -> None:
        self.shapes: dict[str, Sequence[int]] = {}
        self.matrices: set[str] = set()  # the modules that were read as linear layers

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: Sequence[int], rows: Rows = None, columns: range | None = None) -> Tensor:
        self.shapes[name] = shape
        return torch.zeros([0] * len(shape))

    def matrix(self, module: str, shape: Sequence[int], rows: Rows = None, columns: range | None = None) -> Weight:
        self.matrices.add(module)
        return self.read(f"{module}.weight", shape).flatten(1)

    def experts(self, module: str, shape: tuple[int, int, int], own: range, is_down: bool) -> Iterable[list[Weight]]:
        self.read(*_fused_experts(module, shape, is_down))
        return [[torch.empty(0, 0)]]


def _fused_experts(module: str, shape: tuple[int, int, int], is_down: bool) -> tuple[str, tuple[int, int, int]]:
    """Returns the name and the shape of the one tensor in which newer checkpoints keep all the experts' matrices."""
    count, inner, width = shape
    if is_down:
        return f"{module}.down_proj", (count, width, inner)
    return f"{module}.gate_up_proj", (count, 2 * inner, width)


class Checkpoint(TensorReader):
    """The tensors in a model's weight files, which stay open for as long as it lasts."""

    def __init__(
        self,
        paths: Sequence[Path],
        rename: Callable[[str], str],
        preload: Preload | None = None,
        scheme: Scheme | None = None,
    ) -> None:
        """`rename` gives today's name for a stored one: checkpoints keep the names of the release that saved them."""
        self._folder, self._preload, self._scheme = paths[0].parent, preload, scheme
        self._stored: dict[str, _Stored] = {}
        for path in paths:
            with _reading(path):
                self._stored |= {rename(name): stored for name, stored in _open(path).items()}
        self._stamps = {path: file_stamp(path.stat()) for path in paths}
        self.is_cheap_to_keep = all(path.suffix == ".safetensors" for path in paths)  # a pickle stays in memory

    def has(self, name: str) -> bool:
        return name in self._stored

    def shapes(self) -> dict[str, list[int]]:
        return {name: stored.shape for name, stored in self._stored.items()}

    def check(self, name: str, shape: Sequence[int]) -> None:
        """Raises a SettingsError unless the tensor is there, with this shape. A quantised one is checked when read."""
        if self.is_quantised(name.removesuffix(".weight")):
            return
        if name not in self._stored:
            raise SettingsError(f"The weights in {self._folder} lack {name}, which config.json calls for.")
        if (stored := self._stored[name]).shape != list(shape):
            raise SettingsError(f"{stored.path} has {name} as {stored.shape}, but config.json calls for {list(shape)}.")

    def preloaded(self, shapes: Mapping[str, Sequence[int]]) -> Compacted | None:
        if not self._preload or any(self.is_quantised(name.removesuffix(".weight")) for name in shapes):
            return None
        for name, shape in shapes.items():
            self.check(name, shape)
        parts = (self._stored[name] for name in shapes)
        return self._preload.take([(self._stamps[part.path], part.name) for part in parts])

    def indices(self, name: str, count: int) -> Tensor:
        """Reads a list of whole numbers."""
        self.check(name, [count])
        with _reading((stored := self._stored[name]).path):
            return stored.read(()).long()

    def check_unchanged(self) -> None:
        """Raises if a file was written to since it was opened. A replaced or deleted one still reads the same."""
        for path, before in self._stamps.items():
            if path.exists() and (now := file_stamp(path.stat())) != before and now[0] == before[0]:
                raise SettingsError(f"{path} has changed since the model was loaded. Load the model again.")

    def read(self, name: str, shape: Sequence[int], rows: Rows = None, columns: range | None = None) -> Tensor:
        if self.is_quantised(module := name.removesuffix(".weight")):
            return self._unpacked(module, shape).select(rows, columns).weights()
        self.check(name, shape)
        if not (stored := self._stored[name]).dtype:
            raise SettingsError(f"{stored.path} has {name} quantised, but config.json does not say how.")
        ranges = (rows if isinstance(rows, range) else None, columns)
        wanted = [part or range(size) for part, size in zip(ranges, shape, strict=False)]
        is_whole = list(map(len, wanted)) == stored.shape[:2]
        with _reading(stored.path):
            tensor = stored.read(() if is_whole else tuple(slice(part.start, part.stop) for part in wanted))
        return tensor if isinstance(rows, range) else picked(tensor, rows)

    def matrix(self, module: str, shape: Sequence[int], rows: Rows = None, columns: range | None = None) -> Weight:
        if self.is_quantised(module):
            return self._unpacked(module, shape).select(rows, columns)
        return self.read(f"{module}.weight", shape, rows, columns).flatten(1)

    def experts(self, module: str, shape: tuple[int, int, int], own: range, is_down: bool) -> Iterable[list[Weight]]:
        (count, inner, width), (name, fused) = shape, _fused_experts(module, shape, is_down)
        parts = [(None, own)] if is_down else [(own, None), (range(inner + own.start, inner + own.stop), None)]
        if self.has(name):
            for index in range(count):
                whole = self._fused_expert(name, fused, index)
                yield [whole.select(*part) if isinstance(whole, Unpacked) else _cut(whole, *part) for part in parts]
            return
        is_mixtral = any(self.has(f"{module}.0.w1.{ending}") for ending in ("weight", "qweight", "weight_packed"))
        *gated, down = _EXPERT_NAMES[is_mixtral]
        for expert in (f"{module}.{index}" for index in range(count)):
            if is_down:
                yield [self.matrix(f"{expert}.{down}", (width, inner), columns=own)]
            else:
                yield [self.matrix(f"{expert}.{projection}", (inner, width), own) for projection in gated]

    def _fused_expert(self, name: str, shape: tuple[int, int, int], index: int) -> Tensor | Unpacked:
        count, outputs, inputs = shape
        # Qwen3-VL's own checkpoints have the inputs first.
        is_transposed = self._stored[name].shape == [count, inputs, outputs] != list(shape)
        self.check(name, (count, inputs, outputs) if is_transposed else shape)

        def lookup(ending: str) -> Tensor | None:
            if not (stored := self._stored.get(name + ending.removeprefix("weight"))):
                return None
            with _reading(stored.path):
                tensor = stored.read((slice(index, index + 1),))[0]
            return tensor.T if is_transposed and tensor.ndim == 2 else tensor

        if not self._stored[name].dtype:
            return self._unpacked(name, (outputs, inputs), lookup)
        return lookup("weight")  # type: ignore[return-value]

    def is_quantised(self, module: str) -> bool:
        # The tensors themselves tell which modules a scheme has left out.
        if not self._scheme:
            return False
        weight = self._stored.get(f"{module}.weight")
        return not weight.dtype if weight else self.has(f"{module}.qweight") or self.has(f"{module}.weight_packed")

    def _unpacked(self, module: str, shape: Sequence[int], lookup: Lookup | None = None) -> Unpacked:
        try:
            if not self._scheme or len(shape) != 2:
                raise ValueError("config.json calls for plain numbers")
            return unpack(self._scheme, lookup or partial(self._whole, module), *shape)
        except (ValueError, RuntimeError) as error:
            raise SettingsError(f"Cannot unpack {module} in {self._folder}: {summary(error)}.") from None

    def _whole(self, module: str, ending: str) -> Tensor | None:
        if not (stored := self._stored.get(f"{module}.{ending}")):
            return None
        with _reading(stored.path):
            return stored.read(())


def _cut(matrix: Tensor, rows: Rows, columns: range | None) -> Tensor:
    return picked(picked(matrix, rows).T, columns).T
