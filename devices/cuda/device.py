"""Probes, memory and graphs."""

import importlib.util
import logging
import os
import shutil
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from vlm.core.errors import summary
from vlm.devices import hardware
from vlm.devices.base import Device, Missing
from vlm.devices.checks.choosing import Candidate, Candidates, Stopwatch
from vlm.devices.graphs import Recorder, StreamRecorder, Work
from vlm.devices.host import Memory
from vlm.devices.kernels import GRAPHS
from vlm.devices.layers import ByteFormat, Shapes
from vlm.devices.transfer import StagingBuffer

logger = logging.getLogger(__name__)

_AMPERE = (8, 0)  # the first with bfloat16, and the first whose tensor cores Triton uses
_ADA = (8, 9)  # the first with FP8
_HOPPERS = (9, 10)  # major versions, with the Blackwell of data centres
_TIMED_MILLISECONDS = 5
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


class _GraphRecorder(StreamRecorder):
    def record(self, work: Work, staging: StagingBuffer) -> Work:
        self.capture(graph := torch.cuda.CUDAGraph(), work)
        return graph.replay


def graph_seconds(work: Callable[[], object], milliseconds: int = _TIMED_MILLISECONDS, statistic: str = "min") -> float:
    """Times work within a graph, so that the host's launches do not count."""
    from triton.testing import do_bench_cudagraph

    torch.cuda.synchronize()  # it runs on a stream of its own, which would not wait for the work's uploads
    return float(do_bench_cudagraph(work, rep=milliseconds, return_mode=statistic)) / 1e3


class Cuda(Device):
    """An NVIDIA GPU."""

    kind = "cuda"
    collectives = "nccl"
    has_queue = has_fp8_cache = has_packed_matmuls = True

    @classmethod
    def count(cls) -> int:
        # torch gives the reason, such as an old driver, as a warning.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if torch.backends.cuda.is_built() and torch.cuda.is_available():
                return torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        has_hardware = visible not in ("", "-1") and hardware.has_nvidia()  # those two hide the cards on purpose
        if not torch.backends.cuda.is_built():
            raise Missing(
                f"torch {torch.__version__} is built without CUDA; install a CUDA build of torch", has_hardware
            )
        major = str(torch.version.cuda).partition(".")[0]
        remedy = f"this torch is built for CUDA {major}, which needs driver {_OLDEST_DRIVERS.get(major, 580)}"
        remedy += " or later; check nvidia-smi, then update the driver or install a torch for its CUDA"
        if caught:
            raise Missing(f"{summary(Warning(caught[0].message))}; {remedy}", has_hardware)
        if visible is not None:
            raise Missing(f"no GPU is visible with CUDA_VISIBLE_DEVICES='{visible}'", has_hardware)
        if has_hardware:
            raise Missing(f"its driver does not answer, or the container was started without --gpus; {remedy}", True)
        raise Missing("no NVIDIA GPU or driver was found; check nvidia-smi")

    def name(self) -> str:
        return torch.cuda.get_device_name(self.index)

    def memory(self) -> Memory:
        return Memory(*torch.cuda.mem_get_info(self.index))

    def dtypes(self) -> tuple[str, ...]:
        return ("float32", "float16", "bfloat16") if self.capability() >= _AMPERE else ("float32", "float16")

    def byte_formats(self) -> tuple[ByteFormat, ...]:
        return ("int8", "float8") if self.capability() >= _ADA else ("int8",) if self.capability() >= _AMPERE else ()

    def driver(self) -> str:
        return f"{self.capability()} {hardware.driver_version('proc/driver/nvidia/version')}"

    def stopwatch(self) -> Stopwatch | None:
        return graph_seconds

    def capability(self) -> tuple[int, int]:
        return torch.cuda.get_device_capability(self.index)

    def capacity(self) -> int:
        return int(torch.cuda.get_device_properties(self.index).total_memory)

    def make_current(self) -> None:
        torch.cuda.set_device(self.index)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def kernel_names(self) -> tuple[str, ...]:
        simpler = super().kernel_names()
        return ("triton", *simpler) if importlib.util.find_spec("triton") else simpler

    def kernel_note(self) -> str | None:
        return None if "triton" in self.kernel_names() else "Triton is missing; install the version that torch asks for"

    def faults(self) -> list[str]:
        faults, (major, minor) = super().faults(), self.capability()
        # A card runs code for its own major version up to its minor one, and compiles any older PTX.
        built = [(kind, int(n.rstrip("af"))) for kind, _, n in (a.partition("_") for a in torch.cuda.get_arch_list())]
        if built and not any(n <= 10 * major + minor and (kind != "sm" or n // 10 == major) for kind, n in built):
            faults.append(f"this torch has no code for sm_{major}{minor}; install one that is built for another CUDA")
        if not any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))):
            faults.append("Triton needs a C compiler; install gcc")
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            faults.append("Triton needs Python.h; install Python's headers, such as Debian's python3-dev")
        return faults

    def _fused_operations(self, shapes: Shapes, dtype: torch.dtype) -> Candidates:
        try:
            from vlm.devices.cuda.candidates import triton_candidates
        except Exception as error:
            logger.warning("Slow path: Triton does not load (%s).", summary(error))
            return {}
        has_tensor_cores = dtype != torch.float32 and self.capability() >= _AMPERE
        candidates = triton_candidates(shapes, has_tensor_cores, is_hopper=self.capability()[0] in _HOPPERS)
        recorded = GRAPHS if has_tensor_cores else ("graphs", "sampler_graphs")
        graphs = Candidate("graphs", self._recorder())
        return candidates | {operation: [graphs] for operation in recorded}

    def _recorder(self) -> Recorder:
        return _GraphRecorder(torch.cuda)
