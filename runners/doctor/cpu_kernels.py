"""Compares the compiled kernels with plain torch on this CPU, at a real model's widths."""

from dataclasses import replace

import torch
from torch import Tensor

from vlm.devices.batch import Chunk, ForwardBatch
from vlm.devices.kernels import Kernels
from vlm.devices.layers import (
    Block,
    DeltaHeads,
    DeltaRule,
    Experts,
    Heads,
    Linear,
    Mlp,
    Norm,
    PoolShape,
    SelfAttention,
    StepInputs,
    Sublayer,
)
from vlm.devices.quantised import Weight, quantise
from vlm.models.native.layers import layer_stack

_WIDTH, _INNER, _HEADS, _DELTA_HEADS = 2048, 768, Heads(16, 2, 128), DeltaHeads(2, 4, 128, 128, 4)
_LONG, _BLOCK = 1100, 16


@torch.inference_mode()
def largest_gap(kernels: Kernels, form: str) -> float:
    """Returns the largest error as a share of the largest value. `form` is the weights' dtype, int8 or int4."""
    reference = Kernels(kernels.device, torch.float32, grow_cache=True)
    pairs = zip(_Trial(kernels, form).results(), _Trial(reference, form).results(), strict=True)
    return float(torch.stack([(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in pairs]).max())


class _Trial:
    """Makes the same weights and inputs for either side."""

    def __init__(self, kernels: Kernels, form: str) -> None:
        self._kernels, self._form, self._generator = kernels, form, torch.Generator().manual_seed(0)

    def results(self) -> list[Tensor]:
        return [*self._tower(), *self._decoder()]

    def _tower(self) -> list[Tensor]:
        kernels, lengths = self._kernels, (64, 4, _LONG)
        norm, linear = replace(self._norm(), bias=self._random(_WIDTH)), kernels.linear(self._weight(_INNER, _WIDTH))
        q, k, v = self._random(sum(lengths), 3, 2, 80).unbind(1)
        rotation = self._rotation(sum(lengths), 80)
        projected = kernels.project(linear, self._random(70, _WIDTH), norm, "gelu")
        return [
            projected,
            kernels.attend_images(q, k, v, kernels.vision_attention(lengths, q.device), 80**-0.5, rotation),
        ]

    def _decoder(self) -> list[Tensor]:
        norm, heads, delta, kernels = self._norm(), _HEADS, _DELTA_HEADS, self._kernels
        qkv, values = self._linear((heads.query + 2 * heads.kv) * heads.size), delta.value * delta.value_size
        attention = SelfAttention(norm, qkv, self._linear(_WIDTH), heads, heads.size**-0.5)
        mlp = Mlp(norm, self._linear(2 * _INNER, gated=True), self._linear(_WIDTH, _INNER))
        gate_up = kernels.stacked([[self._weight(256, _WIDTH)] for _ in range(2)], gated=True)
        down = kernels.stacked([[self._weight(_WIDTH, 128)] for _ in range(2)])
        recurrent = DeltaRule(
            *(norm, self._linear(delta.channels + values), self._linear(2 * delta.value)),
            *(self._random(delta.taps, delta.channels), -self._random(delta.value).abs(), self._random(delta.value)),
            *(self._norm(delta.value_size), self._linear(_WIDTH, values), delta),
        )
        # Both experts are chosen, so that rounding cannot change which.
        experts = Experts(norm, norm, self._linear(2), gate_up, down, 2, True)
        layers: list[list[Block]] = [[attention, mlp], [recurrent, experts]]
        table = list(range(-(-_LONG // _BLOCK) + 1, 0, -1))
        pool = PoolShape(len(table), _BLOCK, 2, _LONG, states=2)
        stack = layer_stack(kernels, [[Sublayer((block,)) for block in layer] for layer in layers], pool)
        results = []
        for long, short in (((0, _LONG - 1), (0, 5)), ((_LONG - 1, _LONG), (5, 6))):
            batch = ForwardBatch.of([Chunk(*long, table[1:], (1, 1)), Chunk(*short, table[:1], (2, 2))])
            inputs = StepInputs(self._random(batch.tokens, _WIDTH), *self._rotation(batch.tokens, heads.size))
            results.append(stack.prepare(batch)(inputs).clone())
        return results

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _rotation(self, tokens: int, size: int) -> tuple[Tensor, Tensor]:
        angles = self._random(tokens, size // 2).repeat(1, 2)
        return angles.cos(), angles.sin()

    def _norm(self, width: int = _WIDTH) -> Norm:
        return Norm(1 + self._random(width) / 8, 1e-6)

    def _weight(self, outputs: int, inputs: int) -> Weight:
        weight = self._random(outputs, inputs) * inputs**-0.5
        return quantise(weight, int(self._form[3:])) if "int" in self._form else weight.to(getattr(torch, self._form))

    def _linear(self, outputs: int, inputs: int = _WIDTH, gated: bool = False) -> Linear:
        return self._kernels.decoder_linear(self._weight(outputs, inputs), None, gated, self._kernels.bits)
