"""Probes and memory, through torch-npu."""

import importlib
import importlib.util
import logging
import sys
from functools import cache
from typing import Any

import torch

from vlm.core.errors import summary
from vlm.devices.base import Device, Missing, StepLimits
from vlm.devices.host import Memory
from vlm.devices.layers import Shapes
from vlm.devices.npu import operations
from vlm.devices.operations import Candidates

logger = logging.getLogger(__name__)

_A2 = 220  # the first SoC version with bfloat16 and fused attention; the 310P and the first 910 are below it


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


class Npu(Device):
    """An Ascend card."""

    kind = "npu"
    collectives = "hccl"
    limits = StepLimits(sequences=256, tokens=8192, image_tokens=4096, block_size=128)

    @classmethod
    def count(cls) -> int:
        if problem := import_torch_npu():
            raise Missing(problem)
        try:
            found = int(_npu().device_count())
        except Exception as error:
            raise Missing(f"the Ascend driver does not answer ({summary(error)}); check npu-smi info") from error
        if not found:
            raise Missing("no Ascend card is visible; check npu-smi info and ASCEND_RT_VISIBLE_DEVICES")
        return found

    def name(self) -> str:
        return str(_npu().get_device_name(self.index))

    def memory(self) -> Memory:
        return Memory(*_npu().mem_get_info(self.index))

    def dtypes(self) -> tuple[str, ...]:
        return ("float32", "float16", "bfloat16") if _npu().get_soc_version() >= _A2 else ("float32", "float16")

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
        return ("ascend", *super().kernel_names()) if _npu().get_soc_version() >= _A2 else ("reference",)

    def _fused_operations(self, shapes: Shapes, dtype: torch.dtype) -> Candidates:
        candidates: Candidates = {
            "norm": [("ascend", operations.add_and_norm)],
            "rotary": [("ascend", operations.rotate)],
            "swiglu": [("ascend", operations.swiglu)],
        }
        if dtype == torch.float32:
            logger.warning("Slow path: Ascend's fused attention has no float32.")
            return candidates
        if (shapes.vision_head_size or 0) <= max(operations.HEAD_SIZES):
            candidates["vision_attention"] = [("ascend", operations.attend_within)]
        candidates["kv_write"] = [("ascend", operations.write_kv)]
        candidates["grouped_product"] = [("ascend", operations.GroupedMatmul)]
        if odd := {heads.size for heads in (shapes.heads, *shapes.other_heads)} - set(operations.HEAD_SIZES):
            logger.warning("Slow path: Ascend's fused attention has no heads of size %d.", max(odd))
        elif shapes.block_size not in operations.BLOCK_SIZES:
            logger.warning("Slow path: Ascend's fused attention needs block_size 128, not %d.", shapes.block_size)
        else:
            candidates["attention"] = [("ascend", operations.FusedAttention)]
        return candidates
