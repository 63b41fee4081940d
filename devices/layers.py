"""The shapes and weights that models hand to kernels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from vlm.devices.batch import ForwardBatch

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]
ByteFormat = Literal["int8", "float8"]  # that a card's matrix units can multiply in
Rotation = tuple[Tensor, Tensor]  # rotary cosines and sines, each [tokens, head size]
Reduce = Callable[[Tensor], None]  # sums a tensor over the ranks of a split model, in place
FEWEST_SAMPLE_ROWS = 16  # so that drafts have room even where few sequences may run


class Linear(Protocol):
    """A weight matrix, in whatever layout its kernels want."""

    @property
    def outputs(self) -> int: ...

    def __call__(self, x: Tensor, activation: Activation | None = None, plus: Tensor | None = None) -> Tensor:
        """activation(x @ weight.T + bias + plus), times the `up` projection if the matrix is gated."""


class Table(Linear, Protocol):
    """A matrix whose rows can be read back, so that a tied embedding is stored once."""

    def rows(self, indices: Tensor) -> Tensor: ...


class Stacked(Protocol):
    """Several matrices of one shape, of which each row of a batch uses one: experts, or adapters."""

    @property
    def outputs(self) -> int: ...

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Adapted:
    """A decoder's matrix with each adapter's low-rank change, x @ down.T @ up.T. The first adapter's is zero."""

    base: Linear
    down: Stacked
    up: Stacked

    @property
    def outputs(self) -> int:
        return self.base.outputs


Matrix = Linear | Adapted


@dataclass(frozen=True)
class Norm:
    """An RMS norm or, with a bias, a layer norm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Heads:
    """The numbers of query and KV heads, and the size of each."""

    query: int
    kv: int
    size: int


@dataclass(frozen=True)
class DeltaHeads:
    """The numbers and sizes of a gated delta rule's heads, and the length of the convolution before it."""

    key: int
    value: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key * self.key_size + self.value * self.value_size


@dataclass(frozen=True)
class SelfAttention:
    """Causal attention over the KV cache. `qkv` gives the queries, then any keys and values, then any gate."""

    norm: Norm
    qkv: Matrix
    out: Matrix
    heads: Heads
    scale: float
    angles: tuple[int, int] = (0, 0)  # where the queries' and the keys' columns start in the step's cosines and sines
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    window: int | None = None
    sees_ahead: bool = False  # within bidirectional spans
    is_gated: bool = False  # the result is multiplied by the gate's sigmoid
    reuses: int | None = None  # the earlier layer whose keys and values it reads, having none of its own

    def split(self, rows: Tensor) -> list[Tensor]:
        """Returns the queries, keys and values among the projected heads, [tokens, heads, size]."""
        query, kv = self.heads.query, self.heads.kv if self.reuses is None else 0
        return list(rows.tensor_split([query, query + kv, query + 2 * kv], dim=1)[:3])


@dataclass(frozen=True)
class DeltaRule:
    """Gated linear attention with a recurrent state, after a short causal convolution."""

    norm: Norm
    qkvz: Matrix  # queries, keys, values, and the gate of `out_norm`
    rates: Matrix  # for each value head the logit of its writing strength, then for each its time step
    convolution: Tensor  # float32 [taps, channels]
    decay: Tensor  # float32 and negative: the state's logarithm changes by this for each unit of time
    time_bias: Tensor
    out_norm: Norm
    out: Matrix
    heads: DeltaHeads


@dataclass(frozen=True)
class Mlp:
    """A gated MLP. With `weight`, the sigmoid of that one output scales the result, as for a shared expert."""

    norm: Norm
    gate_up: Matrix
    down: Matrix
    activation: Activation = "silu"
    weight: Matrix | None = None


@dataclass(frozen=True)
class Experts:
    """A mixture of gated MLPs. A token takes the `chosen` best, weighted by the router's softmax."""

    norm: Norm
    router_norm: Norm
    router: Matrix
    gate_up: Stacked
    down: Stacked
    chosen: int
    normalises: bool  # whether the chosen weights add up to 1
    activation: Activation = "silu"
    scales: Tensor | None = None  # one for each expert


@dataclass(frozen=True)
class LayerInput:
    """Mixes in the layer's own embedding of each token: out(activation(gate(x)) * embedding). It is never split."""

    gate: Matrix
    out: Matrix
    activation: Activation
    norm: None = None


