"""Huawei Ascend NPUs, through torch-npu."""

import importlib
import importlib.util
import sys
from functools import cache
from typing import Any

import torch

from vlm.core.errors import summary
from vlm.devices.base import Device, Missing
from vlm.devices.host import Memory

_FIRST_SOC_WITH_BFLOAT16 = 220  # A2; the 310P and the first 910 are below it


@cache
def import_torch_npu() -> str | None:
    """Import torch-npu if it is there, before transformers does. Returns why it cannot be used."""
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
    kind = "npu"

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
        has_bfloat16 = _npu().get_soc_version() >= _FIRST_SOC_WITH_BFLOAT16
        return ("float32", "float16", "bfloat16") if has_bfloat16 else ("float32", "float16")

    def activate(self, threads: int) -> None:
        super().activate(threads)
        _npu().set_device(self.index)
        _npu().set_compile_mode(jit_compile=False)  # or every new shape is compiled

    def release_memory(self) -> None:
        _npu().empty_cache()
