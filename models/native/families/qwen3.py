"""Qwen3: Qwen2 with a norm on each head's queries and keys in place of the biases."""

from typing import ClassVar

from vlm.models.native.config import ATTENTION
from vlm.models.native.families.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, kw_only=True, frozen=True):
    """Qwen3's keys, with transformers' defaults."""

    head_dim: int | None = 128
    attention_bias: bool = False

    has_qk_norm: ClassVar[bool] = True

    def biased(self) -> tuple[str, ...]:
        return ATTENTION if self.attention_bias else ()
