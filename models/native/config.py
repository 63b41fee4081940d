"""The config of a Llama-shaped decoder, which each family extends."""

from typing import Any, ClassVar

from msgspec import Struct

from vlm.devices.layers import Activation, Heads
from vlm.models.loading.configs import Unsupported

ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj")
ATTENTION = (*ATTENTION_INPUTS, "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {name}")
    return _ACTIVATIONS[name]


class DecoderConfig(Struct, kw_only=True, frozen=True):
    """The keys that all Llama-shaped decoders share.

    A family overrides the defaults with those of its class in transformers, since config.json leaves defaults out.
    """

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool | None = False
    eos_token_id: int | list[int] | None = None
    # RoPE has had three spellings. `rope` joins them.
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10_000.0
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None
    # These change the arithmetic in ways that no native decoder follows.
    is_causal: bool = True
    use_bidirectional_attention: Any = None
    per_layer_config: Any = None

    has_qk_norm: ClassVar[bool] = False

    @property
    def heads(self) -> Heads:
        query = self.num_attention_heads
        return Heads(query, self.num_key_value_heads or query, self.head_dim or self.hidden_size // query)

    @property
    def rope(self) -> dict[str, Any]:
        given = self.rope_scaling or self.rope_parameters or {}
        rope = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1,
            "original_max_position_embeddings": self.max_position_embeddings,
            **given,
        }
        if self.original_max_position_embeddings:
            rope["original_max_position_embeddings"] = self.original_max_position_embeddings
        return rope

    def biased(self) -> tuple[str, ...]:
        """Returns the names of the projections that have a bias."""
        return ()

    def window(self, layer: int) -> int | None:
        """Returns how many tokens back this layer sees, or None for all."""
        return None

    def rope_axes(self) -> list[int] | None:
        """Under M-RoPE, returns the axis that turns each frequency: 0 for time, 1 for rows, 2 for columns."""
        return None

    def check(self) -> None:
        """Raises Unsupported for a key that changes the arithmetic in a way that the native decoder does not."""
        if min(self.num_attention_heads, self.num_hidden_layers) < 1 or self.heads.query % self.heads.kv:
            raise Unsupported("its numbers of heads and layers do not fit together")
        if activation_named(self.hidden_act) != "silu":
            raise Unsupported(f"its activation is {self.hidden_act}")
        if not self.is_causal or self.use_bidirectional_attention in (True, "all"):
            raise Unsupported("its text attends both ways")
        if self.per_layer_config:
            raise Unsupported("its layers differ in shape")
        if self.rope["partial_rotary_factor"] != 1:
            raise Unsupported("its rotary embedding is partial")
