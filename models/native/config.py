"""The config and the layers of a Llama-shaped decoder, which each family extends."""

from typing import Any, ClassVar

from msgspec import Struct

from vlm.devices.layers import Activation, Block, DecoderLayer, Heads, Sublayer
from vlm.models.loading.configs import Unsupported
from vlm.models.native.blocks import Blocks
from vlm.models.native.rotary import Rope

ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj")
ATTENTION = (*ATTENTION_INPUTS, "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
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
    has_uneven_layers: ClassVar[bool] = False
    norm_offset: ClassVar[int] = 0  # what is added to the norms' stored weights
    usual_rotary_share: ClassVar[float | None] = None  # of a head that turns, in families where a part may not

    @property
    def heads(self) -> Heads:
        query = self.num_attention_heads
        return Heads(query, self.num_key_value_heads or query, self.head_dim or self.hidden_size // query)

    @property
    def rope(self) -> dict[str, Any]:
        return self.with_rope_defaults(self.rope_scaling or self.rope_parameters or {})

    def with_rope_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        rope = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or self.usual_rotary_share or 1,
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

    def rope_of(self, layer: int) -> Rope:
        return Rope(self.rope, self.heads.size, self.max_position_embeddings, self.rope_axes())

    def layer(self, blocks: Blocks, index: int) -> DecoderLayer:
        """Reads one layer: x += attention(norm(x)), then x += mlp(norm(x))."""
        return [Sublayer((self.attention(blocks, index),)), Sublayer(self.feed_forward(blocks, index))]

    def attention(self, blocks: Blocks, index: int) -> Block:
        return blocks.attention(self.heads, self.rope_of(index), self.window(index), self.has_qk_norm)

    def feed_forward(self, blocks: Blocks, index: int) -> tuple[Block, ...]:
        return (blocks.mlp(blocks.norm("post_attention_layernorm"), self.intermediate_size),)

    def check(self) -> None:
        """Raises Unsupported for a key that changes the arithmetic in a way that the native decoder does not."""
        if min(self.num_attention_heads, self.num_hidden_layers) < 1 or self.heads.query % self.heads.kv:
            raise Unsupported("its numbers of heads and layers do not fit together")
        if activation_named(self.hidden_act) != "silu":
            raise Unsupported(f"its activation is {self.hidden_act}")
        if not self.is_causal or self.use_bidirectional_attention in (True, "all"):
            raise Unsupported("its text attends both ways")
        if self.per_layer_config and not self.has_uneven_layers:
            raise Unsupported("its layers differ in shape")
        if self.rope["partial_rotary_factor"] != 1 and not self.usual_rotary_share:
            raise Unsupported("its rotary embedding is partial")


def check_layer_types(config: DecoderConfig, layer_types: list[str] | None, *known: str) -> None:
    if unknown := set(layer_types or ()) - {"full_attention", *known}:
        raise Unsupported(f"it has {min(unknown)} layers")
    if layer_types and len(layer_types) != config.num_hidden_layers:
        raise Unsupported("its layer_types do not match its layers")


def check_experts(count: int, chosen: int) -> None:
    if not 0 < chosen <= count:
        raise Unsupported(f"it picks {chosen} of {count} experts")
