"""A mixture's routing, the grouping of its picks and the sum of its results, each as one Triton launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.devices.cuda.matmul import Tiles, launch
from vlm.devices.matmul import Matrices, most_tiles
from vlm.devices.scaled import ScaledRows

_PICKS_AT_ONCE, _COLUMNS = 512, 512


@triton.jit
def _route(
    logits, scales, weights, picks,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, CHOSEN: tl.constexpr, PLACES: tl.constexpr,
    NORMALISES: tl.constexpr, HAS_SCALES: tl.constexpr,
):  # fmt: skip
    token, experts, places = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED), tl.arange(0, PLACES)
    scores = tl.load(logits + token * EXPERTS + experts, mask=experts < EXPERTS, other=float("-inf")).to(tl.float32)
    left = tl.exp(scores - tl.max(scores, axis=0))
    total = tl.sum(left, axis=0)
    chosen, best = tl.zeros([PLACES], tl.int32), tl.zeros([PLACES], tl.float32)
    for place in tl.static_range(CHOSEN):
        most = tl.max(left, axis=0)
        # Even logits that are not finite must pick an expert that exists.
        expert = tl.minimum(tl.min(tl.where(left == most, experts, PADDED), axis=0), EXPERTS - 1)
        chosen, best = tl.where(places == place, expert, chosen), tl.where(places == place, most, best)
        left = tl.where(experts == expert, -1.0, left)
    best /= tl.sum(best, axis=0) if NORMALISES else total
    if HAS_SCALES:
        best *= tl.load(scales + chosen).to(tl.float32)
    tl.store(weights + token * CHOSEN + places, best, mask=places < CHOSEN)
    tl.store(picks + token * CHOSEN + places, chosen, mask=places < CHOSEN)


def route(logits: Tensor, chosen: int, normalises: bool, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights, picks = (logits.new_empty(tokens, chosen, dtype=dtype) for dtype in (torch.float32, torch.int64))
    _route[(tokens,)](
        logits.contiguous(), weights if scales is None else scales, weights, picks,
        experts, triton.next_power_of_2(experts), chosen, triton.next_power_of_2(chosen), normalises,
        scales is not None, num_warps=1,
    )  # fmt: skip
    return weights, picks


@triton.jit(do_not_specialize=["count", "tiles"])
def _group(
    picks, order, tile_matrices, count, tiles,
    MATRICES: tl.constexpr, BINS: tl.constexpr, SIZE: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """A program lists one matrix's picks in its tiles. One more gives the spare tiles the number of no matrix."""
    matrix, step, bins = tl.program_id(0), tl.arange(0, AT_ONCE), tl.arange(0, BINS)
    counts = tl.zeros([BINS], tl.int32)
    for first in range(0, count, AT_ONCE):
        counts += tl.histogram(
            tl.load(picks + first + step, mask=first + step < count, other=MATRICES).to(tl.int32), BINS
        )
    own_tiles = (counts + SIZE - 1) // SIZE
    start = tl.sum(tl.where(bins < matrix, own_tiles, 0), axis=0)
    end = tl.where(matrix == MATRICES, tiles, start + tl.sum(tl.where(bins == matrix, own_tiles, 0), axis=0))
    for first in range(start, end, AT_ONCE):
        tl.store(tile_matrices + first + step, matrix, mask=first + step < end)
    if matrix < MATRICES:
        place = start * SIZE
        for first in range(0, count, AT_ONCE):
            is_own = tl.load(picks + first + step, mask=first + step < count, other=MATRICES) == matrix
            tl.store(order + place + tl.cumsum(is_own.to(tl.int32), axis=0) - 1, first + step, mask=is_own)
            place += tl.sum(is_own.to(tl.int32), axis=0)
        tl.store(order + place + step, count, mask=place + step < end * SIZE)  # the number of no pick


class TritonMatmul:
    """Sorts the picks into tiles that each have one matrix, and multiplies them all in one launch."""

    def __init__(self, picks: Tensor, matrices: int, few_rows: Tiles, many_rows: Tiles) -> None:
        self._count = count = len(picks)
        self._tiles = many_rows if count > 2 * few_rows.rows * matrices else few_rows
        tiles = most_tiles(count, matrices, size := self._tiles.rows)
        self._plan = picks.new_empty(tiles * size), picks.new_empty(tiles)
        bins = max(32, triton.next_power_of_2(matrices + 1))
        _group[(matrices + 1,)](picks.contiguous(), *self._plan, count, tiles, matrices, bins, size, _PICKS_AT_ONCE)

    def __call__(self, x: Tensor | ScaledRows, matrices: Matrices) -> Tensor:
        return launch(x, matrices, self._count, self._tiles, self._plan)


@triton.jit
def _sum_experts(results, weights, out, WIDTH: tl.constexpr, CHOSEN: tl.constexpr, COLUMNS: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for place in tl.static_range(CHOSEN):
        row = tl.load(results + (token * CHOSEN + place) * WIDTH + columns, mask=columns < WIDTH, other=0.0)
        total += row.to(tl.float32) * tl.load(weights + token * CHOSEN + place)
    tl.store(out + token * WIDTH + columns, total, mask=columns < WIDTH)


def sum_experts(results: Tensor, weights: Tensor) -> Tensor:
    tokens, chosen, width = results.shape
    out, grid = results.new_empty(tokens, width), (tokens, triton.cdiv(width, _COLUMNS))
    _sum_experts[grid](results.contiguous(), weights.contiguous(), out, width, chosen, _COLUMNS)
    return out
