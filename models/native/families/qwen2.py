"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and optionally a window on the later layers."""

from vlm.models.native.config import ATTENTION_INPUTS, DecoderConfig, check_layer_types


class Qwen2Config(DecoderConfig, kw_only=True, frozen=True):
    """Qwen2's keys, with transformers' defaults."""

    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int | None = 32
    max_position_embeddings: int = 32768
    use_sliding_window: bool | None = False
    sliding_window: int | None = 4096
    max_window_layers: int | None = 28
    layer_types: list[str] | None = None

    def biased(self) -> tuple[str, ...]:
        return ATTENTION_INPUTS

    def window(self, layer: int) -> int | None:
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = layer >= (self.max_window_layers or 0)
        return self.sliding_window if slides and self.use_sliding_window else None

    def check(self) -> None:
        super().check()
        check_layer_types(self, self.layer_types, "sliding_attention")
