"""NVIDIA GPUs."""

import os
import warnings

import torch

from vlm.core.errors import summary
from vlm.devices.base import Device, Missing
from vlm.devices.host import Memory


class Cuda(Device):
    kind = "cuda"

    @classmethod
    def count(cls) -> int:
        if not torch.backends.cuda.is_built():
            raise Missing(f"torch {torch.__version__} is built without CUDA; install a CUDA build of torch")
        # torch gives the reason, such as an old driver, as a warning.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if torch.cuda.is_available():
                return torch.cuda.device_count()
        if caught:
            raise Missing(summary(Warning(caught[0].message)))
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            raise Missing(f"no GPU is visible with CUDA_VISIBLE_DEVICES='{visible}'")
        raise Missing("no NVIDIA GPU or driver was found; check nvidia-smi")

    def name(self) -> str:
        return torch.cuda.get_device_name(self.index)

    def memory(self) -> Memory:
        return Memory(*torch.cuda.mem_get_info(self.index))

    def dtypes(self) -> tuple[str, ...]:
        native_bfloat16 = torch.cuda.get_device_capability(self.index) >= (8, 0)
        return ("float32", "float16", "bfloat16") if native_bfloat16 else ("float32", "float16")

    def activate(self, threads: int) -> None:
        super().activate(threads)
        torch.cuda.set_device(self.index)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()
