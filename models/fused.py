"""The fused route: one lean decoder for every Llama-shaped language model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vlm.devices.kernels import Kernels
from vlm.devices.layers import Heads, Linear, Norm, PoolShape
from vlm.devices.ranks import Ranks
from vlm.devices.stack import LayerStack
from vlm.devices.transfer import upload
from vlm.models.angles import Angles
from vlm.models.batch import Batch, Features, Model
from vlm.models.checkpoint import Checkpoint
from vlm.models.layers import load_layers, load_norm
from vlm.models.meter import Meter
from vlm.models.prepared import Unit


@dataclass(frozen=True)
class _Output:
    hidden: Tensor
    kernels: Kernels
    norm: Norm
    head: Linear

    def logits(self, rows: Sequence[int]) -> Tensor:
        hidden = self.hidden
        wanted = hidden if len(rows) == len(hidden) else hidden.index_select(0, upload(rows, hidden.device))
        return self.kernels.logits(wanted, self.norm, self.head)

    def states(self, rows: slice) -> Tensor:
        return self.kernels.rms_norm(self.hidden[rows], self.norm)


class FusedModel(Model):
    route = "fused"
    tower: Callable[[Sequence[Any]], list[Features]]
    _stack: LayerStack

    def __init__(self, skeleton: Any, checkpoint: Checkpoint, kernels: Kernels, heads: Heads, ranks: Ranks) -> None:
        self.kernels = kernels
        body, head = skeleton.get_decoder(), skeleton.get_output_embeddings()
        embedding = body.get_input_embeddings()
        # The largest tensors come first, while there is most room for their passing copies.
        is_tied = head.weight is embedding.weight and not (checkpoint.has(head) and checkpoint.has(embedding))
        table = head if is_tied and checkpoint.has(head) else embedding
        self._head = kernels.decoder_linear(*checkpoint.stacked(table if is_tied else head), bits=kernels.head_bits)
        shares_head = is_tied and not kernels.bits
        self.embed = (self._head if shares_head else kernels.decoder_linear(checkpoint.tensor(table))).rows
        self._layers = load_layers(skeleton, checkpoint, kernels, heads, ranks)
        self._final_norm = load_norm(body.norm, checkpoint, kernels)
        self._angles = Angles(body.rotary_emb, kernels)
        self._meter = Meter(skeleton, kernels, heads, self._layers.block_bytes(16)[0] // 16)
        self._has_axes = hasattr(skeleton.base_model, "get_rope_index")

    def block_bytes(self, block_size: int) -> list[int]:
        return self._layers.block_bytes(block_size)

    def allocate_cache(self, pool: PoolShape) -> None:
        self._stack = self._layers.ranks.lead(self._layers.stack(pool))

    def encode(self, units: Sequence[Unit]) -> list[Features]:
        return self.tower(units)

    def forward(self, batch: Batch) -> _Output:
        self._meter.count(batch)
        hidden = self.embed(upload(batch.token_ids(), self.kernels.device))
        deepstack = batch.place_images(hidden)
        cos, sin = self._angles(batch.positions(self._has_axes))
        hidden = self._stack(hidden, cos, sin, batch.spans, deepstack)
        return _Output(hidden, self.kernels, self._final_norm, self._head)
