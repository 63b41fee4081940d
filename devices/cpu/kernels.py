"""The kernel seam on the compiled CPU kernels. Weights keep their values, and all arithmetic is float32."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from vlm.core.plan import Span
from vlm.devices.batched import BatchedAttention
from vlm.devices.ceilings import MEMORY_BYTES, Ceilings, best_rate
from vlm.devices.compacted import Compacted
from vlm.devices.cpu import abi
from vlm.devices.cpu.library import Library
from vlm.devices.cpu.linear import ACTIVATIONS, PackedLinear, norm_struct
from vlm.devices.cpu.memory import Arena, untouched_bytes
from vlm.devices.kernels import Kernels
from vlm.devices.layers import Activation, DecoderLayer, Heads, Linear, Norm, PoolShape, Rotation
from vlm.devices.operations import Operations
from vlm.devices.stack import LayerStack, Reduce

_PROBE_OPERATIONS = 6 * 10**9  # for each thread


def _layer_floats(heads: Heads, block_size: int) -> int:
    """The size of one layer of one block."""
    pages, padded_size = -(-block_size // abi.PAGE_TOKENS), heads.size + -heads.size % abi.PAGE_TOKENS
    return heads.kv * pages * abi.PAGE_TOKENS * (heads.size + padded_size)


class _Batch:
    """An abi.Batch with the array that it points into."""

    def __init__(self, library: Library, spans: Sequence[Span]) -> None:
        columns = [
            [0, *accumulate(map(len, spans))],
            [span.end for span in spans],
            [0, *accumulate(len(span.blocks) for span in spans)],
            list(chain.from_iterable(span.blocks for span in spans)),
        ]
        self.tokens, self.highest_block = columns[0][-1], max(columns[-1])
        self._numbers = torch.from_numpy(np.fromiter(chain.from_iterable(columns), np.int64))
        first = library.address(self._numbers)
        self.struct = abi.Batch(len(spans), *(first + 8 * start for start in (0, *accumulate(map(len, columns[:-1])))))


class _CompiledStack:
    def __init__(
        self, library: Library, layers: Sequence[DecoderLayer], heads: Heads, pool: PoolShape, reduce: Reduce | None
    ) -> None:
        blocks, block_size = pool.blocks, pool.block_size
        self._library, self._layers, self._blocks, self._reduce = library, layers, blocks, reduce
        self._heads = abi.Heads(heads.query, heads.kv, heads.size, heads.size**-0.5)
        table = b"".join(bytes(self._layer_struct(layer)) for layer in layers)
        self._table = torch.frombuffer(bytearray(table), dtype=torch.uint8)
        # A block keeps all its layers together, so the memory in use is one stretch that grows from the front.
        floats = _layer_floats(heads, block_size)
        self._memory = untouched_bytes(4 * floats * len(layers) * blocks)
        self._cache = abi.Cache(library.address(self._memory), block_size, floats * len(layers), floats)

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, spans: Sequence[Span], additions: Tensor | None = None
    ) -> Tensor:
        batch, address = _Batch(self._library, spans), self._library.address
        hidden, cos, sin = (x.float().contiguous() for x in (hidden, cos, sin))
        # The kernels trust their arguments, so a mistake must stop here.
        if (
            hidden.shape != (batch.tokens, self._layers[0].attention_norm.weight.numel())
            or not cos.shape == sin.shape == (batch.tokens, self._heads.size)
            or batch.highest_block >= self._blocks
            or any(span.end > len(span.blocks) * self._cache.block_size for span in spans)
        ):
            raise ValueError("the step's tensors and blocks do not match its spans")
        arguments = abi.DecoderArguments(
            layers=address(self._table),
            layer_count=len(self._layers),
            hidden=address(hidden),
            heads=self._heads,
            activation=ACTIVATIONS["silu"],
            cos=address(cos),
            sin=address(sin),
            batch=batch.struct,
            cache=self._cache,
        )
        halves = 2 * len(self._layers)
        arguments.partial = bool(self._reduce and distributed.get_rank())
        after = {} if additions is None else {2 * layer + 2: rows for layer, rows in enumerate(additions)}
        pauses = range(halves + 1) if self._reduce else sorted({0, *after, halves})
        for arguments.first_half, arguments.end_half in pairwise(pauses):
            self._library.call("decoder", arguments)
            if self._reduce:
                self._reduce(hidden)
            if arguments.end_half in after:
                hidden += after[arguments.end_half]
        return hidden

    def _layer_struct(self, layer: DecoderLayer) -> Any:
        fields: dict[str, Any] = {"window": layer.window or 0}
        for name, part in vars(layer).items():
            if isinstance(part, Norm):
                fields[name] = norm_struct(self._library, part)
            elif isinstance(part, PackedLinear):
                fields[name] = part.matrix
        return abi.Layer(**fields)


class CompiledKernels(Kernels):
    """Runs whole layers and fused products on the compiled CPU kernels."""

    packs_weights = is_batch_invariant = True

    def __init__(self, library: Library, weight_dtype: torch.dtype | None = None) -> None:
        super().__init__(torch.device("cpu"), torch.float32, grow_cache=True, weight_dtype=weight_dtype)
        self.name = library.version
        self._library = library
        self._arena = Arena()
        self.operations = Operations(attention=BatchedAttention)  # for the paged route, whose cache is torch's

    def weight_bytes(self, stored: torch.dtype) -> int:
        return (self.weight_dtype or stored).itemsize

    def linear(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> Linear:
        placed_bias = None if bias is None else self.place(bias)
        return PackedLinear(self._library, self._arena, self._rounded(weight), placed_bias, gated, bits)

    def decoder_linear(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> Linear:
        placed_bias = None if bias is None else self.place(bias)
        return PackedLinear(self._library, self._arena, self._rounded(weight), placed_bias, gated, bits, compacts=True)

    def compacted_linear(self, weight: Compacted, bias: Tensor | None, gated: bool) -> Linear | None:
        if self.bits or self.weight_dtype not in (None, torch.bfloat16):
            return None
        return PackedLinear(self._library, self._arena, weight, None if bias is None else self.place(bias), gated, None)

    def decoder_weight_bytes(self, stored: torch.dtype) -> float:
        return 1.5 if (self.weight_dtype or stored) == torch.bfloat16 else self.weight_bytes(stored)

    def project(
        self,
        linear: Linear,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(linear, PackedLinear)
        return linear(x, activation, norm, residual)

    def vision_attention(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float, rotation: Rotation | None = None
    ) -> Tensor:
        if not q.shape == k.shape == v.shape or q.dtype != torch.float32 or sum(lengths) != len(q):
            return super().vision_attention(q, k, v, lengths, scale, rotation)
        (_, head_count, size), tokens = q.shape, max(lengths)
        address = self._library.address
        rows = [x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v)]
        # Each image is a sequence with one block, in a cache that lasts for this call.
        floats = _layer_floats(Heads(head_count, head_count, size), tokens)
        cache, out = q.new_empty(len(lengths) * floats), q.new_empty(q.shape)
        batch = _Batch(self._library, [Span(0, length, [image]) for image, length in enumerate(lengths)])
        arguments = abi.AttentionArguments(
            *(abi.HeadRows(address(x), x.stride(0), x.stride(1)) for x in rows),
            out=address(out),
            heads=abi.Heads(head_count, head_count, size, scale),
            batch=batch.struct,
            cache=abi.Cache(address(cache), tokens, floats, 0),
        )
        if rotation:
            cos, sin = (angles.float().contiguous() for angles in rotation)
            if not cos.shape == sin.shape == (len(q), size):
                raise ValueError("the rotation does not match the queries")
            arguments.cos, arguments.sin = address(cos), address(sin)
        self._library.call("attention", arguments)
        return out

    def ceilings(self) -> Ceilings:
        memory, result = untouched_bytes(MEMORY_BYTES).fill_(1), torch.zeros(1)

        def rate(amount: int, **work: int) -> float:
            arguments = abi.ProbeArguments(self._library.address(memory), self._library.address(result), **work)
            return best_rate(amount, lambda: self._library.call("probe", arguments))

        operations = _PROBE_OPERATIONS * torch.get_num_threads()
        return Ceilings(rate(operations, operations=operations), rate(MEMORY_BYTES, bytes=MEMORY_BYTES))

    def block_bytes(self, heads: Heads, block_size: int) -> int:
        return 4 * _layer_floats(heads, block_size)

    def layer_stack(
        self, layers: Sequence[DecoderLayer], heads: Heads, pool: PoolShape, reduce: Reduce | None = None
    ) -> LayerStack:
        return _CompiledStack(self._library, layers, heads, pool, reduce)
