"""One Triton kernel for all that lies between a layer's projection and its attention: norms, rotary, the KV write."""

import triton
import triton.language as tl
from torch import Tensor

from vlm.devices.cuda.elementwise import dense_heads
from vlm.devices.cuda.rounding import scale_for, to_fp8
from vlm.devices.layers import Norm, Rotation, SelfAttention
from vlm.devices.paged import LayerCache

WARPS = (4, 2, 8)


@triton.jit
def _loaded(
    x, weight, eps, cos, sin,
    HEADS: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    NORMS: tl.constexpr, ROTATES: tl.constexpr,
):  # fmt: skip
    """Returns one token's heads, normed and rotated, in float32."""
    heads, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    in_head, partners = columns < SIZE, (columns + SIZE // 2) % SIZE
    values = tl.load(x + heads * SIZE + columns, mask=(heads < HEADS) & in_head, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=1) / SIZE + eps)[:, None]
    if NORMS:
        values *= scale * tl.load(weight + columns, mask=in_head, other=0.0).to(tl.float32)
    if ROTATES:
        others = tl.load(x + heads * SIZE + partners, mask=(heads < HEADS) & in_head, other=0.0).to(tl.float32)
        if NORMS:
            others *= scale * tl.load(weight + partners).to(tl.float32)
        sines = tl.load(sin + columns, mask=in_head, other=0.0).to(tl.float32)
        values *= tl.load(cos + columns, mask=in_head, other=0.0).to(tl.float32)
        values += others * tl.where(columns < SIZE // 2, -sines, sines)
    return values


@triton.jit
def _store(
    values, target, scales, row,
    HEADS: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, IS_FP8: tl.constexpr,
):  # fmt: skip
    heads, columns = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    places, inside = (
        target + (row * HEADS + heads)[:, None] * SIZE + columns,
        (heads < HEADS)[:, None] & (columns < SIZE),
    )
    if IS_FP8:
        scale = scale_for(tl.max(tl.abs(values), axis=1), True)
        tl.store(scales + (row * HEADS + heads) * 2, scale, mask=heads < HEADS)
        tl.store(places, to_fp8(values / scale[:, None]), mask=inside)
    else:
        tl.store(places, values, mask=inside)


@triton.jit
def _prepare_heads(
    q, k, v, q_weight, k_weight, v_weight, cos, sin, out, keys, values, scales, slots,
    q_stride, k_stride, v_stride, angle_stride, q_angles, k_angles, q_eps, k_eps, v_eps,
    HEADS: tl.constexpr, ROWS: tl.constexpr, KV_HEADS: tl.constexpr, KV_ROWS: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, NORMS_Q: tl.constexpr, NORMS_K: tl.constexpr, NORMS_V: tl.constexpr,
    ROTATES: tl.constexpr, IS_FP8: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    cos, sin = cos + token * angle_stride, sin + token * angle_stride
    if HEADS > 0:
        queries = _loaded(
            q + token * q_stride, q_weight, q_eps, cos + q_angles, sin + q_angles,
            HEADS, ROWS, SIZE, PADDED, NORMS_Q, ROTATES,
        )  # fmt: skip
        _store(queries, out, scales, token, HEADS, ROWS, SIZE, PADDED, False)
    if KV_HEADS > 0:
        slot = tl.load(slots + token)
        key = _loaded(
            k + token * k_stride, k_weight, k_eps, cos + k_angles, sin + k_angles,
            KV_HEADS, KV_ROWS, SIZE, PADDED, NORMS_K, ROTATES,
        )  # fmt: skip
        _store(key, keys, scales, slot, KV_HEADS, KV_ROWS, SIZE, PADDED, IS_FP8)
        value = _loaded(
            v + token * v_stride, v_weight, v_eps, cos, sin, KV_HEADS, KV_ROWS, SIZE, PADDED, NORMS_V, False
        )
        _store(value, values, scales + 1, slot, KV_HEADS, KV_ROWS, SIZE, PADDED, IS_FP8)


def _launch(
    parts: list[Tensor], norms: tuple[Norm | None, ...], rotation: Rotation | None, angles: tuple[int, int],
    cache: LayerCache | None, slots: Tensor | None, warps: int,
) -> Tensor:  # fmt: skip
    """Takes the queries, keys and values, of which either side may have no heads. Returns the new queries."""
    unused = dense_heads(max(parts, key=Tensor.numel))
    q, k, v = (dense_heads(part) if part.numel() else unused for part in parts)
    (tokens, heads, size), kv_heads = parts[0].shape, parts[1].shape[1]
    out = q.new_empty(tokens, max(1, heads), size)
    cos, sin = (unused, unused) if rotation is None else rotation
    if rotation and not cos.stride() == sin.stride() == (cos.stride(0), 1):
        cos, sin = cos.contiguous(), sin.contiguous()
    cached = (cache.keys, cache.values, cache.scales, slots) if cache else (None,) * 4
    _prepare_heads[(tokens,)](
        q, k, v, *(norm.weight if norm else unused for norm in norms), cos, sin, out,
        *(unused if tensor is None else tensor for tensor in cached),
        q.stride(0), k.stride(0), v.stride(0), cos.stride(0), *angles, *(norm.eps if norm else 1.0 for norm in norms),
        heads, triton.next_power_of_2(max(1, heads)), kv_heads, triton.next_power_of_2(max(1, kv_heads)),
        size, triton.next_power_of_2(size), *map(bool, norms), rotation is not None, cached[2] is not None,
        num_warps=warps,
    )  # fmt: skip
    return out


def rotate_and_cache(
    block: SelfAttention, rows: Tensor, rotation: Rotation, cache: LayerCache, slots: Tensor, warps: int = WARPS[0]
) -> Tensor:
    norms = block.q_norm, block.k_norm, block.v_norm
    return _launch(block.split(rows), norms, rotation, block.angles, cache, slots, warps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, warps: int = WARPS[0]) -> Tensor:
    return _launch([x, x[:, :0], x[:, :0]], (None,) * 3, (cos, sin), (0, 0), None, None, warps)


def write_kv(k: Tensor, v: Tensor, cache: LayerCache, slots: Tensor) -> None:
    _launch([k[:, :0], k, v], (None,) * 3, None, (0, 0), cache, slots, WARPS[0])
