"""The start-up check: each of an accelerator's operations against the reference on the CPU in float32."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vlm.core.errors import DeviceError, summary
from vlm.core.plan import Span
from vlm.devices.kernels import PlainLinear
from vlm.devices.layers import DecoderLayer, Heads, Norm, PoolShape, Shapes
from vlm.devices.operations import Candidates, Operations
from vlm.devices.quantised import GROUP, quantise
from vlm.devices.stack import TensorStack
from vlm.devices.transfer import upload

logger = logging.getLogger(__name__)

# Of the largest expected value. The reference starts from the same rounded inputs.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 8e-3, torch.bfloat16: 4e-2}
_LONG = 1100  # several back ends go wrong only past 1,024 keys


TYPICAL = Shapes(3584, Heads(28, 4, 128), 16, has_windows=True, vision_head_size=80)


class Trial:
    """Makes the same inputs for either side."""

    def __init__(self, shapes: Shapes, rounding: torch.dtype, dtype: torch.dtype, device: torch.device) -> None:
        self._shapes, self._rounding, self._dtype, self._device = shapes, rounding, dtype, device
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, *shape: int, spread: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator) * spread
        return values.to(self._rounding).to(self._dtype).to(self._device)

    def _cache(self, blocks: int) -> Tensor:
        return self._random(blocks, self._shapes.block_size, self._shapes.heads.kv, self._shapes.heads.size)

    def norm(self, operations: Operations) -> list[Tensor]:
        width, size = self._shapes.width, self._shapes.heads.size
        norm, head_norm = Norm(self._random(width), 1e-5), Norm(self._random(size), 0.1)
        return [
            *operations.norm(self._random(5, width), self._random(5, width), norm),
            *operations.norm(self._random(1, width, spread=100), None, norm),
            operations.norm(self._random(3, 5, size)[:, :2], None, head_norm)[0],
        ]

    def rotary(self, operations: Operations) -> list[Tensor]:
        heads = self._shapes.heads
        qk = self._random(7, heads.query + 2 * heads.kv, heads.size)[:, : heads.query + heads.kv]
        in_tower = [self._random(7, 3, 2, size)[:, 1] for size in [self._shapes.vision_head_size] if size]
        return [operations.rotary(x, *self._random(2, 7, x.shape[2])) for x in (qk, *in_tower)]

    def swiglu(self, operations: Operations) -> list[Tensor]:
        return [operations.swiglu(self._random(5, 4 * self._shapes.width, spread=3))]

    def kv_write(self, operations: Operations) -> list[Tensor]:
        heads, block_size = self._shapes.heads, self._shapes.block_size
        keys, values = self._cache(4), self._cache(4)
        k, v = self._random(3, 2 * heads.kv, heads.size).chunk(2, dim=1)
        operations.kv_write(k, v, keys, values, upload([4 * block_size - 1, 0, block_size * 3 // 2], self._device))
        return [keys, values]

    def attention(self, operations: Operations) -> list[Tensor]:
        heads, block_size = self._shapes.heads, self._shapes.block_size
        count = -(-_LONG // block_size) + 1
        keys, values = self._cache(count), self._cache(count)
        # Out of order, and shared as prefixes are, so that the tables add up to more than the pool.
        one, other = list(reversed(range(count))), [*range(1, count), 0]
        decodes = [Span(_LONG - 1, _LONG, one), Span(0, 1, other), Span(17, 18, other)]
        prompts = [Span(0, 37, one), Span(_LONG - 70, _LONG, other), Span(2, 5, other)]
        results = []
        for spans in (decodes, prompts[:1], decodes + prompts):
            attend = operations.attention(spans, block_size, self._device)
            q = self._random(sum(map(len, spans)), heads.query + 1, heads.size, spread=2)[:, 1:]
            for window in (None, 3, _LONG - 50) if self._shapes.has_windows else (None,):
                results.append(attend(q, keys, values, heads.size**-0.5, window))
        return results

    def vision_attention(self, operations: Operations) -> list[Tensor]:
        size, lengths = self._shapes.vision_head_size or 0, (64, 64, 4, _LONG, 24)
        q, k, v = self._random(sum(lengths), 3, 2, size, spread=1.4).unbind(1)
        return [operations.vision_attention(q, k, v, lengths, size**-0.5)]

    def quantised_linear(self, operations: Operations) -> list[Tensor]:
        weight, results = torch.randn(64, 256, generator=self._generator), []
        for bits in sorted({8, self._shapes.bits or 8}):  # the output layer always has 8
            multiply = operations.quantised_linear(
                quantise(weight, bits, 256 if bits == 8 else GROUP), self._dtype, self._device
            )
            results += [multiply(self._random(rows, 256)) for rows in (1, 5, 40)]
        return results

    def graphs(self, operations: Operations) -> list[Tensor]:
        """Runs decode steps of one layer, with new inputs, tables and batch sizes each time."""
        heads, block_size, width = self._shapes.heads, self._shapes.block_size, 64

        def linear(outputs: int, inputs: int, gated: bool = False) -> PlainLinear:
            weight = self._random(outputs, inputs, spread=inputs**-0.5)
            return PlainLinear(weight, None, operations.swiglu if gated else None)

        norm = Norm(self._random(width, spread=0) + 1, 1e-5)
        qkv, out = linear((heads.query + 2 * heads.kv) * heads.size, width), linear(width, heads.query * heads.size)
        layer = DecoderLayer(norm, qkv, out, norm, linear(2 * width, width, gated=True), linear(width, width))
        stack = TensorStack([layer], heads, PoolShape(9, block_size, sequences=4, context=3), operations)
        stack.record_graphs()
        results = []
        for position, sequences in enumerate((3, 3, 1)):
            spans = [Span(position, position + 1, [8 - s, 5 - s, 2 - s]) for s in range(sequences)]
            hidden, cos, sin = (self._random(sequences, size) for size in (width, heads.size, heads.size))
            results.append(stack(hidden, cos, sin, spans).clone())
        return results


def _problem(trial: Callable[[], list[Tensor]], expected: list[Tensor], tolerance: float) -> str | None:
    try:
        for ours, theirs in zip(trial(), expected, strict=True):
            if ours.shape != theirs.shape:
                return f"it gives {list(ours.shape)} where {list(theirs.shape)} is due"
            gap = float((ours.cpu().float() - theirs).abs().max() / theirs.abs().max())
            if math.isnan(gap) or gap > tolerance:
                return f"it differs from the reference by {gap:.1%}"
    except Exception as error:
        logger.debug("An operation raised.", exc_info=True)
        return summary(error)
    return None


@torch.inference_mode()
def choose_operations(
    candidates: Candidates, shapes: Shapes, dtype: torch.dtype, device: torch.device, lowest: Callable[[int], int]
) -> tuple[Operations, dict[str, str]]:
    """Returns the fastest version of each operation that passes on every rank, and their names."""
    reference, chosen, names = Operations(), Operations(), {}
    for operation, plain in vars(reference).items():
        if not {"vision_attention": shapes.vision_head_size, "quantised_linear": shapes.bits}.get(operation, True):
            continue
        versions: list[tuple[str, Any]] = [*candidates.get(operation, ()), ("reference", plain)]
        if operation == "graphs" and (len(versions) == 1 or not hasattr(chosen.attention, "refill")):
            continue
        expected = getattr(Trial(shapes, dtype, torch.float32, torch.device("cpu")), operation)(reference)
        for (name, version), following in zip(versions, [*versions[1:], None], strict=True):
            trying, trial = replace(chosen, **{operation: version}), Trial(shapes, dtype, dtype, device)
            problem = _problem(lambda: getattr(trial, operation)(trying), expected, _TOLERANCE[dtype])  # noqa: B023
            if lowest(problem is None):
                chosen, names[operation] = trying, name
                break
            failure = f"{operation} ({name}) failed its check on {device}: {problem or 'it failed on another rank'}"
            if following is None:
                raise DeviceError(f"{failure}. Try another dtype, or update the driver and torch.")
            logger.warning("%s. Trying %s instead.", failure, following[0])
    return chosen, names