Block = SelfAttention | DeltaRule | Mlp | Experts | LayerInput


@dataclass(frozen=True)
class Sublayer:
    """One residual step: x = (x + post_norm(the sum of the blocks' results on x)) * scale."""

    blocks: tuple[Block, ...]
    post_norm: Norm | None = None
    block_norms: tuple[Norm, ...] = ()  # none, or one for each block's result
    scale: float = 1.0


DecoderLayer = Sequence[Sublayer]


def blocks_of(layers: Sequence[DecoderLayer]) -> Iterator[tuple[int, Block]]:
    """Yields every block, with its layer's index."""
    return ((index, block) for index, layer in enumerate(layers) for sublayer in layer for block in sublayer.blocks)


def adapter_count(layers: Sequence[DecoderLayer]) -> int:
    """Returns the height of the adapters' stacks, or 0 if no layer has one."""
    parts = (part for _, block in blocks_of(layers) for part in vars(block).values())
    return next((len(part.down) for part in parts if isinstance(part, Adapted)), 0)


@dataclass(frozen=True)
class StepInputs:
    """A step's tensors. Each has a row for each token."""

    hidden: Tensor  # it may be overwritten
    cos: Tensor  # of every rotary embedding that the layers use, side by side
    sin: Tensor
    additions: Tensor | None = None  # [tokens, layers, width], each added after one of the first layers
    layer_inputs: Tensor | None = None  # [tokens, layers, size]

    def given(self) -> dict[str, Tensor]:
        return {name: rows for name, rows in vars(self).items() if rows is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "StepInputs":
        return StepInputs(**{name: change(rows) for name, rows in self.given().items()})


class LayerStack(Protocol):
    """Runs every decoder layer on a batch, and owns the KV cache and the recurrent states."""

    def prepare(self, batch: ForwardBatch) -> Callable[[StepInputs], Tensor]:
        """Uploads what a step needs, and computes nothing. The result runs the step, and returns the hidden states."""

    def lend(self, kernels: Any, layers: Sequence[DecoderLayer]) -> "LayerStack":
        """Returns what runs another model's layers, each of which `reuses` the keys and values of one of these."""


@dataclass(frozen=True)
class CacheSpec:
    """What one layer keeps for a sequence: blocks of keys and values, or a recurrent state of a fixed size."""

    block_bytes: int = 0
    state_bytes: int = 0
    window: int | None = None  # how many tokens back it reads, if it can let older blocks go
    longest_span: int = 0  # of tokens that it must take in one step
    device: int = 0  # its index among the model's devices
    is_shareable: bool = True  # whether a sequence can start from another's prefix


@dataclass(frozen=True)
class PoolShape:
    """The size of the KV cache. Blocks and states are numbered from 1, and a cache also has room for number 0."""

    blocks: int
    block_size: int
    sequences: int  # the most in a step
    context: int
    window_blocks: int = 0  # with none, windowed layers use `blocks` as the others do
    window: int = 0  # the widest of theirs
    states: int = 0

    @property
    def table_shape(self) -> tuple[int, int]:
        """A block table has a row for each sequence and one for padding, each as long as the context."""
        return self.sequences + 1, -(-self.context // self.block_size)

    @property
    def sample_rows(self) -> int:
        """The most tokens that a step samples."""
        return max(self.sequences, FEWEST_SAMPLE_ROWS)

    def blocks_for(self, layer: SelfAttention) -> tuple[bool, int]:
        """Says whether the layer uses the windowed layers' pool, and how many blocks its pool has."""
        is_windowed = bool(layer.window and self.window_blocks)
        return is_windowed, self.window_blocks if is_windowed else self.blocks


@dataclass(frozen=True)
class Shapes:
    """What the model will ask of the operations."""

    width: int
    heads: Heads
    block_size: int
    has_windows: bool = False
    vision_head_size: int | None = None
    bits: int | None = None
    other_heads: tuple[Heads, ...] = ()  # where layers differ
    sees_ahead: bool = False
    delta_heads: DeltaHeads | None = None
    has_stacks: bool = False  # experts or adapters
    is_prequantised: bool = False
    byte_arithmetic: ByteFormat | None = None
    cache_dtype: torch.dtype | None = None  # if it is not that of the activations
