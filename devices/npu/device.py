"""Probes, memory and graphs, through torch-npu."""

import importlib
import importlib.util
import logging
import os
import sys
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from vlm.core.errors import summary
from vlm.devices import hardware
from vlm.devices.base import Device, Missing, StepLimits
from vlm.devices.batch import ForwardBatch
from vlm.devices.checks.choosing import Candidate, Candidates
from vlm.devices.graphs import StreamRecorder, Work
from vlm.devices.host import Memory
from vlm.devices.kernels import GRAPHS
from vlm.devices.layers import ByteFormat, PoolShape, Shapes
from vlm.devices.npu import attention, operations
from vlm.devices.transfer import StagingBuffer

logger = logging.getLogger(__name__)

# SoC versions. From the A2 on, chips have bfloat16 and the general fused attention, apart from the small 310B.
_310P, _A2, _310B = range(200, 220), 220, range(240, 250)
_NO_GRAPHS = "graphs cannot be recorded with TASK_QUEUE_ENABLE=2; unset it"


@cache
def import_torch_npu() -> str | None:
    """Imports torch-npu if it is there, before transformers does. Returns why it cannot be used."""
    if "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu") is None:
        return "torch-npu is not installed; install CANN, then the torch-npu that matches your torch"
    try:
        importlib.import_module("torch_npu")
    except Exception as error:
        # transformers imports torch_npu whenever it can find it, and would fail in the same way.
        sys.modules["torch_npu"] = None  # type: ignore[assignment]
        return f"torch-npu does not import ({summary(error)}); install CANN and source its set_env.sh"
    return None


def _npu() -> Any:
    return torch.npu  # type: ignore[attr-defined]


def _is_a2_or_later() -> bool:
    version: int = _npu().get_soc_version()
    return version >= _A2 and version not in _310B


def _can_record() -> bool:
    return os.environ.get("TASK_QUEUE_ENABLE") != "2"


class _GraphRecorder(StreamRecorder):
    def can_hold(self, batch: ForwardBatch, pool: PoolShape) -> bool:
        fewest_blocks = 1 + min(pool.blocks, pool.window_blocks or pool.blocks)
        return attention.FusedAttention.is_one_call(batch, pool.block_size, fewest_blocks)

    def record(self, work: Work, staging: StagingBuffer) -> Work:
        graph, done = _npu().NPUGraph(), _npu().Event()
        staging.host_reads.clear()
        try:
            self.capture(graph, work, auto_dispatch_capture=True)
        finally:
            # torch-npu stays in this mode if a recording fails to begin or to end. All later attention would hang.
            if (mode := _get_current_dispatch_mode()) and mode is graph.graph_dispatch_mode:
                mode.__exit__(None, None, None)
        done.record()
        calls = list(staging.host_reads)

        def replay() -> None:
            if calls:
                # Attention's lengths are host values. Changing them rewrites the graph, so it must not be running.
                done.synchronize()
                graph.update(cpu_update_input=[staging.host_values[index] for index in calls])
            graph.replay()
            done.record()

        return replay


class Npu(Device):
    """An Ascend card."""

    kind = "npu"
    collectives = "hccl"
    has_queue = True
    limits = StepLimits(sequences=256, tokens=8192, image_tokens=4096, block_size=128)

    @classmethod
    def count(cls) -> int:
        is_hidden = os.environ.get("ASCEND_RT_VISIBLE_DEVICES") == ""  # on purpose
        if problem := import_torch_npu():
            raise Missing(problem, not is_hidden and hardware.has_ascend())
        try:
            found = int(_npu().device_count())
        except Exception as error:
            reason = f"the Ascend driver does not answer ({summary(error)}); check npu-smi info"
            raise Missing(reason, not is_hidden) from error
        if not found:
            raise Missing("no Ascend card is visible; check npu-smi info and ASCEND_RT_VISIBLE_DEVICES", not is_hidden)
        return found

    def name(self) -> str:
        return str(_npu().get_device_name(self.index))

    def memory(self) -> Memory:
        return Memory(*_npu().mem_get_info(self.index))

    def dtypes(self) -> tuple[str, ...]:
        return ("float32", "float16", "bfloat16") if _is_a2_or_later() else ("float32", "float16")

    def byte_formats(self) -> tuple[ByteFormat, ...]:
        return ("int8",) if _is_a2_or_later() else ()

    def driver(self) -> str:
        cann = os.path.realpath(os.environ.get("ASCEND_HOME_PATH", "/"))  # whose folder is named by its version
        return f"{_npu().get_soc_version()} {cann} {hardware.driver_version('usr/local/Ascend/driver/version.info')}"

    def capacity(self) -> int:
        return int(_npu().get_device_properties(self.index).total_memory)

    def activate(self, threads: int | None) -> None:
        super().activate(threads)
        _npu().set_compile_mode(jit_compile=False)  # or every new shape is compiled

    def make_current(self) -> None:
        _npu().set_device(self.index)

    def release_memory(self) -> None:
        _npu().empty_cache()

    def kernel_names(self) -> tuple[str, ...]:
        simpler = super().kernel_names()
        return ("ascend", *simpler) if _is_a2_or_later() or _npu().get_soc_version() in _310P else simpler

    def faults(self) -> list[str]:
        return super().faults() + [_NO_GRAPHS] * (not _can_record())

    def _fused_operations(self, shapes: Shapes, dtype: torch.dtype) -> Candidates:
        is_a2 = _is_a2_or_later()
        candidates: Candidates = {"norm": [Candidate("ascend", operations.add_and_norm)]}
        if is_a2:  # the 310P has these two only at some sizes
            candidates |= {
                "rotary": [Candidate("ascend", operations.rotate)],
                "swiglu": [Candidate("ascend", operations.swiglu)],
            }
        if dtype == torch.float32:
            logger.warning("Slow path: Ascend's fused attention has no float32.")
            return candidates
        candidates["quantised_linear"] = [Candidate("ascend", partial(operations.multiply_quantised, has_groups=is_a2))]
        if reason := _why_not_fused(shapes):
            logger.warning("Slow path: Ascend's fused attention %s.", reason)
        else:
            candidates["attention"] = [
                Candidate("ascend", attention.FusedAttention if is_a2 else attention.IncrementalAttention)
            ]
        if not is_a2:
            return candidates
        if (shapes.vision_head_size or 0) <= max(attention.HEAD_SIZES):
            candidates["vision_attention"] = [Candidate("ascend", attention.FusedWithin)]
        if not shapes.cache_dtype:
            candidates["kv_write"] = [Candidate("ascend", operations.write_kv)]
        candidates["grouped_matmul"] = [Candidate("ascend", operations.AscendMatmul)]
        candidates["scale_rows"] = [Candidate("ascend", operations.activate_and_scale)]
        candidates["scaled_linear"] = [Candidate("ascend", operations.multiply_scaled)]
        if not _can_record():
            logger.warning("Slow path: %s.", _NO_GRAPHS)
            return candidates
        graphs = Candidate("graphs", _GraphRecorder(_npu()))
        return candidates | {operation: [graphs] for operation in GRAPHS}


def _why_not_fused(shapes: Shapes) -> str | None:
    if odd := {heads.size for heads in (shapes.heads, *shapes.other_heads)} - set(attention.HEAD_SIZES):
        return f"has no heads of size {max(odd)}"
    if shapes.block_size not in attention.BLOCK_SIZES:
        return f"needs block_size 128, not {shapes.block_size}"
    return "needs kv_cache_dtype to be the same as dtype" if shapes.cache_dtype else None
