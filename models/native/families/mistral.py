"""Mistral: the plain decoder, with one sliding window for all layers."""

from vlm.models.loading.configs import Unsupported
from vlm.models.native.config import DecoderConfig


class MistralConfig(DecoderConfig, kw_only=True, frozen=True):
    """Mistral's keys, with transformers' defaults."""

    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    eos_token_id: int | list[int] | None = 2
    sliding_window: int | None = 4096
    layer_types: list[str] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def check(self) -> None:
        super().check()
        if self.layer_types:
            raise Unsupported("it is a Ministral, whose layers differ in their windows")
