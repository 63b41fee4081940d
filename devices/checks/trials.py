"""The inputs on which the start-up check tries each operation."""

from dataclasses import replace

import torch
from torch import Tensor

from vlm.devices.batch import Chunk, ForwardBatch
from vlm.devices.delta_rule import StateCache
from vlm.devices.kernels import Kernels
from vlm.devices.layers import Activation, DeltaHeads, DeltaRule, Heads, Norm, SelfAttention, Shapes
from vlm.devices.linear import PlainLinear
from vlm.devices.matmul import Matrices
from vlm.devices.paged import BlockTable, LayerCache, write_kv
from vlm.devices.quantised import GROUP, Format, Quantised, Weight, quantise, quantise_by_row
from vlm.devices.scaled import ScaledRows, Scaling, fitted, scaled
from vlm.devices.transfer import upload

_LONG = 1100  # several back ends go wrong only past 1,024 keys
_MANY = 48  # decodes. Libraries have other kernels for a large batch
WIDTH, _EXPERTS = 64, 5


class Trial:
    """Makes the same inputs for either side."""

    def __init__(self, kernels: Kernels, shapes: Shapes, rounding: torch.dtype) -> None:
        self._kernels, self._dtype, self._device = kernels, kernels.dtype, kernels.device
        self._shapes, self._rounding, self._generator = shapes, rounding, torch.Generator().manual_seed(0)

    def run(self, operation: str) -> list[Tensor]:
        return getattr(self, operation)()  # type: ignore[no-any-return]

    def _random(self, *shape: int, spread: float = 1.0) -> Tensor:
        return (self._host(*shape) * spread).to(self._rounding).to(self._dtype).to(self._device)

    def _host(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _cache(self, blocks: int, heads: Heads) -> LayerCache:
        """Returns a cache that is full of values."""
        block_size, dtype = self._shapes.block_size, self._shapes.cache_dtype or self._dtype
        cache = LayerCache(blocks - 1, block_size, heads.kv, heads.size, dtype, torch.device("cpu"), grow=False)
        k, v = self._host(2, blocks * block_size, heads.kv, heads.size).to(self._rounding)
        write_kv(k, v, cache, torch.arange(len(k)))
        cache.keys, cache.values = cache.keys.to(self._device), cache.values.to(self._device)
        cache.scales = None if cache.scales is None else cache.scales.to(self._device)
        return cache

    def _blurred(self, x: Tensor) -> Tensor:
        """Sums 8-bit values by random weights. Two right versions round a few of them apart, which this hides."""
        rows = x.cpu().float().flatten(1)
        return rows @ self._host(rows.shape[1], 32)

    def _contents(self, cache: LayerCache, slots: Tensor) -> list[Tensor]:
        if cache.scales is None:
            return [cache.keys, cache.values]
        return [self._blurred(x) for x in cache.read(slots, torch.float32)]

    def norm(self) -> list[Tensor]:
        width, size = self._shapes.width, self._shapes.heads.size
        norm, head_norm = Norm(self._random(width), 1e-5), Norm(self._random(size), 0.1)
        return [
            *self._kernels.norm(self._random(5, width), self._random(5, width), norm),
            *self._kernels.norm(self._random(1, width, spread=100), None, norm),
            self._kernels.norm(self._random(3, 5, size)[:, :2], None, head_norm)[0],
        ]

    def rotary(self) -> list[Tensor]:
        heads = self._shapes.heads
        qk = self._random(7, heads.query + 2 * heads.kv, heads.size)[:, : heads.query + heads.kv]
        in_tower = [self._random(7, 3, 2, size)[:, 1] for size in [self._shapes.vision_head_size] if size]
        return [self._kernels.rotary(x, *self._random(2, 7, x.shape[2])) for x in (qk, *in_tower)]

    def swiglu(self) -> list[Tensor]:
        return [self._kernels.swiglu(self._random(5, 4 * self._shapes.width, spread=3))]

    def kv_write(self) -> list[Tensor]:
        heads, block_size = self._shapes.heads, self._shapes.block_size
        cache, slots = self._cache(4, heads), upload([4 * block_size - 1, 0, block_size * 3 // 2], self._device)
        k, v = self._random(3, 2 * heads.kv, heads.size).chunk(2, dim=1)
        self._kernels.kv_write(k * 1024, v / 64, cache, slots)  # out of FP8's own range
        return self._contents(cache, slots)

    def fused_qkv(self) -> list[Tensor]:
        results, slots = [], upload([2 * self._shapes.block_size - 1, 0, 1], self._device)
        for heads in (self._shapes.heads, *self._shapes.other_heads):
            plain, (q, k, v) = self.attention_layer(heads), (Norm(self._random(heads.size), 0.1) for _ in range(3))
            normed = replace(plain, q_norm=q, k_norm=k, v_norm=v, angles=(heads.size, 0))
            for block in (plain, normed, replace(normed, reuses=0)):
                cache, (cos, sin) = self._cache(2, heads), self._random(2, 3, 2 * heads.size)
                rows = self._random(3, 2 * (heads.query + heads.kv), heads.size, spread=2)
                queries = self._kernels.rotate_and_cache(block, rows, (cos, sin), cache, slots)
                results += [queries, *self._contents(cache, slots)]
        return results

    def attention(self) -> list[Tensor]:
        kinds = (self._shapes.heads, *self._shapes.other_heads)
        return [result for heads in kinds for result in self._attention(heads)]

    def _attention(self, heads: Heads) -> list[Tensor]:
        block_size = self._shapes.block_size
        count = -(-max(_LONG, 90) // block_size) + 1
        cache = self._cache(count, heads)
        # Out of order, and shared as prefixes are, so that the tables add up to more than the pool.
        one, other = list(reversed(range(count))), [*range(1, count), 0]
        decodes = [Chunk(_LONG - 1, _LONG, one), Chunk(0, 1, other), Chunk(17, 18, other)]
        prompts = [Chunk(0, 37, one), Chunk(_LONG - 70, _LONG, other), Chunk(2, 5, other)]
        images = [decodes[2], Chunk(5, 90, one, bidirectional=[range(2, 9), range(12, 85)])]
        many = [Chunk(at % _LONG, at % _LONG + 1, other if at % 2 else one) for at in range(0, 3 * _MANY, 3)]
        results = []
        fresh = [
            decodes[0],
            prompts[0],
            decodes[2],
            Chunk(9, 80, other),
        ]  # mostly new tokens, as torch's attention takes
        for chunks in (decodes, many, fresh, decodes + prompts, *[images] * self._shapes.sees_ahead):
            batch = ForwardBatch.of(chunks)
            attend = self._kernels.attention(batch, block_size, self._device)
            tables = BlockTable(self._device).prepare(batch)()
            q = self._random(batch.tokens, heads.query + 1, heads.size, spread=2)[:, 1:]
            for window in (None, 3, _LONG - 50) if self._shapes.has_windows else (None,):
                results.append(attend(q, cache, tables, heads.size**-0.5, window))
        return results

    def vision_attention(self) -> list[Tensor]:
        size, results = self._shapes.vision_head_size or 0, []
        for lengths in ((64, 4, _LONG, 24), (64, 4, 64, 24)):
            q, k, v = self._random(sum(lengths), 3, 2, size, spread=1.4).unbind(1)
            results.append(self._kernels.vision_attention(lengths, self._device)(q, k, v, size**-0.5))
        return results

    def quantised_linear(self) -> list[Tensor]:
        results = []
        for weight in self._quantised():
            multiply = self._kernels.quantised_linear(weight, self._dtype, self._device)
            results += [multiply(self._random(rows, 256)) for rows in (1, 5, 40, 150)]
        return results

    def scale_rows(self) -> list[Tensor]:
        format, results = self._shapes.byte_arithmetic or "int8", []
        forms: tuple[tuple[Activation | None, bool], ...] = (
            *((None, False), ("silu", True), ("gelu_tanh", True), ("gelu", False), ("quick_gelu", False)),
        )
        for number, (activation, gated) in enumerate(forms):
            scaling = Scaling(format, 4224, rotates=format == "int8" and number < 3)
            y = self._random(3, 4200 * (1 + gated), spread=3)
            rows = self._kernels.scale_rows(y, scaling, activation, gated)
            results += [self._blurred(ScaledRows(rows.codes.cpu(), rows.scales.cpu(), torch.float32).expanded())]
        return results

    def scaled_linear(self) -> list[Tensor]:
        results = []
        for weight in self._scaled():
            multiply = self._kernels.scaled_linear(weight, self._dtype, self._device)
            results += [multiply(self._scaled_rows(rows, weight)) for rows in (1, 5, 40, 150)]
        return results

    def _scaled(self) -> list[Quantised]:
        """Returns a matrix in each form that the model may multiply in 8 bits."""
        if not (format := self._shapes.byte_arithmetic):
            return []
        by_row = quantise_by_row(self._host(80, 320), format)
        codes, scales = by_row.codes[:, 0, :256].unflatten(1, (2, 128)), self._host(80, 2, 1).to(self._rounding) / 512
        return [by_row, *[Quantised(format, codes.contiguous(), scales, None, 256)] * self._shapes.is_prequantised]

    def _scaled_rows(self, rows: int, weight: Quantised) -> ScaledRows:
        """They are rounded on the host, so that both sides have the very same."""
        scaling = weight.scaling(self._shapes.byte_arithmetic)
        assert scaling
        made = scaled(fitted(self._host(rows, weight.inputs), scaling), scaling.format)
        return ScaledRows(made.codes.to(self._device), made.scales.to(self._device), self._dtype)

    def routing(self) -> list[Tensor]:
        # Far enough apart that none tie in 16 bits.
        logits = torch.stack([torch.randperm(60, generator=self._generator) for _ in range(7)]) / 8 - 3
        logits, scales = logits.to(self._dtype).to(self._device), self._random(60)
        routed = self._kernels.routing(logits, 3, True, None), self._kernels.routing(logits, 8, False, scales)
        return [result for weights, picks in routed for result in (weights, picks.float().sin())]

    def grouped_matmul(self) -> list[Tensor]:
        plain = [self._host(72, 256).to(self._rounding) for _ in range(_EXPERTS)]
        stacks: list[tuple[Weight, ...]] = [tuple(plain), *zip(*(self._quantised() for _ in plain), strict=True)]
        in_bytes, results = list(zip(*(self._scaled() for _ in plain), strict=True)), []
        for rows, each in ((1, 2), (3, 1), (90, 2)):  # one expert is never picked
            picks = torch.randint(_EXPERTS - 1, [rows * each], generator=self._generator)
            grouped = self._kernels.grouped_matmul((picks + (picks > 1)).to(self._device), _EXPERTS)
            for stack in stacks:
                results.append(grouped(self._random(rows, 256), Matrices.place(stack, self._dtype, self._device)))
            for weights in in_bytes:
                matrices = Matrices.place(weights, self._dtype, self._device, self._shapes.byte_arithmetic)
                results.append(grouped(self._scaled_rows(rows, weights[0]), matrices))
        return results

    def expert_sum(self) -> list[Tensor]:
        return [self._kernels.expert_sum(self._random(5, 3, self._shapes.width), self._random(5, 3).float())]

    def _quantised(self) -> list[Quantised]:
        """Returns a matrix in each form that the model may have."""
        weight, bits = self._host(64, 256), self._shapes.bits
        forms = [quantise(weight, own, 256 if own == 8 else GROUP) for own in ({8, bits} if bits else ())]

        def stored(format: Format, codes: Tensor, groups: Tensor, has_zeros: bool) -> Quantised:
            scales, zeros = self._host(2, 64, int(groups.max()) + 1).to(self._rounding)
            return Quantised.grouped(
                format, codes.view(torch.int8), scales / 8, zeros.round() if has_zeros else None, groups
            )

        if self._shapes.is_prequantised:
            inputs, integers = torch.arange(256), (weight * 2).clamp(-8, 7).to(torch.int8)
            scattered = torch.randperm(256, generator=self._generator) // 32
            forms += [stored("int4", integers, groups, True) for groups in (inputs // 128, scattered)]
            forms.append(stored("int8", integers * 15, inputs * 0, False))
            forms.append(stored("float8", (weight**3).to(torch.float8_e4m3fn), inputs // 128, False))
        return forms

    def delta_rule(self) -> list[Tensor]:
        real = self._shapes.delta_heads
        assert real
        heads = replace(real, key=1, value=real.value // real.key)
        layer, cache = self.delta_layer(heads), StateCache(4, heads, self._dtype, self._device, grow=False)
        first = [Chunk(0, 70, states=(1, 1)), Chunk(0, 1, states=(2, 2)), Chunk(0, 2, states=(4, 4))]
        second = [Chunk(1, 2, states=(2, 2)), Chunk(70, 89, states=(1, 3)), Chunk(0, 1, states=(4, 4))]
        results = []
        for batch in map(ForwardBatch.of, (first, second)):
            qkv, rates = (self._random(batch.tokens, size) for size in (heads.channels + 1, 2 * heads.value))
            results.append(self._kernels.delta_rule(batch, self._device)(qkv[:, 1:], rates, layer, cache))
        return [*results, cache.tails, cache.matrices]

    def top_p(self) -> list[Tensor]:
        """Returns the share of each row that stays, for rows from flat to sharp."""
        logits = self._host(4, 5000) * torch.tensor([[0.5], [2.0], [4.0], [9.0]])
        weights = (logits - logits.amax(1, keepdim=True)).exp()
        cut_offs = self._kernels.top_p(
            weights.to(self._device), upload([[0.3], [0.95], [0.7], [0.5]], self._device, "f4")
        )
        return [(weights * (weights >= cut_offs.cpu())).sum(1) / weights.sum(1)]

    def _linear(self, outputs: int, inputs: int = WIDTH) -> PlainLinear:
        return PlainLinear(self._random(outputs, inputs, spread=inputs**-0.5), activated=self._kernels.activated)

    def _plain_norm(self, width: int) -> Norm:
        return Norm(self._random(width, spread=0) + 1, 1e-5)

    def attention_layer(self, heads: Heads) -> SelfAttention:
        qkv, out = (
            self._linear((heads.query + 2 * heads.kv) * heads.size),
            self._linear(WIDTH, heads.query * heads.size),
        )
        return SelfAttention(self._plain_norm(WIDTH), qkv, out, heads, heads.size**-0.5)

    def delta_layer(self, heads: DeltaHeads) -> DeltaRule:
        values = heads.value * heads.value_size
        return DeltaRule(
            norm=self._plain_norm(WIDTH),
            qkvz=self._linear(heads.channels + values),
            rates=self._linear(2 * heads.value),
            convolution=self._random(heads.taps, heads.channels).float(),
            decay=-self._random(heads.value, spread=0.2).float().abs(),
            time_bias=self._random(heads.value).float(),
            out_norm=self._plain_norm(heads.value_size),
            out=self._linear(WIDTH, values),
            heads=heads,
        )
