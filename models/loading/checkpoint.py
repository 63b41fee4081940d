"""Reads weights one tensor at a time, so that loading never holds the model twice."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from vlm.core.errors import SettingsError, summary
from vlm.devices.compacted import Compacted
from vlm.models.loading.preload import Preload, file_stamp

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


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
        # Mapped pages would count as this process's memory, beside the packed copy.
        file = safe_open(path, "pt", backend="pread")

        def read(name: str, index: tuple[slice, ...]) -> Any:
            return file.get_slice(name)[index] if index else file.get_tensor(name)

        headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return {
            name: _Stored(path, name, h.get_shape(), _DTYPES.get(h.get_dtype()), partial(read, name))
            for name, h in headers.items()
        }
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {
        name: _Stored(path, name, list(x.shape), x.dtype if x.dtype in _DTYPES.values() else None, partial(_copy, x))
        for name, x in tensors.items()
    }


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

    def read(self, name: str, shape: Sequence[int], rows: range | None = None, columns: range | None = None) -> Tensor:
        """Reads a tensor, or some of its rows and columns. `shape` is what the config says that the whole has."""

    def preloaded(self, shapes: Mapping[str, Sequence[int]]) -> Compacted | None:
        """Returns these whole tensors as one stacked matrix, if that was packed ahead."""
        return None


class Survey(TensorReader):
    """Notes what a model asks for, and reads nothing. So a model's own code also tells its tensors and its size."""

    def __init__(self) -> None:
        self.shapes: dict[str, Sequence[int]] = {}

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: Sequence[int], rows: range | None = None, columns: range | None = None) -> Tensor:
        self.shapes[name] = shape
        return torch.empty([0] * len(shape))


class Checkpoint(TensorReader):
    """The tensors in a model's weight files, which stay open for as long as it lasts."""

    def __init__(self, paths: Sequence[Path], rename: Callable[[str], str], preload: Preload | None = None) -> None:
        """`rename` gives today's name for a stored one: checkpoints keep the names of the release that saved them."""
        self._folder, self._preload = paths[0].parent, preload
        self._stored: dict[str, _Stored] = {}
        for path in paths:
            with _reading(path):
                self._stored |= {rename(name): stored for name, stored in _open(path).items()}
        self._stamps = {path: file_stamp(path.stat()) for path in paths}
        self.is_cheap_to_keep = all(path.suffix == ".safetensors" for path in paths)  # a pickle stays in memory

    def has(self, name: str) -> bool:
        return name in self._stored

    def check(self, name: str, shape: Sequence[int]) -> None:
        """Raises a SettingsError unless the tensor is there, with this shape."""
        if name not in self._stored:
            raise SettingsError(f"The weights in {self._folder} lack {name}, which config.json calls for.")
        if (stored := self._stored[name]).shape != list(shape):
            raise SettingsError(f"{stored.path} has {name} as {stored.shape}, but config.json calls for {list(shape)}.")

    def preloaded(self, shapes: Mapping[str, Sequence[int]]) -> Compacted | None:
        if not self._preload:
            return None
        for name, shape in shapes.items():
            self.check(name, shape)
        parts = (self._stored[name] for name in shapes)
        return self._preload.take([(self._stamps[part.path], part.name) for part in parts])

    def check_unchanged(self) -> None:
        """Raises if a file was written to since it was opened. A replaced or deleted one still reads the same."""
        for path, before in self._stamps.items():
            if path.exists() and (now := file_stamp(path.stat())) != before and now[0] == before[0]:
                raise SettingsError(f"{path} has changed since the model was loaded. Load the model again.")

    def read(self, name: str, shape: Sequence[int], rows: range | None = None, columns: range | None = None) -> Tensor:
        self.check(name, shape)
        stored = self._stored[name]
        wanted = [part or range(size) for part, size in zip((rows, columns), shape, strict=False)]
        is_whole = list(map(len, wanted)) == stored.shape[:2]
        with _reading(stored.path):
            return stored.read(() if is_whole else tuple(slice(part.start, part.stop) for part in wanted))
