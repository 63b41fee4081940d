"""Moves transformers' model onto the devices' kernels, one module at a time."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from vlm.devices.kernels import Kernels
from vlm.models.fallback.config import TransformersConfig
from vlm.models.fallback.projections import KernelLinear, PatchProjection
from vlm.models.model import Place


def decoder_layers(model: Any) -> list[nn.Module]:
    lists = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=()))


def spread(layer_bytes: Sequence[int], rest: int, capacities: Sequence[int]) -> list[int]:
    """Returns each layer's device. Each takes a share by its size, and the first also has all that is not a layer."""
    total, devices, used = sum(layer_bytes) + rest, [], rest
    for size in layer_bytes:
        middle, used = (used + size / 2) / total * sum(capacities), used + size
        devices.append(next(index for index in range(len(capacities)) if middle <= sum(capacities[: index + 1])))
    return devices


def move_to_devices(model: Any, config: TransformersConfig, places: Sequence[Place]) -> None:
    if config.needs_quantiser:
        return
    first, layers = places[0], decoder_layers(model)
    sizes = [sum(p.numel() for p in layer.parameters()) for layer in layers]
    homes = spread(sizes, model.num_parameters() - sum(sizes), [place.device.capacity() for place in places])
    mover = _Mover(keeps_linears=config.is_remote)
    for layer, home in zip(layers, homes, strict=True):
        mover.move(layer, places[home].kernels, decodes=True)
        if home:
            _lodge(layer, places[home], first)
    mover.head = model.get_output_embeddings()
    mover.move(model, first.kernels, decodes=False)


@cache
def weights_read_by(kind: type) -> frozenset[str]:
    """The children whose weights a module uses directly. They must stay what they are."""
    with suppress(OSError, TypeError):
        return frozenset(re.findall(r"(\w+)\.weight\b(?!\.(?:dtype|device))", inspect.getsource(kind)))
    return frozenset()


class _Mover:
    def __init__(self, keeps_linears: bool) -> None:
        self._keeps_linears = keeps_linears
        self._done: set[int] = set()
        self.head: nn.Module | None = None

    def move(self, module: Any, kernels: Kernels, decodes: bool) -> None:
        if id(module) in self._done:
            return
        self._done.add(id(module))
        module.vlm_kernels = kernels
        for name, child in list(module.named_children()):
            own_bits = kernels.head_bits if child is self.head else kernels.bits if decodes else None
            wants_packing = own_bits or (kernels.packs_weights and not self._keeps_linears)
            if type(child) is nn.Linear and wants_packing and name not in weights_read_by(module.__class__):
                pack = partial(kernels.decoder_linear if decodes else kernels.linear, bits=own_bits)
                place = kernels.head_linear if child is self.head else pack
                setattr(module, name, KernelLinear(place(child.weight, child.bias), kernels, child))
            elif type(child) is nn.Conv3d and child.stride == child.kernel_size and not any(child.padding):
                linear = kernels.linear(child.weight.flatten(1), child.bias)
                setattr(module, name, PatchProjection(linear, child.kernel_size, kernels.dtype))
            else:
                self.move(child, kernels, decodes)
        for name, weight in list(module.named_parameters(recurse=False)):
            if not hasattr(weight, "vlm_placed"):  # tied weights stay tied
                weight.vlm_placed = nn.Parameter(_placed(weight.data, kernels), requires_grad=False)
            setattr(module, name, weight.vlm_placed)
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _placed(buffer, kernels))


def _placed(tensor: Tensor, kernels: Kernels) -> Tensor:
    # In 16 bits, whatever transformers kept in float32 stays so.
    is_cast = tensor.is_floating_point() and (tensor.dtype != torch.float32 or kernels.dtype == torch.float32)
    return (tensor.to(kernels.dtype) if is_cast else tensor).to(kernels.device)


def _lodge(layer: nn.Module, away: Place, home: Place) -> None:
    """The layer's inputs travel to its device, and its outputs back."""

    def to(place: Place, other: Place) -> Callable[[Any], Any]:
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(
                place.kernels.device, place.kernels.dtype if tensor.dtype == other.kernels.dtype else tensor.dtype
            )

        def move_all(values: Any) -> Any:
            place.device.make_current()
            return tree_map_only(Tensor, move, values)

        return move_all

    there, back = to(away, home), to(home, away)
    layer.register_forward_pre_hook(lambda _, args, kwargs: there((args, kwargs)), with_kwargs=True)
    layer.register_forward_hook(lambda _, args, output: back(output))


def on_device(inputs: dict[str, Any], kernels: Kernels) -> dict[str, Any]:
    """Moves a processor's outputs, which travel as arrays, to the device."""

    def move(array: Any) -> Tensor:
        tensor = torch.from_numpy(array.copy())
        return (tensor.to(kernels.dtype) if tensor.is_floating_point() else tensor).to(kernels.device)

    return dict(tree_map_only(np.ndarray, move, inputs))
