"""Reads weights one tensor at a time, so that loading never holds the model twice."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from vlm.core.errors import SettingsError, summary


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = "it holds more than tensors" if "Weights only load failed" in str(error) else summary(error)
        raise SettingsError(f"Cannot read {path}: {reason}. If it is cut short, download it again.") from error


def _open(path: Path) -> dict[str, Callable[[], Tensor]]:
    if path.suffix == ".safetensors":
        # Mapped pages would count as this process's memory, beside the packed copy.
        file = safe_open(path, "pt", backend="pread")
        return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: tensor.clone for name, tensor in tensors.items()}


class Checkpoint:
    """The stored tensors, looked up by the modules of an empty transformers model."""

    def __init__(self, paths: Sequence[Path], skeleton: Any) -> None:
        self._folder = paths[0].parent
        self._module_names = {module: name for name, module in skeleton.named_modules()}
        self._stored: dict[str, tuple[Path, Callable[[], Tensor]]] = {}
        # Checkpoints keep the names of the transformers release that saved them.
        renamings = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
        expected = skeleton.state_dict()
        for path in paths:
            with _reading(path):
                readers = _open(path)
            for stored_name, read in readers.items():
                renamed, _ = rename_source_key(stored_name, renamings, [], skeleton.base_model_prefix, expected)
                self._stored[stored_name if stored_name in expected else renamed] = (path, read)

    def has(self, module: nn.Module) -> bool:
        return f"{self._module_names[module]}.weight" in self._stored

    def tensor(self, module: nn.Module, parameter: str = "weight") -> Tensor:
        name, shape = f"{self._module_names[module]}.{parameter}", getattr(module, parameter).shape
        if name not in self._stored:
            raise SettingsError(f"The weights in {self._folder} lack {name}, which config.json calls for.")
        path, read = self._stored[name]
        with _reading(path):
            tensor = read()
        if tensor.shape != shape:
            raise SettingsError(f"{path} has {name} as {list(tensor.shape)}, but config.json calls for {list(shape)}.")
        return tensor

    def stacked(self, *modules: nn.Module) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of linear layers that share an input, as one layer."""

        def stack(parameter: str) -> Tensor:
            parts = [self.tensor(module, parameter) for module in modules]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return stack("weight").flatten(1), None if getattr(modules[0], "bias", None) is None else stack("bias")
