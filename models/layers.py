"""Reads a Llama-shaped decoder's layers for the kernels: all of each, or one rank's share."""

from dataclasses import dataclass
from typing import Any

import torch

from vlm.core.errors import SettingsError
from vlm.devices.kernels import Kernels
from vlm.devices.layers import DecoderLayer, Heads, Linear, Norm, PoolShape
from vlm.devices.ranks import Ranks
from vlm.devices.stack import LayerStack
from vlm.models.checkpoint import Checkpoint


def _part(total: int, index: int, parts: int, unit: int = 1) -> range:
    """Later parts are the larger ones, since rank 0 also holds the tower and the output layer."""
    units = -(-total // unit)
    return range(units * index // parts * unit, min(total, units * (index + 1) // parts * unit))


def split_heads(heads: Heads, rank: int, size: int) -> tuple[range, range]:
    """A rank's query and KV heads. Shares may be uneven, and with few KV heads, several ranks keep copies of one."""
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
    layers: list[DecoderLayer]
    heads: Heads
    kernels: Kernels
    ranks: Ranks

    def block_bytes(self, block_size: int) -> list[int]:
        return [self.kernels.block_bytes(len(self.layers), self.heads, block_size)]

    def stack(self, pool: PoolShape) -> LayerStack:
        return self.kernels.layer_stack(self.layers, self.heads, pool, self.ranks.reduce)


def load_norm(module: Any, checkpoint: Checkpoint, kernels: Kernels) -> Norm:
    return Norm(kernels.place(checkpoint.tensor(module)), module.variance_epsilon)


def window_of(layer: Any) -> int | None:
    # Qwen decides layer by layer. Mistral has one window for all, and keeps it in its config.
    attention = layer.self_attn
    return getattr(attention.config if attention.config.model_type == "mistral" else attention, "sliding_window", None)


def load_layers(skeleton: Any, checkpoint: Checkpoint, kernels: Kernels, heads: Heads, ranks: Ranks) -> LayerShare:
    query_heads, kv_heads = split_heads(heads, ranks.rank, ranks.size)
    q, kv = (range(own.start * heads.size, own.stop * heads.size) for own in (query_heads, kv_heads))

    def by_outputs(*parts: tuple[Any, range], gated: bool = False) -> Linear:
        def stacked(parameter: str) -> torch.Tensor:
            return torch.cat([checkpoint.tensor(module, parameter, rows=rows) for module, rows in parts])

        return kernels.decoder_linear(
            stacked("weight"), None if parts[0][0].bias is None else stacked("bias"), gated, kernels.bits
        )

    def by_inputs(module: Any, columns: range) -> Linear:
        # The ranks' outputs are summed, so only one adds the bias.
        bias = checkpoint.tensor(module, "bias") if module.bias is not None and ranks.rank == 0 else None
        return kernels.decoder_linear(checkpoint.tensor(module, columns=columns), bias, bits=kernels.bits)

    def layer(source: Any) -> DecoderLayer:
        attention, mlp = source.self_attn, source.mlp
        width = mlp.up_proj.out_features
        inner = _part(width, ranks.rank, ranks.size, unit=128 if width >= 512 * ranks.size else 1)
        has_head_norms = hasattr(attention, "q_norm")
        return DecoderLayer(
            attention_norm=load_norm(source.input_layernorm, checkpoint, kernels),
            qkv=by_outputs((attention.q_proj, q), (attention.k_proj, kv), (attention.v_proj, kv)),
            out=by_inputs(attention.o_proj, q),
            mlp_norm=load_norm(source.post_attention_layernorm, checkpoint, kernels),
            gate_up=by_outputs((mlp.gate_proj, inner), (mlp.up_proj, inner), gated=True),
            down=by_inputs(mlp.down_proj, inner),
            q_norm=load_norm(attention.q_norm, checkpoint, kernels) if has_head_norms else None,
            k_norm=load_norm(attention.k_norm, checkpoint, kernels) if has_head_norms else None,
            window=window_of(source),
        )

    layers = list(map(layer, skeleton.get_decoder().layers))
    return LayerShare(layers, Heads(len(query_heads), len(kv_heads), heads.size), kernels, ranks)
