"""Reads the blocks that decoders are made of, each as one rank's share. devices/stack.py runs them in plain torch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from vlm.devices.layers import Activation, DeltaHeads, DeltaRule, Experts, Heads, Matrix, Mlp, Norm, SelfAttention
from vlm.devices.ranks import Ranks
from vlm.models.native.rotary import Rope
from vlm.models.native.shares import split_columns, split_heads
from vlm.models.native.weights import Piece, Weights

_NARROW = 1024  # a model no wider loses the most to rounding, and has the least memory to save
_SPIKE = 25  # times a matrix's typical weight. Such a weight makes activations that are too large to round well


def _rows(
    heads: range, size: int, order: Sequence[int] | None = None, stride: int = 0, first: int = 0
) -> Sequence[int]:
    """Returns the rows of these heads, which start every `stride` rows from `first`."""
    if not (order or stride):
        return range(first + heads.start * size, first + heads.stop * size)
    return [first + head * (stride or size) + place for head in heads for place in order or range(size)]


def _has_spike(weight: Tensor) -> bool:
    return bool(weight.abs().max() > _SPIKE * weight.norm() / weight.numel() ** 0.5)


@dataclass(frozen=True)
class Blocks:
    """Reads one decoder layer's blocks, under transformers' usual names."""

    weights: Weights
    ranks: Ranks
    width: int
    eps: float
    norm_offset: int
    biased: Collection[str]  # the projections that have a bias
    angles: Callable[[Rope], int]  # where an embedding's columns start
    is_outermost: bool = False  # the first layer or the last

    def norm(self, name: str) -> Norm:
        return self.weights.rms_norm(name, self.width, self.eps, offset=self.norm_offset)

    def attention(
        self,
        heads: Heads,
        rope: Rope,
        window: int | None = None,
        has_qk_norm: bool = False,
        is_gated: bool = False,
        keys_are_values: bool = False,
        reuses: int | None = None,
    ) -> SelfAttention:
        """In a gated one, q_proj gives each head's gate after its query."""
        weights, size, order = self.weights / "self_attn", heads.size, rope.order()
        query, kv = split_heads(heads.query, heads.kv, self.ranks.rank, self.ranks.size)
        stride = 2 * size if is_gated else 0
        pieces = [self._piece("q_proj", heads.query * (stride or size), _rows(query, size, order, stride))]
        if reuses is None:
            pieces.append(self._piece("k_proj", heads.kv * size, _rows(kv, size, order)))
            pieces.append(self._piece("k_proj" if keys_are_values else "v_proj", heads.kv * size, _rows(kv, size)))
        if is_gated:
            pieces.append(replace(pieces[0], rows=_rows(query, size, None, stride, first=size)))

        def head_norm(name: str) -> Norm | None:
            return weights.rms_norm(name, size, self.eps, order, self.norm_offset) if has_qk_norm else None

        return SelfAttention(
            norm=self.norm("input_layernorm"),
            qkv=weights.matrix(pieces, self.width, is_sensitive=True, is_fragile=lambda _: self.width <= _NARROW),
            out=self._output(weights, "o_proj", heads.query * size, range(query.start * size, query.stop * size)),
            heads=Heads(len(query), len(kv), size),
            scale=size**-0.5,
            angles=(self.angles(rope), self.angles(replace(rope, log_growth=0))),
            q_norm=head_norm("q_norm"),
            k_norm=head_norm("k_norm") if reuses is None else None,
            window=window,
            is_gated=is_gated,
            reuses=reuses,
        )

    def delta_rule(self, heads: DeltaHeads) -> DeltaRule:
        weights, keys, values = self.weights / "linear_attn", heads.key * heads.key_size, heads.value * heads.value_size
        value, key = split_heads(heads.value, heads.key, self.ranks.rank, self.ranks.size)
        own_values = range(value.start * heads.value_size, value.stop * heads.value_size)
        channels = [first + row for first in (0, keys) for row in _rows(key, heads.key_size)]
        channels += [2 * keys + row for row in own_values]
        pieces = [Piece("in_proj_qkv", heads.channels, channels), Piece("in_proj_z", values, own_values)]
        rates = [Piece(name, heads.value, value) for name in ("in_proj_b", "in_proj_a")]

        def wide(tensor: Tensor) -> Tensor:
            return tensor.float().contiguous().to(weights.kernels.device)

        return DeltaRule(
            norm=self.norm("input_layernorm"),
            qkvz=weights.matrix(pieces, self.width),
            rates=weights.matrix(rates, self.width, rounds=False),
            convolution=wide(weights.read("conv1d.weight", heads.channels, 1, heads.taps, rows=channels).flatten(1).T),
            decay=-wide(weights.read("A_log", heads.value, rows=value)).exp(),
            time_bias=wide(weights.read("dt_bias", heads.value, rows=value)),
            out_norm=weights.rms_norm("norm", heads.value_size, self.eps),
            out=self._output(weights, "out_proj", values, own_values),
            heads=replace(heads, key=len(key), value=len(value)),
        )

    def mlp(
        self, norm: Norm, inner: int, activation: Activation = "silu", name: str = "mlp", is_stacked: bool = False
    ) -> Mlp:
        """A stacked one is stored as gate_up_proj."""
        weights, own = self.weights / name, split_columns(inner, self.ranks)
        pieces = [self._piece(projection, inner, own) for projection in ("gate_proj", "up_proj")]
        if is_stacked:
            pieces = [Piece("gate_up_proj", 2 * inner, _rows(own, 1, first=first)) for first in (0, inner)]
        is_narrow = self.width <= _NARROW
        gate_up = weights.matrix(pieces, self.width, gated=True, is_fragile=lambda _: is_narrow and self.is_outermost)
        down = weights.matrix(
            *([self._summed_piece("down_proj")], inner, own),
            is_sensitive=is_narrow,
            is_fragile=lambda weight: is_narrow and (self.is_outermost or _has_spike(weight)),
        )
        return Mlp(norm, gate_up, down, activation)

    def experts(
        self, norm: Norm, count: int, inner: int, chosen: int, normalises: bool = True,
        router: str = "mlp.gate", name: str = "mlp.experts",
    ) -> Experts:  # fmt: skip
        """Each rank has a part of every expert, so that all are equally busy whichever a token picks."""
        gate_up, down = (self.weights / name).experts(count, inner, self.width, split_columns(inner, self.ranks))
        return Experts(norm, norm, self.whole(router, count, self.width), gate_up, down, chosen, normalises)

    def whole(self, name: str, outputs: int, inputs: int) -> Matrix:
        """Reads a small matrix that every rank has all of, and that is never quantised."""
        return self.weights.matrix([Piece(name, outputs)], inputs, rounds=False)

    def _piece(self, name: str, outputs: int, rows: Sequence[int]) -> Piece:
        return Piece(name, outputs, rows, name in self.biased)

    def _output(self, weights: Weights, name: str, inputs: int, own: range) -> Matrix:
        return weights.matrix([self._summed_piece(name)], inputs, own)

    def _summed_piece(self, name: str) -> Piece:
        """The ranks' outputs are summed, so only one adds the bias."""
        return Piece(name, self.width, bias=name in self.biased and self.ranks.rank == 0)
