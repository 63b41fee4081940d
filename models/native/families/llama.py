"""Llama 1 to 3, SmolLM and their kin: the plain decoder, with biases if the config asks for them."""

from vlm.models.native.config import ATTENTION, MLP, DecoderConfig


class LlamaConfig(DecoderConfig, kw_only=True, frozen=True):
    """Llama's keys, with transformers' defaults."""

    eos_token_id: int | list[int] | None = 2
    attention_bias: bool = False
    mlp_bias: bool = False

    def biased(self) -> tuple[str, ...]:
        return (*(ATTENTION if self.attention_bias else ()), *(MLP if self.mlp_bias else ()))
