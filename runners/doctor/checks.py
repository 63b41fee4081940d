"""The checks: the set-up, the kernels, a tiny model of each native family, and the speed."""

import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError
from vlm.core.text import format_size, pairs
from vlm.devices.base import BYTE_FORMATS, Device, Missing
from vlm.devices.checks.choosing import TYPICAL
from vlm.devices.layers import DeltaHeads, Heads
from vlm.devices.ranks import Ranks
from vlm.devices.select import KINDS, select_devices
from vlm.models.native.families import FAMILIES
from vlm.runners.doctor.cpu_kernels import largest_gap

Json = dict[str, Any]

# The others only put the same layers under other names.
CHECKED_TYPES = [name for name in FAMILIES if not name.endswith(("_text", "_chat"))]
# Qwen2.5-VL-7B's heads with every optional operation, then Qwen3.5's.
_SHAPES = (
    replace(TYPICAL, sees_ahead=True, is_prequantised=True),
    replace(TYPICAL, heads=Heads(16, 4, 256), vision_head_size=72, delta_heads=DeltaHeads(16, 32, 128, 128, 4)),
)
_CPU_TOLERANCE = 1e-4
# The CPU's faster arithmetic: its settings, the weights that it is given, and the gap that its rounding may cause.
_CPU_MODES: dict[str, tuple[Json, str, float]] = {
    "w8a8": ({"quantization": "w8a8"}, "bfloat16", 0.06),
    "w4a8": ({"quantization": "w8a8"}, "int4", 0.06),
    "bf16-compute": ({"compute_dtype": "bfloat16"}, "bfloat16", 0.03),
}
_CARD_MODES: dict[str, Json] = {"fp8-cache": {"kv_cache_dtype": "fp8"}} | {n: {"quantization": n} for n in BYTE_FORMATS}
# For the median step of each answer. The largest would fail whenever rounding picks another expert.
_FAMILY_TOLERANCES = {"float32": 1e-3, "float16": 0.08}
_TINY_LIMITS: Json = {"max_seqs_per_batch": 4, "max_cache_size": 2**26, "usual_context": 8192}
_TIMED_MODEL, _TIMED_BYTES = "Qwen/Qwen2.5-VL-3B-Instruct", 10 * 2**30


def run(devices: str, check: str) -> Json:
    """Runs one check, such as "kernels float16", and returns its status and a sentence about it."""
    kind, _, subject = check.partition(" ")
    if kind == "set-up":
        return _set_up(devices)
    settings = Settings(devices=devices, cpu_fallback=False)
    (device,) = select_devices(settings).devices
    if kind == "kernels":
        return _kernels(device, subject)
    return _family(device, settings, subject) if kind == "family" else _speed(device, settings)


def _set_up(devices: str) -> Json:
    chosen, faults, facts, orders = (
        select_devices(Settings(devices=devices, cpu_fallback=devices == "auto")),
        [],
        [],
        [],
    )
    for name, kind in KINDS.items() if devices == "auto" else ():
        try:
            kind.count()
        except Missing as reason:
            faults += [f"No {name}: {reason}."] * reason.has_hardware
    for device in chosen.devices:
        memory, name = device.memory(), "cpu" if device.kind == "cpu" else str(device)
        facts.append(f"{device}: {device.name()}, {format_size(memory.free)} of {format_size(memory.total)} free.")
        faults += [f"{device}: {fault}." for fault in device.faults()]
        # The checks that tell most come first, in case time runs out.
        usual, *others = reversed(device.dtypes())
        others += (
            ["int8", "int4", *(_CPU_MODES if device.faster_arithmetic() else ())]
            if device.kind == "cpu"
            else ["fp8-cache"] * device.has_fp8_cache
            + [n for n, f in BYTE_FORMATS.items() if f in device.byte_formats()]
        )
        checks = [f"kernels {usual}", f"family {CHECKED_TYPES[0]}", "speed", *(f"kernels {other}" for other in others)]
        orders += [{"device": name, "check": one} for one in (*checks, *(f"family {one}" for one in CHECKED_TYPES[1:]))]
    return {"status": "failed" if faults else "passed", "detail": " ".join(facts + faults), "next": orders}


