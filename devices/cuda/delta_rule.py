"""The gated delta rule in Triton. A program keeps some columns of one head's state in registers over all its tokens."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.devices.batch import ForwardBatch, Indices
from vlm.devices.cuda.plans import cut, padded_plan, padded_runs
from vlm.devices.delta_rule import StateCache
from vlm.devices.layers import DeltaRule
from vlm.devices.transfer import upload

_FIELDS = tl.constexpr(5)  # first row, tokens, whether it continues, the state to read, and the one to write
CHUNK_LEVELS = 4  # a prompt goes 16 tokens at a time
DECODE_COLUMNS, PROMPT_COLUMNS = (32, 16, 64), (16, 32)  # of a program. A chunk needs registers too
_CHANNELS = 128


@triton.jit
def _inputs(qkv, tails, fields, token, channel, stride, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """Loads a sequence's rows. Those before its first come from its tail."""
    first_row, tokens = tl.load(fields), tl.load(fields + 1)
    continues, source = tl.load(fields + 2), tl.load(fields + 3)
    token, inside = token[:, None], (channel < CHANNELS)[None, :]
    new = tl.load(
        qkv + (first_row + token) * stride + channel, mask=inside & (token >= 0) & (token < tokens), other=0.0
    )
    place = tails + ((source + 1) * (TAPS - 1) + token) * CHANNELS + channel
    return new.to(tl.float32) + tl.load(place, mask=inside & (token < 0) & (continues > 0), other=0.0).to(tl.float32)


