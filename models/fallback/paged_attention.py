"""The paged route's attention: transformers' layers call it, and it keeps their keys and values in blocks."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, DynamicCache

from vlm.devices.batch import ForwardBatch, Indices
from vlm.devices.batched import BatchedAttention
from vlm.devices.kernels import Kernels
from vlm.devices.layers import CacheSpec, Heads, PoolShape
from vlm.devices.paged import BlockTable, LayerCache
from vlm.devices.transfer import upload
from vlm.models.fallback.capture import REACH, UnknownMechanism

PAGED = "vlm_paged"
_ATTENDING = ("full_attention", "sliding_attention")
_MIXING = ("linear_attention", "conv")  # their state is not in the blocks
_HARMLESS = {"dropout", "position_ids", "use_cache", "cache_position", "output_attentions", "return_dict", "is_causal"}


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, **options: Any) -> tuple[Tensor, None]:
    return module.vlm_adapter.attend(module, *(x[0].transpose(0, 1) for x in (q, k, v)), **options)[None], None


AttentionInterface.register(PAGED, _attend)


@dataclass(frozen=True)
class _Shape:
    kernels: Kernels
    heads: Heads


class PagedAttentionAdapter:
    """Serves a transformers decoder's attention from the paged cache, and keeps its recurrent layers' states apart.

    Shapes are learnt from the first run, since they may vary by layer, whatever the config says.
    """

    def __init__(self, decoder: Any, layers: list[Any], kernels: Kernels) -> None:
        self._config, self._kernels = decoder.config, kernels
        self._layer_types = list(getattr(decoder.config, "layer_types", None) or ["full_attention"] * len(layers))
        if unknown := set(self._layer_types) - {*_ATTENDING, *_MIXING}:
            raise UnknownMechanism(f"it has {min(unknown)} layers")
        self.attending_layers = sum(kind in _ATTENDING for kind in self._layer_types)
        self._state_bytes: list[int] = []
        self.shapes: dict[Any, _Shape] = {}
        self._caches: dict[Any, LayerCache] = {}
        self._mixers = [
            _mixer_of(layer) for layer, kind in zip(layers, self._layer_types, strict=True) if kind in _MIXING
        ]
        for module in decoder.modules():
            module.vlm_adapter = self
        for mixer in self._mixers:
            mixer.forward = partial(self._mix, mixer.forward)

    def remove(self) -> None:
        for mixer in self._mixers:
            del mixer.forward

    def allocate(self, pool: PoolShape) -> None:
        self._pool, self._tables = pool, dict[torch.device, BlockTable]()
        self._caches = {module: self._new_cache(shape) for module, shape in self.shapes.items()}

    def measure_states(self, state: dict[str, Any]) -> None:
        """Learns the size of each recurrent layer's state from a sequence that has run."""
        caches = state["mixers"].layers if "mixers" in state else ()
        layers = [layer for layer, kind in zip(caches, self._layer_types, strict=False) if kind in _MIXING]
        held = ((x for x in tree_leaves(vars(layer)) if torch.is_tensor(x)) for layer in layers)
        self._state_bytes = [sum(x.nbytes for x in tensors) for tensors in held]

    def cache_specs(self, block_size: int, devices: list[Kernels]) -> list[CacheSpec]:
        def device_of(module: Any) -> int:
            return devices.index(getattr(module, "vlm_kernels", self._kernels))

        # The cache is torch's here, so its size is that of the plain kernels.
        attending = [
            CacheSpec(Kernels.block_bytes(shape.kernels, shape.heads, block_size), device=device_of(module))
            for module, shape in self.shapes.items()
        ]
        states = zip(self._mixers, self._state_bytes, strict=False)
        return attending + [CacheSpec(0, size, device_of(mixer), is_shareable=False) for mixer, size in states]

    def begin(self, batch: ForwardBatch) -> None:
        self._batch, self._slots = batch, batch.new_slots(self._pool.block_size)
        self._prepared: dict[Any, Any] = {}

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, scaling: float | None = None,
        sliding_window: int | None = None, softcap: float | None = None, **others: Any,
    ) -> Tensor:  # fmt: skip
        """Writes k and v to the cache, and attends. All are [tokens, heads, size]."""
        kernels, heads = getattr(module, "vlm_kernels", self._kernels), Heads(q.shape[1], k.shape[1], q.shape[2])
        if module not in self.shapes:
            unknown = [
                name
                for name, value in others.items()
                if name not in _HARMLESS and value is not None and value is not False
            ]
            if unknown or k.shape != v.shape:
                raise UnknownMechanism(f"its attention takes {unknown[0] if unknown else 'values of another size'}")
            self.shapes[module] = _Shape(kernels, heads)
            self._caches[module] = self._new_cache(self.shapes[module])
        cache, layer_type = self._caches[module], self._layer_types[module.layer_idx]
        window = self._window(layer_type, sliding_window)
        # The device's own operations are trusted only at the shape that they were checked at.
        if not kernels.is_checked_for(heads, bool(window)):
            kernels = Kernels(kernels.device, kernels.dtype, kernels.grows_cache)
        cache.reserve(int(self._slots.max()) // self._pool.block_size + 1)
        slots = self._once(("slots", q.device), lambda: upload(self._slots, q.device))
        kernels.kv_write(k.to(kernels.dtype), v.to(kernels.dtype), cache, slots)
        layout = (self._batch, self._pool.block_size, q.device)
        reach = self._once((layer_type, window), lambda: self._reach(layer_type, window))
        if softcap or reach is not None:
            attention = self._once(
                (layer_type, window, softcap, q.device), lambda: BatchedAttention(*layout, reach, softcap)
            )
        else:
            attention = self._once((kernels.attention, q.device), lambda: kernels.attention(*layout))
        scale = heads.size**-0.5 if scaling is None else scaling
        tables = self._once(("tables", q.device), lambda: self._block_table(q.device).prepare(self._batch)())
        return attention(q.to(kernels.dtype), cache, tables, scale, window)  # type: ignore[no-any-return]

    def _block_table(self, device: torch.device) -> BlockTable:
        return self._tables.setdefault(device, BlockTable(device))

    def _window(self, layer_type: str, given: int | None) -> int | None:
        """Some layers leave their window to the mask, and do not name it."""
        return given or (self._config.sliding_window if layer_type == "sliding_attention" else None)

    def _once(self, key: Any, make: Any) -> Any:
        if key not in self._prepared:
            self._prepared[key] = make()
        return self._prepared[key]

    def _new_cache(self, shape: _Shape) -> LayerCache:
        kernels = shape.kernels
        return LayerCache(
            self._pool.blocks,
            self._pool.block_size,
            shape.heads.kv,
            shape.heads.size,
            kernels.cache_dtype or kernels.dtype,
            kernels.device,
            kernels.grows_cache,
        )

    def _reach(self, layer_type: str, window: int | None) -> Indices | None:
        """Returns the first and last position that each row sees, if some image's tokens see each other."""
        names = (REACH + layer_type, REACH + "any layer")
        special = [
            (rows, features[name]) for rows, features in self._batch.images for name in names if name in features
        ]
        if not special:
            return None
        last = self._batch.positions
        reach = np.stack((last - window + 1 if window else np.zeros_like(last), last), axis=1)
        for rows, own in special:
            reach[rows] = own.cpu().numpy()
        return reach

    def _mix(
        self, forward: Any, hidden_states: Tensor, cache: None = None, attention_mask: None = None, **_: Any
    ) -> Tensor:
        """Runs a recurrent layer on each sequence's own rows and state."""
        outputs = []
        for row, _start, _end, tokens in self._batch.chunks():
            if "mixers" not in (state := self._batch.sequences[row].model_state):
                state["mixers"] = DynamicCache(config=self._config)
            outputs.append(forward(hidden_states[:, tokens], cache=state["mixers"]))
        return torch.cat(outputs, dim=1)


def _mixer_of(layer: Any) -> Any:
    found = [child for child in layer.children() if any(isinstance(part, torch.nn.Conv1d) for part in child.children())]
    if len(found) != 1:
        raise UnknownMechanism("its recurrent layers are of an unknown build")
    return found[0]
