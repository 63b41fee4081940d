"""The one interface through which a model computes, with its reference in plain torch.

An accelerator replaces single operations. The CPU's compiled kernels override the methods.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from vlm.devices import batched, reference
from vlm.devices.batch import ForwardBatch
from vlm.devices.ceilings import Ceilings, by_torch
from vlm.devices.compacted import Compacted
from vlm.devices.delta_rule import ChunkedRecurrence, Recurrence
from vlm.devices.graphs import Recorder
from vlm.devices.layers import (
    Activation,
    ByteFormat,
    DecoderLayer,
    DeltaHeads,
    Heads,
    LayerStack,
    Linear,
    Norm,
    PoolShape,
    Reduce,
    Rotation,
    SelfAttention,
    Shapes,
    Stacked,
    Table,
)
from vlm.devices.linear import JoinedLinear, PlainLinear, QuantisedLinear, ScaledLinear, SplitTable
from vlm.devices.matmul import (
    GroupedMatmul,
    Matrices,
    Multiply,
    MultiplyScaled,
    TiledMatmul,
    expand_both,
    expand_each_time,
)
from vlm.devices.paged import Attention, LayerCache, PlainAttention, write_kv
from vlm.devices.quantised import GROUP, Quantised, Weight, expanded, joined, quantise, quantise_by_row
from vlm.devices.reference import PackedAttention
from vlm.devices.sampling import CutOff, by_sorting
from vlm.devices.scaled import FP8, ScaledRows, Scaling, activate_and_scale

GRAPHS = ("graphs", "prompt_graphs", "tower_graphs", "sampler_graphs")  # the first are those of decode steps
# The attributes that an accelerator may replace, in the order in which they are checked.
OPERATIONS = (
    *("norm", "rotary", "swiglu", "kv_write", "fused_qkv", "attention", "vision_attention"),
    *("quantised_linear", "scale_rows", "scaled_linear", "routing", "grouped_matmul", "expert_sum"),
    *("delta_rule", "top_p", *GRAPHS),
)

_LARGEST_TABLE = 2**31 - 1  # elements in one tensor


@dataclass
class Work:
    """What a model has asked of the hardware so far, by its own count."""

    operations: int = 0
    bytes_read: int = 0


class Kernels:
    """Places weights on a device, and computes with them in the best way that the device has."""

    packs_weights = False  # whether its `linear` is better than torch's own
    quantises_tables = False  # whether `bits` applies to an embedding too
    quantises_activations = False  # whether quantised weights are multiplied as integers
    has_int8_cache = False
    keep_every_state = False  # whether recurrent layers can leave a state after each token

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        grow_cache: bool,
        weight_dtype: torch.dtype | None = None,
        few_shapes: bool = False,
    ) -> None:
        self.device = device
        self.dtype = dtype  # of activations
        self.weight_dtype = weight_dtype  # weights are rounded to this first
        self.cache_dtype: torch.dtype | None = None  # of keys and values, if it is not `dtype`
        self.bits: int | None = None  # of the language model's matrices, if they are quantised
        self.byte_arithmetic: ByteFormat | None = None  # on a card: matrices in this format round their inputs to it
        self.rounding_note: str | None = None  # why --quantization does not do what it usually does
        self.tower_attention: str | None = None  # "integer" or "bfloat16", if that is narrower than `dtype`
        self.name, self.work = "reference", Work()
        self.operation_names: dict[str, str] = {}
        self.checked: Shapes | None = None  # what the operations were tried on, if they had to be
        self.grows_cache, self.few_shapes = grow_cache, few_shapes
        self.norm: Callable[[Tensor, Tensor | None, Norm], tuple[Tensor, Tensor]] = reference.add_and_norm
        self.rotary: Callable[[Tensor, Tensor, Tensor], Tensor] = reference.rotate
        self.swiglu: Callable[[Tensor], Tensor] = reference.swiglu
        self.kv_write: Callable[[Tensor, Tensor, LayerCache, Tensor], None] = write_kv
        self.fused_qkv: Callable[[SelfAttention, Tensor, Rotation, LayerCache, Tensor], Tensor] | None = None
        self.attention: Callable[[ForwardBatch, int, torch.device], Attention] = PlainAttention
        self.vision_attention: Callable[[Sequence[int], torch.device], PackedAttention] = PackedAttention
        self.quantised_linear: Callable[[Quantised, torch.dtype, torch.device], Multiply] = expand_each_time
        self.scale_rows: Callable[[Tensor, Scaling, Activation | None, bool], ScaledRows] = activate_and_scale
        self.scaled_linear: Callable[[Quantised, torch.dtype, torch.device], MultiplyScaled] = expand_both
        self.routing: Callable[[Tensor, int, bool, Tensor | None], tuple[Tensor, Tensor]] = reference.route
        self.grouped_matmul: Callable[[Tensor, int], GroupedMatmul] = TiledMatmul
        self.expert_sum: Callable[[Tensor, Tensor], Tensor] = reference.sum_experts
        self.delta_rule: Callable[[ForwardBatch, torch.device], Recurrence] = ChunkedRecurrence
        self.top_p: CutOff = by_sorting
        self.graphs: Recorder | None = None
        self.prompt_graphs: Recorder | None = None
        self.tower_graphs: Recorder | None = None
        self.sampler_graphs: Recorder | None = None

    def using(self, **operations: Any) -> Self:
        """Returns a copy with other versions of some operations."""
        vars(other := copy.copy(self)).update(operations)
        return other

    @property
    def head_bits(self) -> int | None:
        """The output layer suffers most from rounding."""
        return self.bits and 8

    @property
    def sensitive_bits(self) -> int | None:
        """Those of the layers' matrices that suffer most from rounding."""
        return self.bits

    @property
    def keeps_fragile(self) -> bool:
        """Says whether the matrices that suffer most from rounding are not rounded at all."""
        return False

    @property
    def checked_block_size(self) -> int:
        return self.checked.block_size if self.checked else 4

    def is_checked_for(self, heads: Heads, has_window: bool) -> bool:
        return self.checked is None or (self.checked.heads == heads and self.checked.has_windows >= has_window)

    @property
    def precision(self) -> str:
        if self.byte_arithmetic:
            return "w8a8" if self.byte_arithmetic == "int8" else "fp8"
        dtypes = (self.weight_dtype, self.dtype, self.cache_dtype)
        narrowest = next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), self.dtype)
        return f"int{self.bits}" if self.bits else str(narrowest).removeprefix("torch.")

    @property
    def arithmetic(self) -> str:
        """The type that matmuls take their activations in."""
        return str(self.dtype).removeprefix("torch.")

    def in_float32(self) -> "Kernels":
        """Returns kernels on the same device for a tower that would overflow in 16 bits."""
        wide = Kernels(self.device, torch.float32, self.grows_cache, few_shapes=self.few_shapes)
        return wide.using(work=self.work, vision_attention=batched.BatchedWithin)

    def place(self, weight: Tensor) -> Tensor:
        return self._rounded(weight).to(dtype=self.dtype).contiguous().to(self.device)

    def weight_bytes(self, stored: torch.dtype) -> float:
        """Returns what one weight of a matrix takes in memory, given its type in the checkpoint."""
        return self.dtype.itemsize

    def linear(
        self, weight: Weight, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> Linear:
        """Places a linear layer on the device. A gated weight is the gate's rows, then the up projection's.

        `bits` rounds a weight that is not quantised already.
        """
        placed_bias, weight = None if bias is None else self.place(bias), self._prepared(weight, bits)
        if isinstance(weight, Tensor):
            return PlainLinear(self.place(weight), placed_bias, activated=self.activated, gated=gated)
        placing, rest = (weight, self.dtype, self.device), (placed_bias, weight.shape[0] // (1 + gated))
        if scaling := weight.scaling(self.byte_arithmetic):
            multiply = self.scaled_linear(*placing)
            return ScaledLinear(self.scale_rows, scaling, multiply, *rest, activated=self.activated, gated=gated)
        return QuantisedLinear(self.quantised_linear(*placing), *rest, activated=self.activated, gated=gated)

    def decoder_linear(
        self, weight: Weight, bias: Tensor | None = None, gated: bool = False, bits: int | None = None
    ) -> Linear:
        """Places a matrix that is read whole for every new token, so that its size counts more than its arithmetic."""
        return self.linear(weight, bias, gated, bits)

    def end_linear(self, weight: Weight, bias: Tensor | None = None, gated: bool = False) -> Linear:
        """Places a tower's matrix from before or after its layers. These do little of the work, and round badly."""
        return self.linear(weight, bias, gated)

    def head_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        """Places the output layer, whose inputs a card never rounds."""
        return self.using(byte_arithmetic=None).decoder_linear(weight, bias, bits=self.head_bits)

    def joined_linear(self, parts: Sequence[Linear], gated: bool) -> Linear:
        """Makes one layer of several that could not be stacked."""
        return JoinedLinear(tuple(parts), activated=self.activated, gated=gated)

    def table(self, weight: Tensor) -> Table:
        """Places an embedding, which may also be the output layer."""
        if weight.numel() <= _LARGEST_TABLE:
            return PlainLinear(self.place(weight), activated=self.activated)
        strips = weight.split(_LARGEST_TABLE // len(weight), dim=1)
        return SplitTable(tuple(self.place(strip.contiguous()) for strip in strips), activated=self.activated)

    def stacked(self, matrices: Iterable[Sequence[Weight]], gated: bool = False, bits: int | None = None) -> Stacked:
        """Places matrices of one shape. Each comes as one weight, or if gated as its gate and its up projection."""
        weights = [self._prepared(self._as_one(parts), bits) for parts in matrices]
        return Matrices.place(weights, self.dtype, self.device, self.byte_arithmetic)

    def compacted_linear(self, weight: Compacted, bias: Tensor | None, gated: bool) -> Table | None:
        """Adopts a matrix that was packed ahead, unless the weights are to be converted."""
        return None

    def decoder_weight_bytes(self, stored: torch.dtype) -> float:
        return self.weight_bytes(stored)

    def normalise(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is None:
            return self.norm(x, None, norm)[0]
        return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)

    def activated(self, y: Tensor, activation: Activation | None, gated: bool) -> Tensor:
        """Applies the activation: if gated, to the first half of y, which the second then multiplies."""
        return self.swiglu(y) if gated and activation == "silu" else reference.activated(y, activation, gated)

    def input_of(
        self, matrices: Stacked, y: Tensor, activation: Activation | None = None, gated: bool = False
    ) -> Tensor | ScaledRows:
        """Applies any activation, and in the same pass any rounding that these matrices want."""
        if isinstance(matrices, Matrices) and matrices.scaling:
            return self.scale_rows(y, matrices.scaling, activation, gated)
        return self.activated(y, activation, gated)

    def rotate_and_cache(
        self, block: SelfAttention, rows: Tensor, rotation: Rotation, cache: LayerCache, slots: Tensor
    ) -> Tensor:
        """Norms and rotates a layer's projected heads, caches its keys and values, and returns its queries."""
        if self.fused_qkv:
            return self.fused_qkv(block, rows, rotation, cache, slots)
        heads, (q, k, v) = block.heads, block.split(rows)

        def normed(x: Tensor, norm: Norm | None) -> Tensor:
            return self.norm(x, None, norm)[0] if norm else x

        def rotated(x: Tensor, column: int) -> Tensor:
            cos, sin = (angles[:, column : column + heads.size] for angles in rotation)
            return self.rotary(x, cos, sin)

        if block.reuses is not None:
            return rotated(normed(q, block.q_norm), block.angles[0])
        if not block.q_norm and block.angles[0] == block.angles[1]:
            q, k = rotated(rows[:, : heads.query + heads.kv], block.angles[0]).tensor_split([heads.query], dim=1)
        else:
            q, k = rotated(normed(q, block.q_norm), block.angles[0]), rotated(normed(k, block.k_norm), block.angles[1])
        self.kv_write(k, normed(v, block.v_norm), cache, slots)
        return q

    def project(
        self,
        linear: Linear,
        x: Tensor,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        plus: Tensor | None = None,
    ) -> Tensor:
        """Returns residual + activation(linear(norm(x)) + plus). It may overwrite `residual`."""
        y = linear(self.normalise(x, norm) if norm else x, activation, plus)
        return y if residual is None else residual + y

    def best_logits(self, head: Linear, x: Tensor, norm: Norm) -> Tensor:
        """Returns head(norm(x)), of which only each row's largest need be exact."""
        return self.project(head, x, norm)

    def attend_images(
        self, q: Tensor, k: Tensor, v: Tensor, runs: PackedAttention, scale: float, rotation: Rotation | None = None
    ) -> Tensor:
        """Attends both ways within each run of tokens. With a rotation, it may overwrite q and k."""
        if rotation:
            q, k = (self.rotary(x, *rotation) for x in (q, k))
        return runs(q, k, v, scale)

    def block_bytes(self, heads: Heads, block_size: int) -> int:
        """Returns the size of one layer's keys and values for one block."""
        scale_bytes = 4 if self.cache_dtype == FP8 else 0
        return 2 * block_size * heads.kv * (heads.size * (self.cache_dtype or self.dtype).itemsize + scale_bytes)

    def state_bytes(self, heads: DeltaHeads) -> int:
        """Returns the size of one layer's recurrent state for one sequence."""
        tail = (heads.taps - 1) * heads.channels * self.dtype.itemsize
        return tail + 4 * heads.value * heads.key_size * heads.value_size

    def compile(self, layers: Sequence[DecoderLayer], pool: PoolShape, reduce: Reduce | None) -> LayerStack | None:
        """Returns the decoder's layers as one compiled call, if the device has such a thing."""
        return None

    def ceilings(self) -> Ceilings:
        return by_torch(self.device, self.dtype)

    def _prepared(self, weight: Weight, bits: int | None) -> Weight:
        if isinstance(weight, Quantised):
            return weight
        return self._quantised(weight, bits) if bits else self._rounded(weight)

    def _quantised(self, weight: Tensor, bits: int) -> Quantised:
        # A GPU does in seconds what takes the host minutes.
        device = self.device if self.device.type == "cuda" else None
        if self.byte_arithmetic:
            return quantise_by_row(weight, self.byte_arithmetic, device)
        return quantise(weight, bits, weight.shape[1] if bits == 8 else GROUP, device)

    def _as_one(self, parts: Sequence[Weight]) -> Weight:
        weight = joined(parts)
        return torch.cat([expanded(part).float() for part in parts]) if weight is None else weight

    def _rounded(self, weight: Tensor) -> Tensor:
        return weight.to(self.weight_dtype) if self.weight_dtype else weight
