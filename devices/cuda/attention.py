"""One Triton attention kernel: paged and causal for the decoder, packed and unmasked for vision towers.

A program takes a tile: a few tokens of one sequence, with all the query heads that share one KV head, so that each key
is read once. Lengths and tables live in a device buffer, which lets a recorded graph run on new ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.devices.batch import ForwardBatch
from vlm.devices.batched import KernelDecodes
from vlm.devices.cuda.elementwise import dense_heads
from vlm.devices.cuda.flash import FlashPrompts, FlashWithin
from vlm.devices.cuda.plans import packed_plan, prompt_plan
from vlm.devices.cuda.rounding import from_fp8
from vlm.devices.layers import Heads
from vlm.devices.paged import TILE_FIELDS, Attention, LayerCache, decode_plan
from vlm.devices.reference import PackedAttention
from vlm.devices.transfer import frozen, upload


class Tiles(NamedTuple):
    """A program's rows, and the keys in one step of its loop, for heads of up to 128. Larger heads get fewer."""

    rows: int
    keys: int
    warps: int
    stages: int


DECODES = (Tiles(16, 64, 4, 2), Tiles(16, 32, 2, 3), Tiles(16, 64, 4, 3), Tiles(16, 128, 8, 2))  # tl.dot needs 16
PROMPTS = (Tiles(128, 32, 8, 2), Tiles(128, 64, 8, 2), Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 3))
# Where tensor cores read from shared memory, that leaves registers for more keys.
HOPPER_PROMPTS = (Tiles(128, 64, 8, 2), Tiles(128, 64, 8, 3), Tiles(128, 128, 8, 2), Tiles(64, 64, 4, 3))
WINDOWS = (Tiles(64, 32, 4, 2), Tiles(64, 64, 4, 1), Tiles(32, 64, 4, 1))
FLASH = "flash"  # in place of tiles: torch's own attention
_WITHOUT_TENSOR_CORES = Tiles(16, 16, 4, 2)  # more would not fit in the registers
_TILE_FIELDS = tl.constexpr(TILE_FIELDS)
_BUSY_PROGRAMS = 512  # with fewer, a large GPU is idle in part, so decode splits the keys
_FEWEST_SPLITS, _MOST_SPLITS = 2, 32  # a large batch splits too, or its longest sequence would finish alone
_LONGEST_WINDOW = 64  # of a tower
_NO_WINDOW = 2**30


