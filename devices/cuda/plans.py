"""Cuts a step's tokens into kernels' tiles. A plan is padded with empty tiles, so steps of one size look alike."""

from collections.abc import Sequence

import numpy as np

from vlm.devices.batch import ForwardBatch, Indices, pack
from vlm.devices.paged import TILE_FIELDS


def padded_runs(count: int) -> int:
    """Rounds a number of prompts or images up to 8, 32, 128 and so on."""
    return max(8, 2 << 2 * ((count - 1).bit_length() // 2))


def cut(counts: Indices, size: int) -> tuple[Indices, Indices, Indices]:
    """Cuts runs of so many tokens into tiles. Returns each tile's run, its start within that, and its tokens."""
    tiles = -(-counts // size)
    runs, starts = np.arange(len(counts)).repeat(tiles), pack(np.zeros_like(tiles), tiles)[1] * size
    return runs, starts, np.minimum(size, counts[runs] - starts)


def padded_plan(fields: Indices, rows: int) -> Indices:
    plan = np.zeros((rows, fields.shape[1]), np.int32)
    plan[: len(fields)] = fields
    return plan


def prompt_plan(batch: ForwardBatch, size: int) -> Indices:
    """Returns the fields of the prompts' tiles. None lies across the edge of a bidirectional span."""
    sequences, span_ends = np.arange(len(batch.rows)).repeat(batch.counts), np.zeros(batch.tokens, np.int64)
    if batch.visible_ends is not None:
        span_ends = batch.visible_ends * (batch.visible_ends > batch.positions + 1)
    firsts = (np.diff(sequences, prepend=-1) | np.diff(span_ends, prepend=0)).nonzero()[0]
    is_prompt = batch.counts[sequences[firsts]] > 1
    runs, starts, tokens = cut(np.diff(firsts, append=batch.tokens)[is_prompt], size)
    own, span_end = sequences[rows := firsts[is_prompt][runs] + starts], span_ends[rows]
    positions = batch.starts[own] + rows - batch.offsets[own]
    keys, ahead = np.maximum(span_end, positions + tokens), np.maximum(0, span_end - positions)
    fields = np.column_stack((rows, tokens, positions, keys, own * batch.blocks.shape[1], ahead))
    # The longest start first, so that none is left to finish alone.
    return padded_plan(
        fields[np.argsort(-keys, kind="stable")], batch.tokens // size + padded_runs(int(is_prompt.sum()))
    )


def packed_plan(lengths: Sequence[int], size: int) -> Indices:
    """Returns the fields of the tiles of a tower's images or windows."""
    counts = np.asarray(lengths)
    runs, starts, tokens = cut(counts, size)
    fields, firsts = np.zeros((len(runs), TILE_FIELDS), np.int64), (counts.cumsum() - counts)[runs]
    fields[:, 0], fields[:, 1], fields[:, 3], fields[:, 4] = firsts + starts, tokens, counts[runs], firsts
    return padded_plan(fields, int(counts.sum()) // size + padded_runs(len(counts)))
