"""The work on which the start-up check times an operation's options, at a model's real sizes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vlm.devices.batch import Chunk, ForwardBatch
from vlm.devices.checks.trials import Trial
from vlm.devices.delta_rule import StateCache
from vlm.devices.kernels import Kernels
from vlm.devices.layers import Norm, Shapes
from vlm.devices.matmul import Matrices
from vlm.devices.paged import BlockTable, LayerCache
from vlm.devices.quantised import GROUP, Quantised
from vlm.devices.scaled import Scaling

Work = Callable[[], object]
_PROMPT, _BATCH, _VOCABULARY = 1024, 64, 150_000  # a photo's tokens, and the sequences that decode together
_MLP_RATIO, _EXPERTS, _CHOSEN, _WINDOW = 4, 32, 4, 64


def _all_of(*works: Work) -> Work:
    return lambda: [work() for work in works]


class Workloads:
    """Has a method for each operation with options, which returns the work that tells one option's values apart."""

    def __init__(self, kernels: Kernels, shapes: Shapes) -> None:
        self._kernels, self._shapes, self._device = kernels, shapes, kernels.device
        self._width = shapes.width + -shapes.width % GROUP

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._kernels.dtype, device=self._device)

    def _at_each_size(self, make: Callable[[int], Work]) -> Work:
        """A prompt is followed by many decodes, so the small sizes count several times."""
        return _all_of(*[make(1), make(_BATCH)] * 4, make(_PROMPT))

    def _cache(self, tokens: int) -> LayerCache:
        heads, block_size, dtype = self._shapes.heads, self._shapes.block_size, self._shapes.cache_dtype
        shape = -(-tokens // block_size), block_size, heads.kv, heads.size
        return LayerCache(*shape, dtype or self._kernels.dtype, self._device, grow=False)

    def norm(self, _: str) -> Work:
        norm = Norm(self._random(width := self._shapes.width), 1e-6)
        x, residual = self._random(2, _PROMPT, width)
        return self._at_each_size(lambda rows: partial(self._kernels.norm, x[:rows], residual[:rows], norm))

    def rotary(self, _: str) -> Work:
        size, patches = self._shapes.vision_head_size or self._shapes.heads.size, 4 * _PROMPT
        cos, sin = self._random(2, patches, size)
        return partial(self._kernels.rotary, self._random(patches, 16, size), cos, sin)

    def swiglu(self, _: str) -> Work:
        width = 2 * _MLP_RATIO * self._width
        return self._at_each_size(lambda rows: partial(self._kernels.swiglu, self._random(rows, width)))

    def fused_qkv(self, _: str) -> Work:
        heads, cache = self._shapes.heads, self._cache(_PROMPT)
        block = Trial(self._kernels, self._shapes, self._kernels.dtype).attention_layer(heads)

        def work(rows: int) -> Work:
            projected, (cos, sin) = (
                self._random(rows, heads.query + 2 * heads.kv, heads.size),
                self._random(2, rows, heads.size),
            )
            slots = torch.arange(rows, device=self._device)
            return partial(self._kernels.rotate_and_cache, block, projected, (cos, sin), cache, slots)

        return self._at_each_size(work)

    def attention(self, option: str) -> Work:
        heads, block_size = self._shapes.heads, self._shapes.block_size
        each = -(-_PROMPT // block_size)
        cache = self._cache(_BATCH * each * block_size)

        def work(sequences: int, start: int, end: int) -> Work:
            blocks = (range(at * each, at * each + -(-end // block_size)) for at in range(sequences))
            batch = ForwardBatch.of([Chunk(start, end, own) for own in blocks])
            attend, tables = (
                self._kernels.attention(batch, block_size, self._device),
                BlockTable(self._device).prepare(batch)(),
            )
            q = self._random(batch.tokens, heads.query, heads.size)
            return partial(attend, q, cache, tables, heads.size**-0.5, None)

        if option == "decodes":
            return _all_of(*[work(1, _PROMPT - 1, _PROMPT)] * 4, work(_BATCH, _PROMPT - 1, _PROMPT))
        return _all_of(work(2, 0, _PROMPT), work(1, _PROMPT, 2 * _PROMPT))

    def vision_attention(self, option: str) -> Work:
        size, patches = self._shapes.vision_head_size or 0, 4 * _PROMPT
        lengths = [_WINDOW] * (patches // _WINDOW) if option == "windows" else [patches]
        attend = self._kernels.vision_attention(lengths, self._device)
        q, k, v = self._random(patches, 3, 16, size).unbind(1)
        return partial(attend, q, k, v, size**-0.5)

    def _weight(self, outputs: int, is_scaled: bool) -> Quantised:
        """Returns a matrix in the form that the model most likely has."""
        shapes = self._shapes
        is_narrow = not is_scaled and (shapes.bits == 4 or (shapes.is_prequantised and not shapes.byte_arithmetic))
        groups = self._width // GROUP if is_narrow else 1
        codes = torch.randint(8, (16, groups, self._width // groups), dtype=torch.int8).repeat(-(-outputs // 16), 1, 1)
        scales, wide = torch.full((len(codes), groups, 1), 0.01), (is_scaled and shapes.byte_arithmetic) or "int8"
        return Quantised("int4" if is_narrow else wide, codes, scales, scales if is_narrow else None, self._width)

    def _rows(self, option: str) -> tuple[int, ...]:
        return {"few_rows": (1, _BATCH // 2), "some_rows": (_BATCH, 2 * _BATCH), "many_rows": (_PROMPT,)}[option]

    def quantised_linear(self, option: str) -> Work:
        weight = self._weight(2 * _MLP_RATIO * self._width, is_scaled=False)
        multiply = self._kernels.quantised_linear(weight, self._kernels.dtype, self._device)
        return _all_of(*(partial(multiply, self._random(rows, self._width)) for rows in self._rows(option)))

    def scale_rows(self, _: str) -> Work:
        format = self._shapes.byte_arithmetic
        assert format
        scaling = Scaling(format, width := _MLP_RATIO * self._width, rotates=format == "int8")
        return self._at_each_size(
            lambda rows: partial(self._kernels.scale_rows, self._random(rows, 2 * width), scaling, "silu", True)
        )

    def scaled_linear(self, option: str) -> Work:
        weight, kernels = self._weight(2 * _MLP_RATIO * self._width, is_scaled=True), self._kernels
        multiply, scaling = (
            kernels.scaled_linear(weight, kernels.dtype, self._device),
            weight.scaling(self._shapes.byte_arithmetic),
        )
        assert scaling
        inputs = (
            kernels.scale_rows(self._random(rows, self._width), scaling, None, False) for rows in self._rows(option)
        )
        return _all_of(*(partial(multiply, x) for x in inputs))

    def grouped_matmul(self, option: str) -> Work:
        shapes, kernels, outputs = self._shapes, self._kernels, self._width // 2
        if shapes.bits or shapes.is_prequantised:
            weights = [self._weight(outputs, bool(shapes.byte_arithmetic))] * _EXPERTS
            matrices = Matrices.place(weights, kernels.dtype, self._device, shapes.byte_arithmetic)
        else:
            matrices = Matrices(self._random(_EXPERTS, outputs, self._width))

        def work(rows: int) -> Work:
            grouped = kernels.grouped_matmul(torch.arange(rows * _CHOSEN, device=self._device) % _EXPERTS, _EXPERTS)
            return partial(grouped, kernels.input_of(matrices, self._random(rows, self._width)), matrices)

        return _all_of(*map(work, self._rows(option)))

    def delta_rule(self, option: str) -> Work:
        heads = self._shapes.delta_heads
        assert heads
        layer = Trial(self._kernels, self._shapes, self._kernels.dtype).delta_layer(heads)
        cache = StateCache(_BATCH, heads, self._kernels.dtype, self._device, grow=False)
        decodes = [Chunk(1, 2, states=(state, state)) for state in range(1, _BATCH + 1)]
        batch = ForwardBatch.of(decodes if option == "decodes" else [Chunk(0, _PROMPT, states=(1, 1))])
        qkv, rates = (self._random(batch.tokens, width) for width in (heads.channels, 2 * heads.value))
        return partial(self._kernels.delta_rule(batch, self._device), qkv, rates, layer, cache)

    def top_p(self, _: str) -> Work:
        weights = torch.rand(_BATCH, _VOCABULARY, device=self._device) ** 8
        shares = weights.new_full((_BATCH, 1), 0.9)
        return _all_of(*(partial(self._kernels.top_p, weights[:rows], shares[:rows]) for rows in (1, _BATCH)))