@triton.jit(do_not_specialize=["window"])
def _attend(
    q, keys, values, kv_scales, out, log_totals, plan, tables, q_stride, k_stride, v_stride, scale, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SPLIT: tl.constexpr, IS_FP8: tl.constexpr,
):  # fmt: skip
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    fields = plan + tile * _TILE_FIELDS
    first_row, tokens, position = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    end, offset, ahead = tl.load(fields + 3), tl.load(fields + 4), tl.load(fields + 5)
    start = tl.maximum(position + 1 - window, 0)
    if SPLIT:
        share = tl.cdiv(tl.cdiv(end - start, tl.num_programs(2)), KEYS) * KEYS
        start += split * share
        end = tl.minimum(end, start + share)

    token, head = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    row, columns = (first_row + token).to(tl.int64), tl.arange(0, PADDED)[None, :]
    is_real = (token < tokens)[:, None] & (columns < SIZE)
    queries = tl.load(q + (row * q_stride + head * SIZE)[:, None] + columns, mask=is_real, other=0.0)
    best = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row which sees no key makes no NaN
    total = tl.zeros([ROWS], tl.float32)
    attended = tl.zeros([ROWS, PADDED], tl.float32)
    for first_key in range(start, end, KEYS):
        key = first_key + tl.arange(0, KEYS)
        inside = key < end
        if BLOCK_SIZE > 0:
            block = tl.load(tables + offset + key // BLOCK_SIZE, mask=inside, other=0)
            slot = block.to(tl.int64) * BLOCK_SIZE + key % BLOCK_SIZE
            age = (position + token)[:, None] - key[None, :]
            visible = inside[None, :] & (age >= -ahead) & (age < window)
        else:
            slot = (offset + key).to(tl.int64)
            visible = inside[None, :]
        wanted = inside[:, None] & (columns < SIZE)
        k = tl.load(keys + (slot * k_stride + kv_head * SIZE)[:, None] + columns, mask=wanted, other=0)
        v = tl.load(values + (slot * v_stride + kv_head * SIZE)[:, None] + columns, mask=wanted, other=0)
        if IS_FP8:
            pairs = kv_scales + (slot * (HEADS // GROUP) + kv_head) * 2
            k = from_fp8(k).to(tl.float32) * tl.load(pairs, mask=inside, other=0.0)[:, None]
            v = from_fp8(v).to(tl.float32) * tl.load(pairs + 1, mask=inside, other=0.0)[:, None]
        k, v = k.to(queries.dtype), v.to(queries.dtype)
        scores = tl.where(visible, tl.dot(queries, tl.trans(k), input_precision="ieee") * scale, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, axis=1))
        weights, fading = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        total = total * fading + tl.sum(weights, axis=1)
        attended = tl.dot(weights.to(v.dtype), v, attended * fading[:, None], input_precision="ieee")
        best = new_best

    total = tl.maximum(total, 1e-30)
    target = row * HEADS + head
    if SPLIT:
        target = (tile * HEADS + head).to(tl.int64) * tl.num_programs(2) + split
        tl.store(log_totals + target, best + tl.log(total), mask=token < tokens)
    tl.store(out + target[:, None] * SIZE + columns, attended / total[:, None], mask=is_real)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts,
    log_totals,
    plan,
    out,
    splits,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    MOST: tl.constexpr,
):
    tile, head = tl.program_id(0), tl.program_id(1)
    if tl.load(plan + tile * _TILE_FIELDS + 1) == 0:
        return
    split, columns = tl.arange(0, MOST), tl.arange(0, PADDED)
    source = (tile * HEADS + head).to(tl.int64) * splits + split
    logs = tl.load(log_totals + source, mask=split < splits, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs, axis=0))
    wanted = (split < splits)[:, None] & (columns < SIZE)[None, :]
    attended = tl.load(parts + source[:, None] * SIZE + columns[None, :], mask=wanted, other=0.0)
    joined = tl.sum(attended * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    row = tl.load(plan + tile * _TILE_FIELDS).to(tl.int64)
    tl.store(out + (row * HEADS + head) * SIZE + columns, joined, mask=columns < SIZE)


def _fitted(tiles: Tiles, size: int, group: int, is_fp8: bool = False) -> Tiles:
    """Shrinks tiles until a program's sums stay in its registers, and its keys within shared memory."""
    excess = max(1, triton.next_power_of_2(size) // 128)
    rows = max(16, tiles.rows // (excess**2 * (1 + is_fp8)), triton.next_power_of_2(group))
    keys = max(16, tiles.keys // excess)
    warps = 8 if rows * excess >= 64 and excess > 1 else tiles.warps
    return Tiles(rows, keys, warps, tiles.stages)


def _launch(
    q: Tensor, keys: Tensor, values: Tensor, kv_scales: Tensor | None, out: Tensor, plan: Tensor, tables: Tensor,
    scale: float, window: int | None, block_size: int, tiles: Tiles, splits: int = 1,
) -> None:  # fmt: skip
    """keys and values are [slots, heads, size]."""
    (_, heads, size), count = q.shape, len(plan)
    kv_heads, padded = keys.shape[1], max(16, triton.next_power_of_2(size))
    parts = log_totals = out
    if splits > 1:
        parts = q.new_empty(count, heads, splits, size, dtype=torch.float32)
        log_totals = q.new_empty(count, heads, splits, dtype=torch.float32)
    _attend[(count, kv_heads, splits)](
        q, keys, values, q if kv_scales is None else kv_scales, parts, log_totals, plan, tables,
        q.stride(0), keys.stride(0), values.stride(0), scale, window or _NO_WINDOW, heads, heads // kv_heads, size,
        padded, block_size, tiles.rows, max(16, tiles.keys * 2 // max(2, keys.itemsize)), splits > 1,
        kv_scales is not None, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    if splits > 1:
        _join_splits[(count, heads)](parts, log_totals, plan, out, splits, heads, size, padded, _MOST_SPLITS)


def _attend_paged(
    q: Tensor, cache: LayerCache, tables: Tensor, scale: float, window: int | None, out: Tensor, plan: Tensor,
    tiles: Tiles, is_decode: bool,
) -> None:  # fmt: skip
    _, block_size, kv_heads, size = cache.keys.shape
    tiles = _fitted(tiles, size, q.shape[1] // kv_heads, cache.scales is not None)
    splits = max(_FEWEST_SPLITS, min(_MOST_SPLITS, _BUSY_PROGRAMS // (len(plan) * kv_heads))) if is_decode else 1
    cached = cache.keys.flatten(0, 1), cache.values.flatten(0, 1), cache.scales
    _launch(dense_heads(q), *cached, out, plan, tables, scale, window, block_size, tiles, splits)


class TritonDecodes(KernelDecodes):
    """Paged attention for one step: decodes in Triton, and prompts through SDPA.

    This is for float32, and for cards before Ampere. Triton would use no tensor cores for their prompts.
    """

    def __call__(self, q: Tensor, cache: LayerCache, tables: Tensor, scale: float, window: int | None) -> Tensor:
        out = q.new_empty(q.shape)
        if len(self._decodes):
            _attend_paged(q, cache, tables, scale, window, out, self._decode_plan, _WITHOUT_TENSOR_CORES, True)
        if len(self._prompts):
            self._by_sdpa(self._prompts, q, cache, scale, window, out)
        return out


class TritonAttention(Attention):
    """Paged attention for one step. Its plans' shapes follow only the step's size, so that a graph can hold it."""

    def __init__(
        self, batch: ForwardBatch, block_size: int, device: torch.device,
        heads: Sequence[Heads], is_fp8: bool, decodes: Tiles, prompts: Tiles | str,
    ) -> None:  # fmt: skip
        """`heads` has each kind among the layers that will call it."""
        super().__init__(batch, block_size, device)
        self._decode_tiles, self._prompt_tiles = decodes, prompts if isinstance(prompts, Tiles) else PROMPTS[0]
        plan, is_decode = decode_plan(batch, np.arange(len(batch.rows))), batch.counts == 1
        plan[~is_decode] = 0  # the other sequences' tiles are empty
        self._decode_plan, self._prompt_plans = upload(plan, device), dict[Heads, Tensor]()
        for kind in () if is_decode.all() else heads:
            group = kind.query // kind.kv
            tokens = _fitted(self._prompt_tiles, kind.size, group, is_fp8).rows // group
            self._prompt_plans[kind] = upload(prompt_plan(batch, tokens), device)
        takes_flash = prompts == FLASH and self._prompt_plans and FlashPrompts.suits(batch)
        self._flash = FlashPrompts(batch, block_size, device) if takes_flash else None

    def __call__(self, q: Tensor, cache: LayerCache, tables: Tensor, scale: float, window: int | None) -> Tensor:
        # A window's older blocks may have passed to another sequence, so only the kernel that skips them reads those.
        if self._flash and not window:
            out = self._flash(q, cache, scale)
        else:
            out = q.new_empty(q.shape)
            if self._prompt_plans:
                plan = self._prompt_plans[Heads(q.shape[1], *cache.keys.shape[2:])]
                _attend_paged(q, cache, tables, scale, window, out, plan, self._prompt_tiles, False)
        _attend_paged(q, cache, tables, scale, window, out, self._decode_plan, self._decode_tiles, True)
        return out


class TritonWithin(PackedAttention):
    """A tower's attention, whose heads each have keys of their own."""

    def __init__(self, lengths: Sequence[int], device: torch.device, size: int, tiles: Tiles) -> None:
        super().__init__(lengths, device)
        self._tiles = frozen(_fitted(tiles, size, 1))
        self._plan = upload(packed_plan(lengths, self._tiles.rows), device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        out, (q, k, v) = q.new_empty(q.shape), map(dense_heads, (q, k, v))
        _launch(q, k, v, None, out, self._plan, self._plan, scale, None, 0, self._tiles)
        return out


def attention_within(
    lengths: Sequence[int], device: torch.device, size: int, images: Tiles | str, windows: Tiles | str
) -> PackedAttention:
    tiles = windows if max(lengths) <= _LONGEST_WINDOW else images
    return TritonWithin(lengths, device, size, tiles) if isinstance(tiles, Tiles) else FlashWithin(lengths, device)
