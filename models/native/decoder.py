"""The Llama-shaped decoder: its tensors' names, and each rank's share of them.

A layer computes `x += out(attention(rotary(qkv(norm(x)))))`, then `x += down(silu(gate(norm(x))) * up(norm(x)))`. The
device runs all layers in one call: devices/stack.py has that loop in plain torch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from vlm.core.errors import SettingsError
from vlm.devices.kernels import Kernels
from vlm.devices.layers import CacheSpec, DecoderLayer, Heads, Linear, Norm, PoolShape, Shapes
from vlm.devices.ranks import Ranks
from vlm.devices.stack import LayerStack
from vlm.models.architecture import WeightCounts
from vlm.models.native.config import DecoderConfig
from vlm.models.native.rotary import frequencies
from vlm.models.native.weights import Weights, stacked, survey


def _part(total: int, index: int, parts: int, unit: int = 1) -> range:
    """Returns one of `parts` ranges. Later ones are larger, since rank 0 also holds the tower and the output layer."""
    units = -(-total // unit)
    return range(units * index // parts * unit, min(total, units * (index + 1) // parts * unit))


def split_heads(heads: Heads, rank: int, size: int) -> tuple[range, range]:
    """Returns a rank's query and KV heads. Shares may be uneven, and several ranks may keep copies of one KV head."""
    group = heads.query // heads.kv
    if size > heads.query:
        raise SettingsError(f"This model has {heads.query} attention heads, so it cannot be split {size} ways.")
    if size <= heads.kv:
        kv = _part(heads.kv, rank, size)
        return range(kv.start * group, kv.stop * group), kv
    head = next(head for head in range(heads.kv) if rank in _part(size, head, heads.kv))
    sharers = _part(size, head, heads.kv)
    own = _part(group, sharers.index(rank), len(sharers))
    return range(head * group + own.start, head * group + own.stop), range(head, head + 1)


@dataclass(frozen=True)
class LayerShare:
    """The decoder's layers on one rank: all of each, or that rank's heads and MLP columns."""

    layers: list[DecoderLayer]
    heads: Heads
    kernels: Kernels
    ranks: Ranks

    def cache_specs(self, block_size: int) -> list[CacheSpec]:
        return [CacheSpec(self.kernels.block_bytes(self.heads, block_size)) for _ in self.layers]

    def stack(self, pool: PoolShape) -> LayerStack:
        return self.kernels.layer_stack(self.layers, self.heads, pool, self.ranks.reduce)


@dataclass(frozen=True)
class DecoderEnds:
    """What comes before and after the layers. Only rank 0 has it."""

    embedding: Linear
    norm: Norm
    head: Linear


