"""Gives every contender the very same requests, one contender at a time, and sums up."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import pairwise
from random import Random
from statistics import median, median_low
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.requests import ChatPrompt
from vlm.runners.bench.contenders import Contender, Reply
from vlm.runners.bench.lineup import Entry
from vlm.runners.bench.workloads import WARM_UP, WORKLOADS

logger = logging.getLogger(__name__)

Json = dict[str, Any]


@dataclass(frozen=True)
class _Run:
    replies: list[Reply]
    seconds: float
    operations: float
    bytes_read: float


def measure(entries: Sequence[Entry], runs: dict[str, int], seed: int | None) -> Json:
    """Times every entry, and compares the others with the first. `runs` is by workload."""
    random = Random(seed)
    prompts = {name: [WORKLOADS[name].make(random) for _ in range(times)] for name, times in runs.items()}
    warm_up = WARM_UP.make(random)
    results: dict[str, dict[str, list[_Run]]] = {name: {} for name in runs}
    contenders: dict[str, Json] = {}
    for entry in entries:
        if not (own := [name for name in runs if name in (entry.workloads or runs)]):
            continue
        with closing(entry.make()) as contender:
            contender.start()
            contender.answer(warm_up, WARM_UP)
            for name in own:
                logger.info("Running %s on %s.", name, entry.name)
                results[name][entry.name] = [_run(contender, name, each) for each in prompts[name]]
            peaks = (contender.peak_memory(), contenders.get(entry.name, {}).get("peak_memory_bytes"))
            contenders[entry.name] = {
                "engine": contender.describe(),
                "peak_memory_bytes": max(filter(None, peaks), default=None),
            }
    ours = entries[0].name
    rows = [_row(name, done.pop(ours), done) for name, done in results.items()]
    return contenders.pop(ours) | {"peers": contenders, "workloads": rows}


def add_ceilings(report: Json, settings: Settings) -> None:
    """Adds the device's measured ceilings to a report, if the engine has only one device."""
    from vlm.devices.select import select_devices

    device, *others = select_devices(settings).devices
    settings, report["hardware"] = settings.for_device(device.kind), device.name()
    if others:
        return
    device.activate(settings.threads)
    report["ceilings"] = asdict(ceilings := device.kernels(settings, "bfloat16").ceilings())
    for row in report["workloads"]:
        if row["operations_per_second"]:
            row["share_of_arithmetic"] = row["operations_per_second"] / ceilings.operations_per_second
            row["share_of_bandwidth"] = row["bytes_per_second"] / ceilings.bytes_per_second


def _run(contender: Contender, name: str, prompts: list[ChatPrompt]) -> _Run:
    before, start = contender.work(), time.perf_counter()
    replies = contender.answer(prompts, WORKLOADS[name])
    seconds, after = time.perf_counter() - start, contender.work()
    if any(reply.new_tokens != WORKLOADS[name].new_tokens for reply in replies):
        raise InputError(f"An answer in {name} ended early: the context is too short, or ignore_eos was not obeyed.")
    return _Run(replies, seconds, after[0] - before[0], after[1] - before[1])


def _spread(seconds: list[float]) -> Json | None:
    return {"median": median(seconds), "p99": sorted(seconds)[len(seconds) * 99 // 100]} if seconds else None


def _summary(runs: Sequence[_Run]) -> Json:
    replies = [reply for run in runs for reply in run.replies]
    summary: Json = {
        name: median_low(sum(getattr(reply, name) for reply in run.replies) for run in runs)
        for name in ("prompt_tokens", "cached_tokens", "new_tokens")
    }
    return summary | {
        "seconds": (seconds := median(run.seconds for run in runs)),
        "tokens_per_second": summary["new_tokens"] / seconds,
        "first_token_seconds": _spread([reply.arrivals[0] - reply.sent for reply in replies if reply.arrivals]),
        "between_tokens_seconds": _spread([b - a for reply in replies for a, b in pairwise(reply.arrivals)]),
    }


def _row(name: str, runs: list[_Run], peers: dict[str, list[_Run]]) -> Json:
    row: Json = {"name": name, "runs": len(runs), "requests": len(runs[0].replies)} | _summary(runs)
    row["operations_per_second"] = median(run.operations / run.seconds for run in runs)
    row["bytes_per_second"] = median(run.bytes_read / run.seconds for run in runs)
    row["peers"] = {}
    for peer, theirs in peers.items():
        pairs = [pair for a, b in zip(runs, theirs, strict=True) for pair in zip(a.replies, b.replies, strict=True)]
        summary = row["peers"][peer] = _summary(theirs)
        summary["speedup"], summary["answers"] = summary["seconds"] / row["seconds"], len(pairs)
        summary["same_answers"] = sum(a.text.strip() == b.text.strip() for a, b in pairs)
    return row
