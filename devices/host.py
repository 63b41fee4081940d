"""The cores and memory that this process may really use, inside a container too."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Memory:
    free: int
    total: int


def usable_cores() -> int:
    """Physical cores within the affinity mask and the CPU quota. A second thread on a core only slows the kernels."""
    if hasattr(os, "sched_getaffinity"):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({tuple(_words(Path(topology.format(cpu)))) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def host_memory() -> Memory:
    system = psutil.virtual_memory()
    free, total = system.available, system.total
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # Cached files count against the limit, but give way on demand.
            words = _words(group / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=False))
            held = int(usage.get("anon") or usage.get("total_rss") or 0)
            free, total = min(free, max(0, int(limit[0]) - held)), min(total, int(limit[0]))
    return Memory(free, total)


def trim_heap() -> None:
    """glibc keeps what each thread has freed, which after weights or large photos is hundreds of megabytes."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, for versions 1 and 2."""
    for entry in _words(_MEMBERSHIP):
        _, _, rest = entry.partition(":")
        controllers, _, name = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            relative = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
