"""The kernel seam on the compiled CPU kernels. Weights keep their values, and all arithmetic is float32."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.batched import BatchedAttention
from vlm.devices.ceilings import MEMORY_BYTES, Ceilings, best_rate
from vlm.devices.compacted import Compacted
from vlm.devices.cpu import abi
from vlm.devices.cpu.cache import PackedBatch, block_floats, state_floats
from vlm.devices.cpu.library import Library
from vlm.devices.cpu.linear import PackedLinear, PackedStack, rows_struct
from vlm.devices.cpu.memory import Arena, untouched_bytes
from vlm.devices.cpu.stack import CompiledStack
from vlm.devices.kernels import Kernels
from vlm.devices.layers import Activation, DecoderLayer, DeltaHeads, Heads, Linear, Norm, PoolShape, Rotation, Table
from vlm.devices.operations import Operations
from vlm.devices.quantised import Quantised, Weight, quantise
from vlm.devices.ranks import Ranks
from vlm.devices.step import LayerStack

_PROBE_OPERATIONS = 6 * 10**9  # for each thread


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
        self, weight: Weight, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> Linear:
        return self._packed(self._prepared(weight, bits), bias, gated, compacts=False)

    def decoder_linear(
        self, weight: Weight, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> PackedLinear:
        return self._packed(self._prepared(weight, bits), bias, gated)

    def table(self, weight: Tensor) -> Table:
        return self.decoder_linear(weight)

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

    def vision_attention(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float, rotation: Rotation | None = None
    ) -> Tensor:
        if not q.shape == k.shape == v.shape or q.dtype != torch.float32 or sum(lengths) != len(q):
            return super().vision_attention(q, k, v, lengths, scale, rotation)
        (_, head_count, size), tokens = q.shape, max(lengths)
        address = self._library.address
        rows = [x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v)]
        # Each image is a sequence with one block, in a cache that lasts for this call.
        floats = block_floats(Heads(head_count, head_count, size), tokens)
        cache, out = q.new_empty(len(lengths) * floats), q.new_empty(q.shape)
        batch = PackedBatch(self._library, [Span(0, length, [image]) for image, length in enumerate(lengths)])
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
        return 4 * block_floats(heads, block_size)

    def state_bytes(self, heads: DeltaHeads) -> int:
        return 4 * state_floats(heads)

    def layer_stack(self, layers: Sequence[DecoderLayer], pool: PoolShape, ranks: Ranks | None = None) -> LayerStack:
        return CompiledStack(self._library, layers, pool, ranks.reduce if ranks else None)

    def _quantised(self, weight: Tensor, bits: int) -> Quantised:
        return quantise(weight, bits)

    def _packed(
        self, weight: Weight | Compacted, bias: Tensor | None, gated: bool, compacts: bool = True
    ) -> PackedLinear:
        placed_bias = None if bias is None else self.place(bias)
        return PackedLinear(self._library, self._arena, weight, placed_bias, gated, compacts)
