"""The card: its ceilings, how long work takes on it, and how busy it is."""

import json
import os
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from vlm.configs.settings import Settings
from vlm.devices.base import Device
from vlm.devices.ceilings import Ceilings, by_torch
from vlm.devices.cuda.device import graph_seconds
from vlm.devices.select import select_devices

IS_SIMULATED = os.environ.get("TRITON_INTERPRET") == "1"


def open_card() -> Device:
    (device,) = select_devices(Settings(devices="cuda:0", cpu_fallback=False)).devices
    device.activate(None)
    return device


def ceilings(scratch: Path) -> Ceilings:
    """Measures the card once for all parts."""
    if not (path := scratch / "ceilings.json").exists():
        device = open_card()
        dtype = torch.float32 if IS_SIMULATED else getattr(torch, device.dtypes()[-1])
        path.write_text(json.dumps(vars(by_torch(device.torch_device, dtype))))
        device.release_memory()
    return Ceilings(**json.loads(path.read_text()))


def floor(limits: Ceilings, operations: float, bytes_moved: float) -> float:
    """Returns the seconds that this work would take at the card's ceilings."""
    return max(operations / limits.operations_per_second, bytes_moved / limits.bytes_per_second)


def kernel_seconds(work: Callable[[], object]) -> float:
    """Times the work in a graph, so that Python's launches are left out."""
    if IS_SIMULATED:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
    return graph_seconds(work, 10, "median")


@contextmanager
def busy_shares() -> Iterator[list[float]]:
    """Yields a list that ends up with the share of the time in which a kernel ran, or empty without nvidia-smi."""
    shares: list[float] = []
    if not shutil.which("nvidia-smi"):
        yield shares
        return
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "100"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield shares
        finally:
            process.terminate()
        shares += [int(word) / 100 for word in process.communicate()[0].split() if word.isdigit()]


def busy_text(shares: list[float]) -> str:
    return f"{mean(shares):.0%}" if shares else ""


def profile(title: str, work: Callable[[], object], scratch: Path) -> None:
    """Runs the work under torch's profiler, and adds its largest kernels to the page."""
    activity = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activity.CPU if IS_SIMULATED else activity.CUDA]) as profiler:
        work()
    profiler.export_chrome_trace(str(trace := scratch / "trace.json"))
    with (scratch / "profile.md").open("a") as page:
        page.write(largest_kernels(title, json.loads(trace.read_text())["traceEvents"]))


def largest_kernels(title: str, events: list[dict[str, Any]], most: int = 8) -> str:
    kernels = sorted((event for event in events if event.get("cat") == "kernel"), key=lambda event: event["ts"])
    if not kernels:
        return f"{title}: the profiler saw no kernel.\n\n"
    times, calls, busy, end = Counter[str](), Counter[str](), 0.0, kernels[0]["ts"]
    for kernel in kernels:
        times[kernel["name"]] += kernel["dur"]
        calls[kernel["name"]] += 1
        start, end = max(end, kernel["ts"]), max(end, kernel["ts"] + kernel["dur"])  # streams may overlap
        busy += end - start
    span = end - kernels[0]["ts"]
    rows = (
        f"| `{name[:70].replace('|', ' ')}` | {calls[name]:,} | {spent / 1e3:,.1f} | {spent / times.total():.0%} |\n"
        for name, spent in times.most_common(most)
    )
    header = "| Kernel | Calls | ms | Share |\n|---|---|---|---|\n"
    return f"{title}: a kernel ran for {busy / span:.0%} of {span / 1e3:,.0f} ms.\n\n{header}{''.join(rows)}\n"