@dataclass(frozen=True)
class Decoder:
    """A decoder's config, and where its tensors are in the checkpoint. Making one raises Unsupported if need be."""

    config: DecoderConfig
    prefix: str = "model"
    ties_embeddings: bool = False
    head_name: str = "lm_head"

    def __post_init__(self) -> None:
        self.config.check()
        frequencies(self.config)

    @cached_property
    def tensor_shapes(self) -> dict[str, Sequence[int]]:
        return survey(lambda weights: (self.load_ends(weights), self.load_layers(weights, Ranks())))[1]

    def weight_counts(self, elsewhere: int = 0) -> WeightCounts:
        """Counts the decoder's weights. `elsewhere` is how many the rest of the model has."""
        layers = [shape for name, shape in self.tensor_shapes.items() if name.startswith(f"{self.prefix}.layers.")]
        return WeightCounts(
            total=elsewhere + sum(map(math.prod, self.tensor_shapes.values())),
            in_layers=sum(map(math.prod, layers)),
            quantisable=sum(math.prod(shape) for shape in layers if len(shape) == 2),
        )

    def shapes(self, block_size: int, ranks: Ranks, vision_head_size: int | None = None) -> Shapes:
        config = self.config
        query, kv = split_heads(config.heads, ranks.rank, ranks.size)
        has_windows = any(map(config.window, range(config.num_hidden_layers)))
        heads = Heads(len(query), len(kv), config.heads.size)
        return Shapes(config.hidden_size, heads, block_size, has_windows, vision_head_size)

    def load_ends(self, weights: Weights) -> DecoderEnds:
        config, kernels = self.config, weights.kernels
        table, head = f"{self.prefix}.embed_tokens.weight", f"{self.head_name}.weight"
        # Tied weights are stored under either name. A checkpoint that has both is taken at its word.
        if self.ties_embeddings and not weights.reader.has(head):
            head = table
        elif self.ties_embeddings and not weights.reader.has(table):
            table = head

        def matrix(name: str, bits: int | None) -> Linear:
            shape = (config.vocab_size, config.hidden_size)
            return weights.preloaded({name: shape}) or kernels.decoder_linear(weights.read(name, *shape), bits=bits)

        output = matrix(head, kernels.head_bits)
        embedding = output if table == head and not kernels.bits else matrix(table, None)
        return DecoderEnds(
            embedding, weights.rms_norm(f"{self.prefix}.norm", config.hidden_size, config.rms_norm_eps), output
        )

    def load_layers(self, weights: Weights, ranks: Ranks) -> LayerShare:
        layers = [
            _load_layer(self.config, weights / f"{self.prefix}.layers.{index}", index, ranks)
            for index in range(self.config.num_hidden_layers)
        ]
        return LayerShare(layers, self.shapes(0, ranks).heads, weights.kernels, ranks)


def _load_layer(config: DecoderConfig, weights: Weights, index: int, ranks: Ranks) -> DecoderLayer:
    kernels, heads, width, inner = weights.kernels, config.heads, config.hidden_size, config.intermediate_size
    attention, mlp, eps = weights / "self_attn", weights / "mlp", config.rms_norm_eps
    q_size, kv_size = heads.query * heads.size, heads.kv * heads.size
    q, kv = (range(own.start * heads.size, own.stop * heads.size) for own in split_heads(heads, ranks.rank, ranks.size))
    columns = _part(inner, ranks.rank, ranks.size, unit=128 if inner >= 512 * ranks.size else 1)

    def by_outputs(block: Weights, *parts: tuple[str, int, range], gated: bool = False) -> Linear:
        biases = [block.read(f"{name}.bias", size, rows=own) for name, size, own in parts if name in config.biased()]
        bias = stacked(biases) if biases else None
        if ready := block.preloaded({f"{name}.weight": (size, width) for name, size, _ in parts}, bias, gated):
            return ready
        weight = stacked([block.read(f"{name}.weight", size, width, rows=own) for name, size, own in parts])
        return kernels.decoder_linear(weight, bias, gated, kernels.bits)

    def by_inputs(block: Weights, name: str, size: int, own: range) -> Linear:
        # The ranks' outputs are summed, so only one adds the bias.
        bias = block.read(f"{name}.bias", width) if name in config.biased() and ranks.rank == 0 else None
        if ready := block.preloaded({f"{name}.weight": (width, size)}, bias):
            return ready
        return kernels.decoder_linear(block.read(f"{name}.weight", width, size, columns=own), bias, bits=kernels.bits)

    return DecoderLayer(
        attention_norm=weights.rms_norm("input_layernorm", width, eps),
        qkv=by_outputs(attention, ("q_proj", q_size, q), ("k_proj", kv_size, kv), ("v_proj", kv_size, kv)),
        q_norm=attention.rms_norm("q_norm", heads.size, eps) if config.has_qk_norm else None,
        k_norm=attention.rms_norm("k_norm", heads.size, eps) if config.has_qk_norm else None,
        window=config.window(index),
        out=by_inputs(attention, "o_proj", q_size, q),
        mlp_norm=weights.rms_norm("post_attention_layernorm", width, eps),
        gate_up=by_outputs(mlp, ("gate_proj", inner, columns), ("up_proj", inner, columns), gated=True),
        down=by_inputs(mlp, "down_proj", inner, columns),
    )
