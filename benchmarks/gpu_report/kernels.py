"""Times each of our kernels beside torch's own at Qwen2.5-VL-7B's sizes, and prints a row for each."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_report.card import IS_SIMULATED, ceilings, floor, kernel_seconds, open_card
from vlm.configs.settings import Settings
from vlm.core.errors import summary
from vlm.core.text import pairs
from vlm.devices.base import BYTE_FORMATS, Device
from vlm.devices.batch import Chunk, ForwardBatch
from vlm.devices.checks.choosing import TYPICAL
from vlm.devices.checks.trials import Trial
from vlm.devices.delta_rule import StateCache
from vlm.devices.kernels import Kernels
from vlm.devices.layers import DeltaHeads, Norm
from vlm.devices.matmul import Matrices
from vlm.devices.paged import BlockTable, LayerCache
from vlm.devices.quantised import GROUP, quantise, quantise_by_row
from vlm.devices.ranks import Ranks

Work = Callable[[], object]
_BLOCK = 16
_DELTA_HEADS = DeltaHeads(1, 2, 32, 32, 4) if IS_SIMULATED else DeltaHeads(16, 32, 128, 128, 4)  # Qwen3.5's
_SHAPES = replace(TYPICAL, has_windows=False, delta_heads=_DELTA_HEADS)


@dataclass(frozen=True)
class Case:
    """One operation at one size, with the work that it cannot avoid."""

    name: str
    ours: Work
    theirs: dict[str, Work]
    operations: float
    bytes_moved: float


def size(real: int) -> int:
    """Triton's interpreter would take hours at a real size."""
    return max(1, real // 64) if IS_SIMULATED else real


class Cases:
    """Makes the cases one at a time, so that only one holds memory."""

    def __init__(self, ours: Kernels, in_bytes: dict[str, Kernels]) -> None:
        self._in_bytes = in_bytes
        self._ours, self._dtype, self._device = ours, ours.dtype, ours.device
        self._plain = Kernels(ours.device, ours.dtype, grow_cache=False)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device)

    def _beside_plain(self, name: str, operation: str, *arguments: object, moved: int) -> Case:
        ours, plain = (partial(getattr(each, operation), *arguments) for each in (self._ours, self._plain))
        return Case(name, ours, {"plain torch": plain}, 0, moved)

    def attention(self) -> Iterator[Case]:
        heads = TYPICAL.heads
        for sequences, new, keys in ((1, 1, 1024), (1, 1, 16384), (256, 1, 1024), (1, 1024, 1024), (1, 8192, 8192)):
            sequences, new, keys = size(sequences), size(new), size(keys)
            blocks = keys // _BLOCK
            chunks = [Chunk(keys - new, keys, range(at * blocks, (at + 1) * blocks)) for at in range(sequences)]
            tables = BlockTable(self._device).prepare(batch := ForwardBatch.of(chunks))()
            q = self._random(sequences * new, heads.query, heads.size)
            cache = LayerCache(0, _BLOCK, heads.kv, heads.size, self._dtype, self._device, grow=True)
            k, v = cache.keys, cache.values = self._random(2, sequences * blocks, _BLOCK, heads.kv, heads.size)
            ours = partial(self._ours.attention(batch, _BLOCK, self._device), q, cache, tables, heads.size**-0.5, None)
            dense = (x.view(sequences, -1, *x.shape[-2:]).transpose(1, 2) for x in (q, k, v))
            operations = 4 * q.numel() * keys / (2 if new > 1 else 1)
            name = f"Attention: {sequences} x {new:,} tokens on {keys:,} keys"
            yield Case(name, ours, _sdpa(*dense, is_causal=new > 1), operations, 2 * (k.nbytes + q.nbytes))

    def vision_attention(self) -> Iterator[Case]:
        for windows, length in ((size(64), 64), (1, size(4096))):
            q, k, v = self._random(3, windows * length, 16, 80)
            ours = partial(self._ours.vision_attention((length,) * windows, self._device), q, k, v, 80**-0.5)
            dense = (x.view(windows, length, 16, 80).transpose(1, 2) for x in (q, k, v))
            name = f"Tower attention: {windows} x {length:,} patches"
            yield Case(name, ours, _sdpa(*dense, is_causal=False), 4 * q.numel() * length, 4 * q.nbytes)

    def matmuls(self) -> Iterator[Case]:
        weight = self._random(size(2 * 18944), 128 if IS_SIMULATED else 3584)
        for bits in (8, 4):
            rounded = quantise(weight, bits, GROUP if bits == 4 else weight.shape[1])
            multiply = self._ours.quantised_linear(rounded, self._dtype, self._device)
            for rows in sorted({size(rows) for rows in (1, 32, 256, 2048)}):
                x = self._random(rows, weight.shape[1])
                theirs: dict[str, Work] = {"cuBLAS in 16 bits": partial(functional.linear, x, weight)}
                work = (2 * rows * weight.numel(), weight.numel() * bits / 8)
                yield Case(f"{bits}-bit MLP matmul: {rows:,} rows", partial(multiply, x), theirs, *work)

    def byte_matmuls(self) -> Iterator[Case]:
        """Each with the rounding of its inputs. The floor is that of 16-bit arithmetic."""
        weight = self._random(size(2 * 18944), 128 if IS_SIMULATED else 3584)
        for name, kernels in self._in_bytes.items():
            linear = kernels.linear(quantise_by_row(weight, kernels.byte_arithmetic))
            for rows in sorted({size(rows) for rows in (1, 256, 2048)}):
                x = self._random(rows, weight.shape[1])
                theirs: dict[str, Work] = {"cuBLAS in 16 bits": partial(functional.linear, x, weight)}
                work = (2 * rows * weight.numel(), weight.numel())
                yield Case(f"{name} MLP matmul: {rows:,} rows", partial(linear, x), theirs, *work)

    def experts(self) -> Iterator[Case]:
        """Qwen3-VL-30B-A3B's. cuBLAS gets the same work in equal groups, which no router would give it."""
        count, each = (4, 2) if IS_SIMULATED else (128, 8)
        weights = self._random(count, size(1536), size(2048))
        for rows in (1, size(2048)):
            x, picks = self._random(rows, weights.shape[2]), torch.arange(rows * each, device=self._device) % count
            used = weights[: min(count, len(picks))]
            even = self._random(len(used), len(picks) // len(used), weights.shape[2])
            ours = partial(self._ours.grouped_matmul(picks, count), x, Matrices(weights))
            theirs: dict[str, Work] = {"cuBLAS, batched": partial(torch.bmm, even, used.mT)}
            yield Case(f"Experts: {rows:,} rows", ours, theirs, 2 * len(picks) * weights[0].numel(), used.nbytes)

    def delta_rule(self) -> Iterator[Case]:
        heads, sequences, tokens = _DELTA_HEADS, size(256), size(2048)
        layer = Trial(self._plain, _SHAPES, self._dtype).delta_layer(heads)
        cache = StateCache(sequences, heads, self._dtype, self._device, grow=False)
        decodes = [Chunk(1, 2, states=(state, state)) for state in range(1, sequences + 1)]
        for batch in map(ForwardBatch.of, (decodes, [Chunk(0, tokens, states=(1, 1))])):
            qkv, rates = (self._random(batch.tokens, width) for width in (heads.channels, 2 * heads.value))
            ours, plain = (
                partial(each.delta_rule(batch, self._device), qkv, rates, layer, cache)
                for each in (self._ours, self._plain)
            )
            moved = qkv.nbytes + 2 * len(batch.rows) * cache.matrices[0].nbytes
            yield Case(
                f"Delta rule: {len(batch.rows)} x {batch.counts[0]:,} tokens", ours, {"plain torch": plain}, 0, moved
            )

    def elementwise(self) -> Iterator[Case]:
        width, rows = TYPICAL.width, size(256)
        (x, residual), norm = self._random(2, rows, width), Norm(self._random(width), 1e-6)
        fused: dict[str, Work] = {"rms_norm": lambda: functional.rms_norm(x + residual, [width], norm.weight, 1e-6)}
        yield Case(f"Norm: {rows} rows", partial(self._ours.norm, x, residual, norm), fused, 0, 4 * x.nbytes)
        qk, angles = self._random(rows, 32, 128), self._random(2, rows, 128)
        yield self._beside_plain(f"Rotary: {rows} rows", "rotary", qk, *angles, moved=2 * qk.nbytes)
        gated = self._random(rows, 2 * size(18944))
        yield self._beside_plain(f"SwiGLU: {rows} rows", "swiglu", gated, moved=gated.nbytes * 3 // 2)
        heads, slots = TYPICAL.heads, torch.arange(rows, device=self._device) * _BLOCK
        block, projected = Trial(self._plain, _SHAPES, self._dtype).attention_layer(heads), self._random(rows, 36, 128)
        cache = LayerCache(rows, _BLOCK, heads.kv, heads.size, self._dtype, self._device, grow=False)
        given = block, projected, tuple(angles), cache, slots
        yield self._beside_plain(
            f"Rotary and KV write: {rows} rows", "rotate_and_cache", *given, moved=2 * projected.nbytes
        )
        logits = self._random(rows, size(152064)).float() * 3
        weights, shares = (logits - logits.amax(1, keepdim=True)).exp(), logits.new_full((rows, 1), 0.9)
        yield self._beside_plain(f"Top-p: {rows} rows", "top_p", weights, shares, moved=weights.nbytes)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> dict[str, Work]:
    """SDPA reads keys that lie side by side, where our kernel follows block tables."""

    def attend(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)

    backends = {"SDPA flash": SDPBackend.FLASH_ATTENTION, "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION}
    return {name: partial(attend, backend) for name, backend in backends.items()}


def _microseconds(work: Work) -> float | str:
    try:
        work()
        return kernel_seconds(work) * 1e6
    except Exception as error:
        return f"failed: {summary(error)[:80]}".replace("|", " ")


def _shown(time: float | str) -> str:
    return time if isinstance(time, str) else f"{time:,.1f}"


def _byte_modes(device: Device) -> list[str]:
    return [name for name, format in BYTE_FORMATS.items() if format in device.byte_formats()]


def _checked(device: Device, quantization: str | None) -> Kernels:
    kernels = device.kernels(settings := Settings(enforce_eager=True, quantization=quantization), None)
    shapes = _SHAPES if quantization == "int4" else replace(_SHAPES, delta_heads=None, has_stacks=False)
    device.check_kernels(kernels, settings, shapes, Ranks())
    return kernels


def compile_options(mode: str, scratch: Path) -> None:
    """Fills Triton's cache while other parts share the card. No time is taken, and no choice is kept."""
    os.environ["XDG_CACHE_HOME"], device = str(scratch / mode), open_card()
    device.stopwatch = lambda: None if IS_SIMULATED else lambda work: (work(), 1)[1]
    if mode == "int4" or mode in _byte_modes(device):
        _checked(device, mode)


@torch.inference_mode()
def main(scratch: Path) -> None:
    device, limits = open_card(), ceilings(scratch)
    rates = f"{limits.bytes_per_second / 1e12:.2f} TB/s and {limits.operations_per_second / 1e12:,.1f} TFLOP/s"
    print(f"{device.name()} measures {rates}.\n")
    logger, options = logging.getLogger("vlm.devices.checks.choosing"), logging.FileHandler(scratch / "options.txt")
    logger.addHandler(options), logger.setLevel(logging.DEBUG)
    kernels, in_bytes = _checked(device, "int4"), {name: _checked(device, name) for name in _byte_modes(device)}
    print(f"In use: {pairs(kernels.operation_names)}. Times are in microseconds.\n")
    print("| Operation | Ours | torch | Ours / torch's best | Floor |\n|---|---|---|---|---|")
    cases, failures = Cases(kernels, in_bytes), []
    for kind in ("attention", "vision_attention", "matmuls", "byte_matmuls", "elementwise", "experts", "delta_rule"):
        try:
            for case in getattr(cases, kind)():
                ours, theirs = _microseconds(case.ours), {name: _microseconds(w) for name, w in case.theirs.items()}
                best = min((time for time in theirs.values() if isinstance(time, float)), default=None)
                ratio = f"{ours / best:.2f}" if best and isinstance(ours, float) else ""
                others = "; ".join(f"{name} {_shown(time)}" for name, time in theirs.items())
                least = floor(limits, case.operations, case.bytes_moved) * 1e6
                print(f"| {case.name} | {_shown(ours)} | {others} | {ratio} | {least:,.1f} |")
                failures += [f"{case.name} {ours}"] * isinstance(ours, str)
        except Exception as error:
            failures.append(f"{kind} failed: {summary(error)}")
    sys.exit("; ".join(failures) or 0)


if __name__ == "__main__":
    part, folder = sys.argv[1], Path(sys.argv[2])
    main(folder) if part == "kernels" else compile_options(part.removeprefix("compile-"), folder)