def _kernels(device: Device, form: str) -> Json:
    device.activate(None)
    if device.kind == "cpu":
        given, weights, tolerance = _CPU_MODES.get(form, ({}, form, _CPU_TOLERANCE))
        gap = largest_gap(kernels := device.kernels(Settings(**given), None), weights)
        if given and kernels.arithmetic == "float32":
            return {"status": "skipped", "detail": "This CPU has no bfloat16 that beats its float32."}
        return _verdict(gap <= tolerance, f"{kernels.name}: within {gap:.1g} of plain torch.")
    given, names = _CARD_MODES.get(form, {"dtype": form}), dict[str, str]()
    settings = Settings(tune_kernels=False, **given)
    for shapes in _SHAPES[: 1 if form in _CARD_MODES else None]:
        kernels = device.kernels(settings, None)
        device.check_kernels(kernels, settings, replace(shapes, block_size=device.limits.block_size), Ranks())
        names = kernels.operation_names | names
    return _verdict(True, f"{pairs(names)}.") | {"operations": names}


def _family(device: Device, settings: Settings, name: str) -> Json:
    from vlm.models.fallback import tiny_models
    from vlm.models.fallback.tiny_recipes import NATIVE_RECIPES
    from vlm.runners.verify import verify

    if NATIVE_RECIPES[name].get("needs_torchvision") and not tiny_models.HAS_TORCHVISION:
        return {"status": "skipped", "detail": "transformers needs torchvision for this family."}
    dtype, gaps = "float32" if device.kind == "cpu" else "float16", {}
    with TemporaryDirectory() as folder:
        # Every fused attention takes heads of 64.
        tiny_models.make(Path(folder), name, NATIVE_RECIPES[name], head_size=64)
        settings = replace(settings, model=folder, dtype=dtype, tune_kernels=False, **_TINY_LIMITS)
        for is_eager in (False, True):
            # A new process for each would spend the time limit on starting the card.
            report = verify(replace(settings, enforce_eager=is_eager), None, is_worker=True)
            if "fused route" not in report["engine"]:
                raise VlmError(f"It did not take the fused route: {report['engine']}.")
            has_graphs = "graphs" in report["engine"].rpartition("route")[2]
            gaps["with graphs" if has_graphs else "without graphs"] = max(row["median_gap"] for row in report["inputs"])
            if not has_graphs:
                break
    found = " and ".join(f"{gap:.1g} {mode}" for mode, gap in gaps.items())
    return _verdict(max(gaps.values()) <= _FAMILY_TOLERANCES[dtype], f"{dtype}: off transformers by {found}.")


def _speed(device: Device, settings: Settings) -> Json:
    from vlm.runners.bench.lineup import own_engine, with_random_weights
    from vlm.runners.bench.measure import add_ceilings, measure

    has_room = min(device.memory().free, shutil.disk_usage(gettempdir()).free) >= _TIMED_BYTES
    layers = 1 if device.kind == "cpu" else None if has_room and not device.shares_host_memory else 4
    with with_random_weights(
        replace(settings, model=_TIMED_MODEL, tune_kernels=False, max_model_len=4096), layers
    ) as settings:
        entry, names = own_engine(settings, ("single", "caption"))
        # An accelerator compiles its kernels during the first run, which the median leaves out.
        report = measure([entry], dict.fromkeys(names, 1 if device.kind == "cpu" else 3), seed=0)
    add_ceilings(report, settings)
    (single, caption), ceilings = report["workloads"], report["ceilings"]
    detail = (
        f"Qwen2.5-VL-3B's shape{f', cut to {layers} of its layers' if layers else ''}: "
        f"{single['tokens_per_second']:.0f} tokens/s, at {single['share_of_bandwidth']:.0%} of "
        f"{ceilings['bytes_per_second'] / 1e9:,.0f} GB/s; four captions in {caption['seconds']:.1f} s, at "
        f"{caption['share_of_arithmetic']:.0%} of {ceilings['operations_per_second'] / 1e9:,.0f} GFLOP/s."
    )
    return {"status": "measured", "detail": detail, "layers": layers, "benchmark": report}


def _verdict(has_passed: bool, detail: str) -> Json:
    return {"status": "passed" if has_passed else "failed", "detail": detail}
