"""The shapes and weights that models hand to kernels."""

from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

Activation = Literal["silu", "gelu_tanh", "quick_gelu"]


class Linear(Protocol):
    """A weight matrix, in whatever layout its kernels want."""

    def __call__(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        """activation(x @ weight.T + bias), times the `up` projection if the matrix is gated."""

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of the weight, so that a tied embedding is stored once."""


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    size: int


@dataclass(frozen=True)
class DecoderLayer:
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
class PoolShape:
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
