"""A decoder: its config, where its tensors are, and what comes before and after its layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import Tensor

from vlm.devices.kernels import Kernels
from vlm.devices.layers import (
    CacheSpec,
    DecoderLayer,
    DeltaRule,
    Experts,
    Linear,
    Norm,
    SelfAttention,
    Shapes,
    Table,
    blocks_of,
)
from vlm.devices.quantised import expanded
from vlm.devices.ranks import Ranks
from vlm.models.architecture import WeightCounts
from vlm.models.loading.checkpoint import ShapeTrace
from vlm.models.native.blocks import Blocks
from vlm.models.native.config import DecoderConfig
from vlm.models.native.rotary import Rope
from vlm.models.native.weights import Weights, trace_shapes

# Takes a step's token ids, with -1 within an image, and its embeddings, and returns [tokens, layers, size].
LayerInputs = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class LayerShare:
    """The decoder's layers on one rank: all of each, or that rank's heads and MLP columns."""

    layers: list[DecoderLayer]
    ropes: list[Rope]  # in the order of their columns
    longest_span: int
    kernels: Kernels

    def cache_specs(self, block_size: int) -> list[CacheSpec]:
        specs = []
        for _, block in blocks_of(self.layers):
            if isinstance(block, DeltaRule):
                specs.append(CacheSpec(state_bytes=self.kernels.state_bytes(block.heads)))
            elif isinstance(block, SelfAttention) and block.reuses is None:
                size = self.kernels.block_bytes(block.heads, block_size)
                specs.append(CacheSpec(size, window=block.window, longest_span=self.longest_span))
        return specs


@dataclass(frozen=True, eq=False)
class DecoderEnds:
    """What comes before and after the layers. Only rank 0 has it."""

    embedding: Table
    norm: Norm
    head: Linear
    layer_inputs: LayerInputs | None


@dataclass(frozen=True)
class Decoder:
    """A decoder's config, and where its tensors are in the checkpoint. Making one raises Unsupported if need be."""

    config: DecoderConfig
    prefix: str = "model"
    ties_embeddings: bool = False
    head_name: str = "lm_head"
    embedding_scale: float = 1
    logit_cap: float | None = None
    layer_inputs: Callable[[Weights], LayerInputs] | None = None
    longest_span: int = 0  # the most tokens of an image, if they see each other
    first_layer: int = 0  # the number that the checkpoint gives it

    def __post_init__(self) -> None:
        self.config.check()
        for rope in self.outline.ropes:
            rope.frequencies()

    @cached_property
    def _layer_trace(self) -> tuple[LayerShare, ShapeTrace]:
        return trace_shapes(lambda weights: self.load_layers(weights, Ranks()))

    @property
    def outline(self) -> LayerShare:
        """The layers, with no weights in them."""
        return self._layer_trace[0]

    @property
    def in_layers(self) -> ShapeTrace:
        return self._layer_trace[1]

    @cached_property
    def in_ends(self) -> ShapeTrace:
        return trace_shapes(self.load_ends)[1]

    @property
    def tables(self) -> dict[str, tuple[int, int]]:
        """The shapes of the embedding and the output layer, by module. Tied ones are stored once."""
        shape = (self.config.vocab_size, self.config.hidden_size)
        return {f"{self.prefix}.embed_tokens": shape, self.head_name: shape}

    def weight_counts(self, elsewhere: int = 0) -> WeightCounts:
        """Counts the decoder's weights. `elsewhere` is how many the rest of the model has."""
        layers = self.in_layers.shapes.values()
        in_layers = sum(map(math.prod, layers))
        total = elsewhere + in_layers + sum(map(math.prod, self.in_ends.shapes.values()))
        return WeightCounts(total, in_layers, quantisable=sum(math.prod(shape) for shape in layers if len(shape) > 1))

    @property
    def layer_bytes(self) -> int:
        """The size of an average layer in 16 bits."""
        return 2 * self.weight_counts().in_layers // self.config.num_hidden_layers

    def expert_weights(self) -> tuple[int, int]:
        """Returns how many weights the experts have, and how many of them one token uses."""
        stacks = [shape for name, shape in self.in_layers.shapes.items() if ".experts." in name]
        chosen = next((b.chosen for _, b in blocks_of(self.outline.layers) if isinstance(b, Experts)), 0)
        return sum(map(math.prod, stacks)), sum(chosen * math.prod(shape[1:]) for shape in stacks)

    def shapes(self, block_size: int, ranks: Ranks, vision_head_size: int | None = None) -> Shapes:
        share = self.outline if ranks.size == 1 else trace_shapes(lambda weights: self.load_layers(weights, ranks))[0]
        blocks = [block for _, block in blocks_of(share.layers)]
        attention = [block for block in blocks if isinstance(block, SelfAttention)]
        heads, *others = dict.fromkeys(block.heads for block in attention) or [self.config.heads]
        return Shapes(
            *(self.config.hidden_size, heads, block_size, any(block.window for block in attention), vision_head_size),
            other_heads=tuple(others),
            sees_ahead=any(block.sees_ahead for block in attention),
            delta_heads=next((block.heads for block in blocks if isinstance(block, DeltaRule)), None),
            has_stacks=any(isinstance(block, Experts) for block in blocks),
        )

    def load_ends(self, weights: Weights) -> DecoderEnds:
        config, kernels, reader = self.config, weights.kernels, weights.reader
        (embedding, shape), (head, _) = self.tables.items()

        def is_stored(module: str) -> bool:
            return any(reader.has(f"{module}.{ending}") for ending in ("weight", "qweight", "weight_packed"))

        # Tied weights are stored under either name. A checkpoint that has both is taken at its word.
        stored_head = embedding if self.ties_embeddings and not is_stored(head) else head
        stored_embedding = stored_head if self.ties_embeddings and not is_stored(embedding) else embedding
        output: Linear
        if (kernels.bits and not kernels.quantises_tables) or reader.is_quantised(stored_head):
            weight = reader.matrix(stored_head, shape)
            if weights.adapter and weights.adapter.touches([f"{head}.weight"]):
                weight = weights.adapter.merged(head, expanded(weight))
            output = kernels.head_linear(weight)
        else:
            output = weights.table(head, shape, stored_head)
        return DecoderEnds(
            weights.table(embedding, shape, stored_embedding),
            weights.rms_norm(f"{self.prefix}.norm", config.hidden_size, config.rms_norm_eps, offset=config.norm_offset),
            output,
            self.layer_inputs(weights) if self.layer_inputs else None,
        )

    def load_layers(self, weights: Weights, ranks: Ranks) -> LayerShare:
        # Layers that load side by side could meet their embeddings in any order.
        config, ropes = self.config, [] if isinstance(weights.reader, ShapeTrace) else list(self.outline.ropes)

        def angles(rope: Rope) -> int:
            if rope not in ropes:
                ropes.append(rope)
            return sum(earlier.size for earlier in ropes[: ropes.index(rope)])

        blocks = Blocks(
            weights, ranks, config.hidden_size, config.rms_norm_eps, config.norm_offset, config.biased(), angles
        )

        def load(index: int) -> DecoderLayer:
            own = weights / f"{self.prefix}.layers.{self.first_layer + index}"
            is_outermost = index in (0, config.num_hidden_layers - 1)
            return config.layer(replace(blocks, weights=own, is_outermost=is_outermost), index)

        layers = [weights.start(partial(load, index)) for index in range(config.num_hidden_layers)]
        return LayerShare([wait() for wait in layers], ropes, self.longest_span, weights.kernels)
