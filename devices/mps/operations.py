"""torch's fused norm, and paged attention that reads the cache where it is."""

import functools
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices.batched import KernelDecodes
from vlm.devices.layers import Norm
from vlm.devices.paged import TILE_FIELDS, LayerCache

_TYPES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat"}
_LANES = 32  # of a SIMD group, on every Apple GPU
_SPLITS = 16  # of each sequence's keys, so that even one sequence fills the GPU
_NO_WINDOW = 2**30


def add_and_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    x = x if residual is None else x + residual
    return functional.rms_norm(x.contiguous(), norm.weight.shape, norm.weight, norm.eps), x


@functools.cache
def _library(dtype: torch.dtype, cache_dtype: torch.dtype, size: int) -> Any:
    constants = {"Value": _TYPES[dtype], "Cached": _TYPES[cache_dtype], "HEAD_SIZE": size}
    constants |= {"LANES": _LANES, "SPLITS": _SPLITS, "TILE_FIELDS": TILE_FIELDS}
    definitions = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    source = files("vlm.devices.mps").joinpath("attention.metal").read_text()
    return torch.mps.compile_shader(f"#include <metal_stdlib>\n{definitions}{source}")


class MetalDecodes(KernelDecodes):
    """Paged attention for one step: decodes in Metal, and prompts through SDPA, which is fused for them."""

    def __call__(self, q: Tensor, cache: LayerCache, tables: Tensor, scale: float, window: int | None) -> Tensor:
        q, out, (_, heads, size) = q.contiguous(), q.new_empty(q.shape), q.shape
        keys, values = cache.keys, cache.values
        if count := len(self._decodes):
            library, group = _library(q.dtype, keys.dtype, size), (_LANES, 1, 1)
            parts = q.new_empty(count, heads, _SPLITS, size + 2, dtype=torch.float32)
            numbers = heads, keys.shape[2], self._block_size, window or _NO_WINDOW, float(scale)
            threads = (_LANES * _SPLITS, heads, count)
            library.attend(
                q, keys, values, self._decode_plan, tables, parts, *numbers, threads=threads, group_size=group
            )
            library.join_splits(parts, self._decode_plan, out, heads, threads=(_LANES, heads, count), group_size=group)
        if len(self._prompts):
            self._by_sdpa(self._prompts, q, cache, scale, window, out)
        return out
