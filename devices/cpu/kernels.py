"""The compiled CPU kernels. All arithmetic is float32, unless a subclass narrows it."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from vlm.devices.batch import Chunk, ForwardBatch
from vlm.devices.batched import BatchedAttention
from vlm.devices.ceilings import MEMORY_BYTES, Ceilings, best_rate
from vlm.devices.compacted import Compacted
from vlm.devices.cpu import abi
from vlm.devices.cpu.cache import BatchArguments, Caches, block_floats, state_floats
from vlm.devices.cpu.library import Library
from vlm.devices.cpu.linear import PackedLinear, PackedStack, rows_struct
from vlm.devices.cpu.memory import Arena, untouched_bytes
from vlm.devices.cpu.shortlist import Shortlist
from vlm.devices.cpu.stack import CompiledStack
from vlm.devices.kernels import Kernels
from vlm.devices.layers import (
    Activation,
    DecoderLayer,
    DeltaHeads,
    Heads,
    LayerStack,
    Linear,
    Norm,
    PoolShape,
    Reduce,
    Rotation,
    Table,
)
from vlm.devices.quantised import Quantised, Weight, quantise
from vlm.devices.reference import PackedAttention

_PROBE_OPERATIONS = 6 * 10**9  # for each thread
_FEWEST_NARROWED = 128  # for fewer tokens, rounding the keys costs more than it saves


class CompiledKernels(Kernels):
    """Runs whole layers and fused matmuls on the compiled CPU kernels."""

    packs_weights = quantises_tables = has_int8_cache = keep_every_state = True

    def __init__(self, library: Library, weight_dtype: torch.dtype | None = None) -> None:
        super().__init__(torch.device("cpu"), torch.float32, grow_cache=True, weight_dtype=weight_dtype)
        self.name = library.version
        self._library = library
        self._arena, self._shortlists = Arena(), dict[PackedLinear, Shortlist]()
        self._probed = "operations"  # the field of ProbeArguments for its arithmetic
        self.attention = BatchedAttention  # for the paged route, whose cache is torch's

    def weight_bytes(self, stored: torch.dtype) -> float:
        return (self.weight_dtype or stored).itemsize

    def linear(
        self, weight: Weight, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> Linear:
        return self._packed(self._prepared(weight, bits), bias, gated, compacts=False)

    def decoder_linear(
        self, weight: Weight, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> PackedLinear:
        return self._packed(self._prepared(weight, bits), bias, gated)

    def table(self, weight: Tensor) -> Table:
        return self.decoder_linear(weight, bits=self.head_bits)

    def stacked(
        self, matrices: Iterable[Sequence[Weight]], gated: bool = False, bits: int | None = None
    ) -> PackedStack:
        return PackedStack([self.decoder_linear(self._as_one(parts), None, gated, bits) for parts in matrices])

    def compacted_linear(self, weight: Compacted, bias: Tensor | None, gated: bool) -> Table | None:
        if self.bits or self.weight_dtype not in (None, torch.bfloat16):
            return None
        return self._packed(weight, bias, gated)

    def decoder_weight_bytes(self, stored: torch.dtype) -> float:
        return 1.5 if (self.weight_dtype or stored) == torch.bfloat16 else self.weight_bytes(stored)

    def project(
        self,
        linear: Linear,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        plus: Tensor | None = None,
    ) -> Tensor:
        if isinstance(linear, PackedLinear):
            return linear(x, activation, plus, norm, residual)
        return super().project(linear, x, norm, activation, residual, plus)

    def best_logits(self, head: Linear, x: Tensor, norm: Norm) -> Tensor:
        if not (isinstance(head, PackedLinear) and head.is_exact):
            return self.project(head, x, norm)
        if not (shortlist := self._shortlists.get(head)):
            shortlist = self._shortlists[head] = Shortlist(self._library, head)
        if not shortlist.is_ready():
            return self.project(head, x, norm)
        logits = shortlist(x, norm)
        self.work.bytes_read += shortlist.size - int(head.size * (1 - shortlist.exact_share))  # all were counted
        return logits

    def attend_images(
        self, q: Tensor, k: Tensor, v: Tensor, runs: PackedAttention, scale: float, rotation: Rotation | None = None
    ) -> Tensor:
        if not q.shape == k.shape == v.shape or q.dtype != torch.float32 or sum(runs.lengths) != len(q):
            return super().attend_images(q, k, v, runs, scale, rotation)
        # An image's own length chooses its kernel, so that its neighbours cannot change its result.
        calls = [(name, list(own)) for name, own in groupby(runs.lengths, self._attention_for)]
        if len(calls) == 1:
            return self._attend(*calls[0], scale, q, k, v, *rotation or ())
        parts = zip(*(x.split([sum(own) for _, own in calls]) for x in (q, k, v, *(rotation or ()))), strict=True)
        return torch.cat([self._attend(*call, scale, *part) for call, part in zip(calls, parts, strict=True)])

    def _attention_for(self, length: int) -> str:
        return (
            f"{self.tower_attention}_attention" if self.tower_attention and length >= _FEWEST_NARROWED else "attention"
        )

    def _attend(
        self, kernel: str, lengths: Sequence[int], scale: float, q: Tensor, k: Tensor, v: Tensor, *rotation: Tensor
    ) -> Tensor:
        (_, head_count, size), tokens = q.shape, max(lengths)
        address = self._library.address
        rows = [x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v)]
        # Each image is a sequence with one block, in a cache that lasts for this call. The other kernels need none.
        floats = block_floats(Heads(head_count, head_count, size), tokens) if kernel == "attention" else 1
        cache, out = q.new_empty(len(lengths) * floats), q.new_empty(q.shape)
        chunks = [Chunk(0, length, [image]) for image, length in enumerate(lengths)]
        batch = BatchArguments(self._library, ForwardBatch.of(chunks))
        arguments = abi.AttentionArguments(
            *(abi.HeadRows(address(x), x.stride(0), x.stride(1)) for x in rows),
            out=address(out),
            heads=abi.Heads(head_count, head_count, size, scale),
            batch=batch.struct,
            cache=abi.Cache(address(cache), tokens, floats),
        )
        if rotation:
            cos, sin = (angles.float().contiguous() for angles in rotation)
            if not cos.shape == sin.shape == (len(q), size):
                raise ValueError("the rotation does not match the queries")
            angles = abi.Rotation(rows_struct(self._library, cos), rows_struct(self._library, sin))
            arguments.q_rotation = arguments.k_rotation = angles
        self._library.call(kernel, arguments)
        return out

    def ceilings(self) -> Ceilings:
        memory, result = untouched_bytes(MEMORY_BYTES).fill_(1), torch.zeros(1)

        def rate(amount: int, **work: int) -> float:
            arguments = abi.ProbeArguments(self._library.address(memory), self._library.address(result), **work)
            return best_rate(amount, lambda: self._library.call("probe", arguments))

        operations = _PROBE_OPERATIONS * torch.get_num_threads()
        return Ceilings(rate(operations, **{self._probed: operations}), rate(MEMORY_BYTES, bytes=MEMORY_BYTES))

    def block_bytes(self, heads: Heads, block_size: int) -> int:
        return 4 * block_floats(heads, block_size, self.cache_dtype)

    def state_bytes(self, heads: DeltaHeads) -> int:
        return 4 * state_floats(heads)

    def compile(self, layers: Sequence[DecoderLayer], pool: PoolShape, reduce: Reduce | None) -> LayerStack:
        return CompiledStack(self._library, layers, pool, reduce, Caches(self._library, layers, pool, self.cache_dtype))

    def _quantised(self, weight: Tensor, bits: int) -> Quantised:
        return quantise(weight, bits)

    def _packed(
        self, weight: Weight | Compacted, bias: Tensor | None, gated: bool, compacts: bool = True
    ) -> PackedLinear:
        placed_bias = None if bias is None else self.place(bias)
        return PackedLinear(self._library, self._arena, weight, placed_bias, gated, compacts)