@triton.jit
def _convolve(
    qkv, tails, weights, mixed, plan, tiles, stride,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    tile = tiles + 3 * tl.program_id(0)  # its sequence, its first token, and its number of tokens
    if tl.load(tile + 2) == 0:
        return
    fields = plan + tl.load(tile) * _FIELDS
    token, channel = tl.load(tile + 1) + tl.arange(0, TOKENS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros([TOKENS, WIDTH], tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(weights + tap * CHANNELS + channel, mask=channel < CHANNELS, other=0.0)
        total += _inputs(qkv, tails, fields, token + tap + 1 - TAPS, channel, stride, CHANNELS, TAPS) * weight
    wanted = (token < tl.load(fields + 1))[:, None] & (channel < CHANNELS)
    tl.store(mixed + (tl.load(fields) + token)[:, None] * CHANNELS + channel, total * tl.sigmoid(total), mask=wanted)


@triton.jit
def _keep_tail(
    qkv, tails, plan, stride, CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    fields, row = plan + tl.program_id(0) * _FIELDS, tl.arange(0, ROWS)
    if tl.load(fields + 1) == 0:
        return
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    tail = _inputs(qkv, tails, fields, tl.load(fields + 1) + row + 1 - TAPS, channel, stride, CHANNELS, TAPS)
    tl.debug_barrier()  # it may overwrite the rows that it has just read
    place = tails + (tl.load(fields + 4) * (TAPS - 1) + row)[:, None] * CHANNELS + channel
    tl.store(place, tail, mask=(row < TAPS - 1)[:, None] & (channel < CHANNELS))


@triton.jit
def _dot(a, b):
    return tl.dot(a, b, input_precision="tf32")  # as exact as the 16-bit inputs, and on tensor cores


@triton.jit
def _advance(
    mixed, rates, decays, time_biases, states, out, plan,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, COLUMNS: tl.constexpr, LEVELS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    fields, head = plan + tl.program_id(0) * _FIELDS, tl.program_id(1)
    first_row, tokens = tl.load(fields), tl.load(fields + 1).to(tl.int32)
    if tokens == 0:
        return
    key, column, step = tl.arange(0, PADDED), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, CHUNK)
    cell, is_cell = (head * KEY_SIZE + key)[:, None] * SIZE + column, (key < KEY_SIZE)[:, None] & (column < SIZE)
    source = states + tl.load(fields + 3) * HEADS * KEY_SIZE * SIZE
    state = tl.load(source + cell, mask=is_cell & (tl.load(fields + 2) > 0), other=0.0)
    for first in range(0, tokens, CHUNK):
        # One 64-bit address for the chunk, and 32-bit offsets from it, which take fewer registers.
        row, is_real, width = first_row + first, first + step < tokens, 2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE
        rows, own_rates = mixed + row * width + step[:, None] * width, rates + row * 2 * HEADS + step * 2 * HEADS + head
        own_key, is_key = head // (HEADS // KEY_HEADS) * KEY_SIZE + key, is_real[:, None] & (key < KEY_SIZE)
        q = tl.load(rows + own_key, mask=is_key, other=0.0)
        k = tl.load(rows + KEY_HEADS * KEY_SIZE + own_key, mask=is_key, other=0.0)
        q *= tl.rsqrt((tl.sum(q * q, axis=1) + 1e-6) * KEY_SIZE)[:, None]
        k *= tl.rsqrt(tl.sum(k * k, axis=1) + 1e-6)[:, None]
        is_value = is_real[:, None] & (column < SIZE)
        v = tl.load(rows + 2 * KEY_HEADS * KEY_SIZE + head * SIZE + column, mask=is_value, other=0.0)
        beta = tl.sigmoid(tl.load(own_rates, mask=is_real, other=0.0).to(tl.float32))[:, None]
        time = tl.load(own_rates + HEADS, mask=is_real, other=0.0) + tl.load(time_biases + head)
        softplus = tl.maximum(time, 0) + tl.log(1 + tl.exp(-tl.abs(time)))
        decay = tl.where(is_real, tl.load(decays + head) * softplus, 0.0)
        whole = tl.sum(decay, axis=0)
        if CHUNK == 1:
            state *= tl.exp(whole)
            state += tl.trans(k) * (beta * (v - tl.sum(tl.trans(k) * state, axis=0)[None, :]))
            result = tl.sum(tl.trans(q) * state, axis=0)[None, :]
        else:  # as `_chunk` in devices/delta_rule.py
            # The long matmuls are in float16, which has tf32's precision in half the registers.
            narrow: tl.constexpr = tl.float32 if out.dtype.element_ty == tl.float32 else tl.float16
            queries, keys, held = q.to(narrow), k.to(narrow), state.to(narrow)
            read, scores = _dot(queries, held), _dot(queries, tl.trans(keys))
            recalled, overlaps = _dot(keys, held), _dot(keys, tl.trans(keys))
            total, later, earlier = tl.cumsum(decay, axis=0), step[:, None], step[None, :]
            fading = tl.where(later >= earlier, tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)
            lower, inverse = beta * overlaps * fading, (later == earlier).to(tl.float32)
            for level in range(LEVELS):
                joins = ((later >> level) % 2 == 1) & ((later >> level) == (earlier >> level) + 1)
                inverse -= _dot(_dot(inverse, tl.where(joins, lower, 0.0)), inverse)
            kept = tl.exp(total)[:, None]
            written = _dot(inverse, beta * (v - kept * recalled))
            result = kept * read + _dot(scores * fading, written)
            state = state * tl.exp(whole) + _dot(tl.trans(keys), (written * tl.exp(whole - total)[:, None]).to(narrow))
        tl.store(out + (row * HEADS + head) * SIZE + (step[:, None] * HEADS * SIZE + column), result, mask=is_value)
    tl.store(states + tl.load(fields + 4) * HEADS * KEY_SIZE * SIZE + cell, state, mask=is_cell)


class TritonRecurrence:
    """Advances the decodes in three launches, and the prompts in three more."""

    def __init__(self, batch: ForwardBatch, device: torch.device, decodes: int, prompts: int, levels: int) -> None:
        """A prompt goes 2**levels tokens at a time. Without tensor cores, a chunk would not fit in the registers."""
        counts, is_decode = batch.counts, batch.counts == 1
        fields = np.column_stack((batch.offsets[:-1], counts, batch.starts > 0, batch.states))

        def planned(own: Indices, room: int, tiles: int, levels: int, columns: int) -> tuple[Tensor, Tensor, int, int]:
            plans = (
                padded_plan(own, room).astype(np.int64),
                padded_plan(np.column_stack(cut(own[:, 1], 1 << levels)), tiles),
            )
            return upload(plans[0], device), upload(plans[1], device), levels, columns

        self._plans = [planned(fields[is_decode], len(counts), len(counts), 0, decodes)]
        if not is_decode.all():
            room = padded_runs(len(own := fields[counts > 1]))
            self._plans.append(planned(own, room, (batch.tokens >> levels) + room, levels, prompts))

    def __call__(self, qkv: Tensor, rates: Tensor, layer: DeltaRule, cache: StateCache) -> Tensor:
        heads, tails, strips = layer.heads, cache.tails, triton.cdiv(layer.heads.channels, _CHANNELS)
        mixed, out = (
            qkv.new_empty(qkv.shape, dtype=torch.float32),
            qkv.new_empty(len(qkv), heads.value, heads.value_size),
        )
        shape = qkv.stride(0), heads.channels, heads.taps
        for plan, tiles, levels, columns in self._plans:
            chunk = 1 << levels
            _convolve[(len(tiles), strips)](qkv, tails, layer.convolution, mixed, plan, tiles, *shape, chunk, _CHANNELS)
            _keep_tail[(len(plan), strips)](qkv, tails, plan, *shape, triton.next_power_of_2(heads.taps), _CHANNELS)
            _advance[(len(plan), heads.value, triton.cdiv(heads.value_size, columns))](
                mixed, rates.contiguous(), layer.decay, layer.time_bias, cache.matrices, out, plan,
                heads.key, heads.value, heads.key_size, heads.value_size,
                max(16, triton.next_power_of_2(heads.key_size)), columns, levels, chunk,
                num_stages=1, num_warps=8 if levels else 4,
            )  # fmt: skip
        return out
