"""The compiled kernels' KV cache and recurrent states, and a step's description of them."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch

from vlm.core.plan import Span
from vlm.devices.cpu import abi
from vlm.devices.cpu.library import Library
from vlm.devices.cpu.memory import untouched_bytes
from vlm.devices.cpu.panels import FORMATS
from vlm.devices.layers import DecoderLayer, DeltaHeads, DeltaRule, Heads, PoolShape, SelfAttention, blocks_of


def block_floats(heads: Heads, block_size: int, dtype: torch.dtype | None = None) -> int:
    """Returns the size of one layer of one block, in units of 4 bytes."""
    pages, padded_size = -(-block_size // abi.PAGE_TOKENS), heads.size + -heads.size % abi.PAGE_TOKENS
    return heads.kv * pages * abi.PAGE_TOKENS * (heads.size + padded_size) * (dtype or torch.float32).itemsize // 4


def state_floats(heads: DeltaHeads) -> int:
    tail, columns = (heads.taps - 1) * heads.channels, heads.value_size + -heads.value_size % abi.STRIP_COLUMNS
    return tail + -tail % abi.STRIP_COLUMNS + heads.value * heads.key_size * columns


class Caches:
    """Each layer's place in its pool. An entry keeps all its layers together, so memory fills from the front."""

    def __init__(
        self, library: Library, layers: Sequence[DecoderLayer], pool: PoolShape, dtype: torch.dtype | None
    ) -> None:
        self.format = FORMATS[dtype or torch.float32]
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


class PackedBatch:
    """A step's spans as the arrays that the kernels read."""

    def __init__(self, library: Library, spans: Sequence[Span]) -> None:
        self.columns = columns = {
            "query_starts": [0, *accumulate(map(len, spans))],
            "lengths": [span.end for span in spans],
            "table_starts": [0, *accumulate(len(span.blocks) for span in spans)],
            "blocks": list(chain.from_iterable(span.blocks for span in spans)),
            "window_blocks": [],
            "ends": [],
            "states": [slot for span in spans for slot in span.states],
            "adapters": [span.adapter for span in spans],
        }
        if spans[0].window_blocks:
            for span in spans:
                columns["window_blocks"] += [*span.window_blocks, *[0] * (len(span.blocks) - len(span.window_blocks))]
        if any(span.ahead for span in spans):
            columns["ends"] = list(chain.from_iterable(span.visible_ends() for span in spans))
        self._numbers = torch.from_numpy(np.fromiter(chain.from_iterable(columns.values()), np.int64))
        first, starts = library.address(self._numbers), accumulate(map(len, columns.values()), initial=0)
        addresses = [first + 8 * start if own else None for own, start in zip(columns.values(), starts, strict=False)]
        self.tokens, self.struct = columns["query_starts"][-1], abi.Batch(len(spans), *addresses[:4])
        self.decoder_arguments = abi.DecoderArguments(None, 0, self.struct, *addresses[4:])
