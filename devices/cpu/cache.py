"""The compiled kernels' KV cache and recurrent states, and a step's description of them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from vlm.devices.batch import ForwardBatch
from vlm.devices.cpu import abi
from vlm.devices.cpu.library import Library
from vlm.devices.cpu.memory import untouched_bytes
from vlm.devices.cpu.panels import CODE_FORMATS, FORMATS
from vlm.devices.layers import DecoderLayer, DeltaHeads, DeltaRule, Heads, PoolShape, SelfAttention, blocks_of


def block_floats(heads: Heads, block_size: int, dtype: torch.dtype | None = None) -> int:
    """Returns the size of one layer of one block, in units of 4 bytes."""
    pages, padded_size = -(-block_size // abi.PAGE_TOKENS), heads.size + -heads.size % abi.PAGE_TOKENS
    token_bytes = (heads.size + padded_size) * (dtype or torch.float32).itemsize + 8 * (dtype == torch.int8)
    return heads.kv * pages * abi.PAGE_TOKENS * token_bytes // 4


def state_floats(heads: DeltaHeads) -> int:
    tail, columns = (heads.taps - 1) * heads.channels, heads.value_size + -heads.value_size % abi.STRIP_COLUMNS
    return tail + -tail % abi.STRIP_COLUMNS + heads.value * heads.key_size * columns


class Caches:
    """Each layer's place in its pool. An entry keeps all its layers together, so memory fills from the front."""

    def __init__(
        self, library: Library, layers: Sequence[DecoderLayer], pool: PoolShape, dtype: torch.dtype | None
    ) -> None:
        self.format = CODE_FORMATS["int8"] if dtype == torch.int8 else FORMATS[dtype or torch.float32]
        full: dict[int, int] = {}
        windowed: dict[int, int] = {}
        states: dict[int, int] = {}
        for index, block in blocks_of(layers):
            if isinstance(block, DeltaRule):
                states[index] = state_floats(block.heads)
            elif isinstance(block, SelfAttention) and block.reuses is None:
                own = windowed if pool.blocks_for(block)[0] else full
                own[index] = block_floats(block.heads, pool.block_size, dtype)
        self._memory, self.rows = [], dict[int, Any]()
        for floats, entries in ((full, pool.blocks), (windowed, pool.window_blocks), (states, pool.states)):
            if stride := sum(floats.values()):
                self._memory.append(untouched_bytes(4 * stride * (entries + 1)))
                first = library.address(self._memory[-1])
                offsets = zip(floats, accumulate(floats.values(), initial=0), strict=False)
                self.rows |= {index: abi.Rows(first + 4 * offset, stride) for index, offset in offsets}


class BatchArguments:
    """A batch's arrays as the structs that the kernels read. It keeps them alive."""

    def __init__(self, library: Library, batch: ForwardBatch) -> None:
        columns = [batch.offsets, batch.ends, batch.rows * batch.blocks.shape[1], batch.states.ravel(), batch.adapters]
        optional = batch.visible_ends, batch.token_states
        columns += [np.zeros(0, np.int64) if values is None else values for values in optional]
        self._tensors = list(map(torch.from_numpy, (np.concatenate(columns), batch.blocks, batch.window_blocks)))
        first, blocks, window_blocks = map(library.address, self._tensors)
        places = list(accumulate([column.nbytes for column in columns], initial=first))
        self.tokens, self.struct = batch.tokens, abi.Batch(len(batch.rows), *places[:3], blocks)
        ends, token_states = (None if values is None else at for values, at in zip(optional, places[5:], strict=False))
        self.decoder_arguments = abi.DecoderArguments(
            None, 0, self.struct, window_blocks, ends, *places[3:5], token_states
        )
