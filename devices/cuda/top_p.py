"""Finds top-p's cut-off in one launch, by searching its bits. A row stays in the L2 cache between the rounds."""

import torch
import triton
import triton.language as tl
from torch import Tensor

COLUMNS = (2048, 1024, 4096)


@triton.jit
def _cut_off(weights, shares, out, SIZE: tl.constexpr, COLUMNS: tl.constexpr):
    """Settles three bits in each round. Floats up to 1 have 30, and are in the order of those bits."""
    row, ways = tl.program_id(0).to(tl.int64), tl.arange(0, 8)
    found, wanted = tl.zeros([], tl.int32), tl.zeros([], tl.float32)
    for done in range(10):
        shift = 27 - 3 * done
        pivots = (found + (ways << shift)).to(tl.float32, bitcast=True)[:, None]
        sums = tl.zeros([8, COLUMNS], tl.float32)
        for first in range(0, SIZE, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            values = tl.load(weights + row * SIZE + columns, mask=columns < SIZE, other=0.0)
            sums += tl.where(values >= pivots, values, 0.0)
        mass = tl.sum(sums, axis=1)
        wanted = tl.maximum(wanted, tl.load(shares + row) * tl.max(mass, axis=0))  # the first round sees the whole row
        found += tl.max(tl.where(mass >= wanted, ways, 0), axis=0) << shift
    tl.store(out + row, found.to(tl.float32, bitcast=True))


def cut_off(weights: Tensor, shares: Tensor, columns: int = COLUMNS[0]) -> Tensor:
    out = torch.empty_like(shares := shares.contiguous())
    _cut_off[(len(weights),)](weights.contiguous(), shares, out, weights.shape[1], columns, num_warps=columns // 128)
    return out
