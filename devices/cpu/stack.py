"""Runs every decoder layer in one call to the compiled kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from torch import Tensor, distributed

from vlm.devices.batch import ForwardBatch
from vlm.devices.cpu.cache import BatchArguments, Caches
from vlm.devices.cpu.library import Library
from vlm.devices.cpu.program import Program
from vlm.devices.layers import (
    DecoderLayer,
    LayerStack,
    PoolShape,
    Reduce,
    SelfAttention,
    StepInputs,
    adapter_count,
    blocks_of,
)

_FEWEST_ROWS = 512  # of the buffers, whose memory is taken only as far as it is used


class CompiledStack(LayerStack):
    """Runs every decoder layer on a batch, and owns the KV cache and the recurrent states."""

    def __init__(
        self,
        library: Library,
        layers: Sequence[DecoderLayer],
        pool: PoolShape,
        reduce: Reduce | None,
        caches: Caches,
    ) -> None:
        self._library, self._layers, self._pool, self._reduce, self._caches = library, layers, pool, reduce, caches
        self._programs: dict[bool, Program] = {}  # with and without the adapters' operations
        blocks = [block for _, block in blocks_of(layers)]
        self._width = next(len(block.norm.weight) for block in blocks if block.norm)
        self._angles = max((max(b.angles) + b.heads.size for b in blocks if isinstance(b, SelfAttention)), default=0)
        self._adapters = adapter_count(layers)

    def prepare(self, batch: ForwardBatch) -> Callable[[StepInputs], Tensor]:
        return partial(self._run, batch)

    def lend(self, kernels: object, layers: Sequence[DecoderLayer]) -> LayerStack:
        return CompiledStack(self._library, layers, self._pool, None, self._caches)

    def _run(self, batch: ForwardBatch, inputs: StepInputs) -> Tensor:
        self._check(batch, inputs)
        arguments, additions = BatchArguments(self._library, batch), inputs.additions
        inputs, tokens = replace(inputs, additions=None), batch.tokens
        program = self._program(inputs, bool(self._adapters and batch.adapters.any()))
        for name, rows in inputs.given().items():
            getattr(program.buffers, name)[:tokens] = rows
        hidden, sums = program.buffers.hidden[:tokens], program.partial_sums if self._reduce else {}
        after = {} if additions is None else dict(zip(program.layer_ends, additions.unbind(1), strict=False))
        for first, end in pairwise(sorted({0, *sums, *after, program.layer_ends[-1]})):
            program.run(arguments, first, end)
            if self._reduce and end in sums:
                self._reduce(sums[end][:tokens])
            if end in after:
                hidden += after[end]
        return hidden

    def _program(self, inputs: StepInputs, uses_adapters: bool) -> Program:
        program, tokens = self._programs.get(uses_adapters), len(inputs.hidden)
        if not program or len(program.buffers.hidden) < tokens:
            size = max(_FEWEST_ROWS, 1 << (tokens - 1).bit_length())
            buffers = inputs.map(lambda rows: rows.float().new_empty(size, *rows.shape[1:]))
            rank = distributed.get_rank() if self._reduce else 0
            program = Program(self._library, self._layers, self._caches, self._pool, buffers, rank, uses_adapters)
            self._programs[uses_adapters] = program
        return program

    def _check(self, batch: ForwardBatch, inputs: StepInputs) -> None:
        """The kernels trust their arguments, so a mistake must stop here."""
        pool, new = self._pool, tuple(batch.new_blocks)
        if (
            inputs.hidden.shape != (batch.tokens, self._width)
            or not inputs.cos.shape == inputs.sin.shape == (batch.tokens, self._angles)
            or batch.ends.max() > batch.blocks.shape[1] * pool.block_size
            or (len(new[0]) and batch.blocks[new].max() > pool.blocks)
            or (len(new[0]) and pool.window_blocks and batch.window_blocks[new].max() > pool.window_blocks)
            or batch.states.max() > pool.states
            or (batch.token_states is not None and batch.token_states.max() > pool.states)
            or (self._adapters and batch.adapters.max() >= self._adapters)
            or (batch.visible_ends is not None and (batch.visible_ends > batch.ends.repeat(batch.counts)).any())
        ):
            raise ValueError("the step's tensors and blocks do not match its batch")
