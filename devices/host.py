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
_M_ARENA_MAX, _CORES_PER_HEAP = -8, 4


@dataclass(frozen=True)
class Memory:
    """Free and total bytes."""

    free: int
    total: int


def _physical_cores() -> list[list[int]]:
    """The logical CPUs within the affinity mask, core by core, with each socket's cores together."""
    cores: dict[object, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0), key=lambda cpu: (_topology(cpu, "physical_package_id"), cpu)):
        cores.setdefault(_topology(cpu, "thread_siblings_list") or cpu, []).append(cpu)
    return list(cores.values())


def _topology(cpu: int, name: str) -> str:
    return "".join(_words(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/{name}")))


def keep_to_share(index: int, shares: int) -> None:
    """Keeps this thread, and those that it starts, on one run of cores, and so near the memory that they fill."""
    cores = _physical_cores() if hasattr(os, "sched_setaffinity") else []
    # Under a CPU quota, other containers would pick the same cores.
    if shares <= len(cores) == usable_cores():
        each = len(cores) // shares
        os.sched_setaffinity(0, [cpu for core in cores[index * each : (index + 1) * each] for cpu in core])


def usable_cores() -> int:
    """Counts the physical cores within the affinity mask and the CPU quota. Hyper-threads only slow the kernels."""
    cores = len(_physical_cores()) if hasattr(os, "sched_getaffinity") else psutil.cpu_count(logical=False) or 1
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
    """Hands back what glibc has kept of freed memory: after weights or large photos, hundreds of megabytes."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def share_heaps() -> None:
    """Makes threads share glibc's heaps. Each heap keeps the space of the largest image that passed through it."""
    if "MALLOC_ARENA_MAX" not in os.environ:
        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, -(-usable_cores() // _CORES_PER_HEAP))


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
