"""The fused route: one lean decoder for every Llama-shaped language model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.kernels import Kernels, LayerStack
from vlm.devices.layers import DecoderLayer, Heads, Norm
from vlm.models.checkpoint import Checkpoint


class Decoder:
    _stack: LayerStack

    def __init__(self, skeleton: Any, checkpoint: Checkpoint, kernels: Kernels, heads: Heads) -> None:
        self._kernels, self._heads = kernels, heads
        body, head = skeleton.get_decoder(), skeleton.get_output_embeddings()
        embedding = body.get_input_embeddings()

        def norm(module: Any) -> Norm:
            return Norm(kernels.place(checkpoint.tensor(module)), module.variance_epsilon)

        def layer(source: Any) -> DecoderLayer:
            attention, mlp = source.self_attn, source.mlp
            has_head_norms = hasattr(attention, "q_norm")
            return DecoderLayer(
                attention_norm=norm(source.input_layernorm),
                qkv=kernels.linear(*checkpoint.stacked(attention.q_proj, attention.k_proj, attention.v_proj)),
                out=kernels.linear(*checkpoint.stacked(attention.o_proj)),
                mlp_norm=norm(source.post_attention_layernorm),
                gate_up=kernels.linear(*checkpoint.stacked(mlp.gate_proj, mlp.up_proj), gated=True),
                down=kernels.linear(*checkpoint.stacked(mlp.down_proj)),
                q_norm=norm(attention.q_norm) if has_head_norms else None,
                k_norm=norm(attention.k_norm) if has_head_norms else None,
                window=_window(attention),
            )

        # The largest tensors come first, while there is most room for their passing copies.
        if head.weight is embedding.weight and not (checkpoint.has(head) and checkpoint.has(embedding)):
            self._head = kernels.linear(checkpoint.tensor(head if checkpoint.has(head) else embedding))
            self.embed = self._head.rows
        else:
            self._head = kernels.linear(*checkpoint.stacked(head))
            self.embed = kernels.linear(checkpoint.tensor(embedding)).rows
        self._layers = [layer(source) for source in body.layers]
        self._final_norm = norm(body.norm)
        # transformers' own module, so that every RoPE scaling and M-RoPE split is the reference's.
        self._angles = type(body.rotary_emb)(body.rotary_emb.config).to(kernels.device)

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        self._stack = self._kernels.layer_stack(self._layers, self._heads, blocks, block_size)

    def forward(self, hidden: Tensor, positions: Tensor, spans: Sequence[Span]) -> Tensor:
        """`positions` is [1, tokens], or [3, 1, tokens] under M-RoPE."""
        cos, sin = self._angles(hidden, positions)
        return self._stack(hidden, cos[0], sin[0], spans)

    def final_states(self, hidden: Tensor) -> Tensor:
        return self._kernels.rms_norm(hidden, self._final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self.final_states(hidden)).float()


def _window(attention: Any) -> int | None:
    # Qwen decides layer by layer. Mistral has one window for all, and keeps it in its config.
    source = attention.config if attention.config.model_type == "mistral" else attention
    return getattr(source, "sliding_window", None)
