"""torch-npu's fused operations, apart from attention. They need CANN, but not NNAL."""

import importlib
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vlm.devices import reference
from vlm.devices.layers import Activation, Norm
from vlm.devices.matmul import Matrices, Multiply, MultiplyScaled, TiledMatmul, expand_both, expand_each_time
from vlm.devices.paged import LayerCache
from vlm.devices.quantised import Quantised
from vlm.devices.scaled import ScaledRows, Scaling, fitted

_MOST_SIDE = 65_536 - 64  # of a quantised matrix. An output layer is longer, and goes in parts


def ops() -> Any:
    return importlib.import_module("torch_npu")


def add_and_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    if residual is None:
        return ops().npu_rms_norm(x.contiguous(), norm.weight, norm.eps)[0], x
    normed, _, summed = ops().npu_add_rms_norm(x.contiguous(), residual.contiguous(), norm.weight, norm.eps)
    return normed, summed


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = (angles[None, :, None].contiguous() for angles in (cos, sin))
    return ops().npu_rotary_mul(_whole_rows(x)[None], cos, sin, "half")[0, :, : x.shape[1]]  # type: ignore[no-any-return]


def _whole_rows(x: Tensor) -> Tensor:
    """Queries and keys lie beside their values. Rotating a copy of those too is cheaper than a launch to part them."""
    (tokens, heads, size), row = x.shape, x.stride(0)
    is_inside = (x.storage_offset() + tokens * row) * x.element_size() <= x.untyped_storage().nbytes()
    if is_inside and x.stride()[1:] == (size, 1) and row % size == 0 and heads <= row // size <= 2 * heads:
        return x.as_strided((tokens, row // size, size), x.stride())
    return x.contiguous()


def swiglu(x: Tensor) -> Tensor:
    return ops().npu_swiglu(x.contiguous(), -1)  # type: ignore[no-any-return]


def write_kv(k: Tensor, v: Tensor, cache: LayerCache, slots: Tensor) -> None:
    ops().npu_scatter_pa_kv_cache(*torch.stack((k, v)), cache.keys, cache.values, slots, cache_mode="Norm")


def multiply_quantised(
    weight: Quantised, dtype: torch.dtype, device: torch.device, has_groups: bool = True
) -> Multiply:
    """Multiplies with Ascend's own matmul where the weight has a form that it takes. The 310P has no groups."""
    (outputs, groups, group), inputs = weight.codes.shape, weight.inputs
    is_int4 = weight.format == "int4"
    is_regular = weight.format != "float8" and weight.order is None and groups * group == inputs <= _MOST_SIDE
    if (
        not is_regular
        or (groups > 1 and group % 32)
        or (is_int4 and outputs % 8)
        or (not has_groups and (is_int4 or groups > 1))
    ):
        return expand_each_time(weight, dtype, device)

    def place(rows: slice) -> tuple[Tensor, Tensor, Tensor | None]:
        codes = weight.codes[rows].flatten(1)
        if is_int4:
            codes = ops().npu_convert_weight_to_int4pack(codes.T.int().contiguous().to(device))
        else:
            codes = codes.contiguous().to(device).T if groups == 1 else codes.T.contiguous().to(device)
        scales, offsets = (
            x[rows, :, 0].T.to(dtype).contiguous().to(device) for x in (weight.scales, -weight.zero_points())
        )
        return codes, scales, None if weight.zeros is None else offsets

    parts = [place(slice(first, first + _MOST_SIDE)) for first in range(0, outputs, _MOST_SIDE)]

    def multiply(x: Tensor) -> Tensor:
        product, size = ops().npu_weight_quant_batchmatmul, group if groups > 1 else 0
        results = [product(x.contiguous(), *part, antiquant_group_size=size) for part in parts]
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    return multiply


def activate_and_scale(y: Tensor, scaling: Scaling, activation: Activation | None, gated: bool) -> ScaledRows:
    y = swiglu(y) if gated and activation == "silu" else reference.activated(y, activation, gated)
    codes, scales = ops().npu_dynamic_quant(fitted(y, scaling).contiguous())
    return ScaledRows(codes, scales[:, None], y.dtype)


def multiply_scaled(weight: Quantised, dtype: torch.dtype, device: torch.device) -> MultiplyScaled:
    """Multiplies in int8, where the weight has one scale for each output."""
    if weight.codes.shape[1] > 1 or max(weight.shape) > _MOST_SIDE:
        return expand_both(weight, dtype, device)
    codes, scales = weight.codes.flatten(1).contiguous().to(device).T, weight.scales.flatten().float().to(device)
    return lambda x: ops().npu_quant_matmul(x.codes, codes, scales, pertoken_scale=x.scales[:, 0], output_dtype=dtype)


class AscendMatmul:
    """Sorts the rows by their matrix, and multiplies them all with Ascend's grouped matmul."""

    def __init__(self, picks: Tensor, matrices: int) -> None:
        self._picks, self._matrices = picks, matrices
        self._order = picks.float().argsort()  # integers would be sorted on the card's slow CPU
        self._counts = (picks[:, None] == torch.arange(matrices, device=picks.device)).sum(0)

    @cached_property
    def _tiled(self) -> TiledMatmul:
        return TiledMatmul(self._picks, self._matrices)

    def __call__(self, x: Tensor | ScaledRows, matrices: Matrices) -> Tensor:
        if matrices.format or isinstance(x, ScaledRows):  # its quantised forms are not ours
            return self._tiled(x, matrices)
        rows = x.index_select(0, self._order // (len(self._order) // len(x)))
        (results,) = ops().npu_grouped_matmul(
            [rows],
            [matrices.values.transpose(1, 2)],
            group_list=self._counts,
            split_item=2,
            group_type=0,
            group_list_type=1,
        )
        return torch.empty_like(results).index_copy_(0, self._order, results)
