"""Reads weights one tensor at a time, so that loading never holds the model twice."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from vlm.core.errors import SettingsError, summary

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
            name: _Stored(path, h.get_shape(), _DTYPES.get(h.get_dtype()), partial(read, name))
            for name, h in headers.items()
        }
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {
        name: _Stored(path, list(x.shape), x.dtype if x.dtype in _DTYPES.values() else None, partial(_copy, x))
        for name, x in tensors.items()
    }


def _copy(tensor: Tensor, index: tuple[slice, ...]) -> Tensor:
    return tensor[index].clone()


def stored_dtypes(paths: Sequence[Path]) -> set[torch.dtype]:
    """It also finds a damaged file, before transformers stumbles on it."""
    dtypes = set()
    for path in paths:
        with _reading(path):
            dtypes |= {stored.dtype for stored in _open(path).values() if stored.dtype}
    return dtypes


class Checkpoint:
    """The stored tensors, looked up by the modules of an empty transformers model."""

    def __init__(self, paths: Sequence[Path], skeleton: Any) -> None:
        self._folder = paths[0].parent
        self._module_names = {module: name for name, module in skeleton.named_modules()}
        self._stored: dict[str, _Stored] = {}
        # Checkpoints keep the names of the transformers release that saved them.
        renamings = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
        expected = skeleton.state_dict()
        for path in paths:
            with _reading(path):
                readers = _open(path)
            for stored_name, stored in readers.items():
                renamed, _ = rename_source_key(stored_name, renamings, [], skeleton.base_model_prefix, expected)
                self._stored[stored_name if stored_name in expected else renamed] = stored

    def has(self, module: nn.Module) -> bool:
        return f"{self._module_names[module]}.weight" in self._stored

    def tensor(
        self, module: nn.Module, parameter: str = "weight", rows: range | None = None, columns: range | None = None
    ) -> Tensor:
        """Only the rows and columns that are asked for are read."""
        name, shape = f"{self._module_names[module]}.{parameter}", list(getattr(module, parameter).shape)
        if name not in self._stored:
            raise SettingsError(f"The weights in {self._folder} lack {name}, which config.json calls for.")
        stored = self._stored[name]
        if stored.shape != shape:
            raise SettingsError(f"{stored.path} has {name} as {stored.shape}, but config.json calls for {shape}.")
        wanted = [part or range(size) for part, size in zip((rows, columns), shape, strict=False)]
        is_whole = list(map(len, wanted)) == shape[:2]
        with _reading(stored.path):
            return stored.read(() if is_whole else tuple(slice(part.start, part.stop) for part in wanted))

    def stacked(self, *modules: nn.Module) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of linear layers that share an input, as one layer."""

        def stack(parameter: str) -> Tensor:
            parts = [self.tensor(module, parameter) for module in modules]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return stack("weight").flatten(1), None if getattr(modules[0], "bias", None) is None else stack("bias")
