"""The shapes and weights that models hand to kernels."""

from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

Activation = Literal["silu", "gelu_tanh", "quick_gelu"]
Rotation = tuple[Tensor, Tensor]  # rotary cosines and sines, each [tokens, head size]


class Linear(Protocol):
    """A weight matrix, in whatever layout its kernels want."""

    def __call__(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        """activation(x @ weight.T + bias), times the `up` projection if the matrix is gated."""

    def rows(self, indices: Tensor) -> Tensor:
        """Returns rows of the weight, so that a tied embedding is stored once."""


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
class DecoderLayer:
    """The weights of one pre-norm layer: attention, then a gated MLP."""

    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    window: int | None = None


@dataclass(frozen=True)
class CacheSpec:
    """What one layer keeps for a sequence: blocks of keys and values, or a recurrent state of a fixed size."""

    block_bytes: int = 0
    state_bytes: int = 0
    device: int = 0  # its index among the model's devices
    is_shareable: bool = True  # whether a sequence can start from another's prefix


@dataclass(frozen=True)
class PoolShape:
    """The size of the KV cache."""

    blocks: int
    block_size: int
    sequences: int  # the most in a step
    context: int


@dataclass(frozen=True)
class Shapes:
    """What the model will ask of the operations."""

    width: int
    heads: Heads
    block_size: int
    has_windows: bool = False
    vision_head_size: int | None = None
    bits: int | None = None
