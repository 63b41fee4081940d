"""The fused route: one lean decoder for every Llama-shaped language model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.kernels import Kernels
from vlm.devices.layers import Heads, PoolShape
from vlm.devices.ranks import Ranks
from vlm.devices.stack import LayerStack
from vlm.models.checkpoint import Checkpoint
from vlm.models.layers import load_layers, load_norm


class Decoder:
    _stack: LayerStack

    def __init__(self, skeleton: Any, checkpoint: Checkpoint, kernels: Kernels, heads: Heads, ranks: Ranks) -> None:
        self._kernels = kernels
        body, head = skeleton.get_decoder(), skeleton.get_output_embeddings()
        embedding = body.get_input_embeddings()
        # The largest tensors come first, while there is most room for their passing copies.
        if head.weight is embedding.weight and not (checkpoint.has(head) and checkpoint.has(embedding)):
            self._head = kernels.linear(checkpoint.tensor(head if checkpoint.has(head) else embedding))
            self.embed = self._head.rows
        else:
            self._head = kernels.linear(*checkpoint.stacked(head))
            self.embed = kernels.linear(checkpoint.tensor(embedding)).rows
        self._layers = load_layers(skeleton, checkpoint, kernels, heads, ranks)
        self._final_norm = load_norm(body.norm, checkpoint, kernels)
        # transformers' own module, so that every RoPE scaling and M-RoPE split is the reference's.
        self._angles = type(body.rotary_emb)(body.rotary_emb.config).to(kernels.device)

    def block_bytes(self, block_size: int) -> int:
        return self._layers.block_bytes(block_size)

    def allocate_cache(self, pool: PoolShape) -> None:
        self._stack = self._layers.ranks.lead(self._layers.stack(pool))

    def forward(self, hidden: Tensor, positions: Tensor, spans: Sequence[Span]) -> Tensor:
        """`positions` is [1, tokens], or [3, 1, tokens] under M-RoPE."""
        cos, sin = self._angles(hidden, positions)
        return self._stack(hidden, cos[0], sin[0], spans)

    def final_states(self, hidden: Tensor) -> Tensor:
        return self._kernels.rms_norm(hidden, self._final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self.final_states(hidden)).float()
