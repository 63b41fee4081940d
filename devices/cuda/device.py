"""Probes, memory and graphs."""

import importlib.util
import logging
import os
import warnings
import weakref
from collections.abc import Callable

import torch

from vlm.core.errors import summary
from vlm.devices.base import Device, Missing
from vlm.devices.host import Memory
from vlm.devices.layers import Shapes
from vlm.devices.operations import Candidates, Recorder

logger = logging.getLogger(__name__)


class _GraphRecorder:
    """The graphs share one memory pool, since only one runs at a time. It lasts as long as any of them."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._latest: weakref.ref[torch.cuda.CUDAGraph] | None = None

    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        # Triton compiles and cuBLAS allocates on the first run, which a recording could not hold.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph, earlier = torch.cuda.CUDAGraph(), self._latest and self._latest()
        pool = earlier.pool() if earlier else None
        with torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
            work()
        self._latest = weakref.ref(graph)
        return graph.replay


class Cuda(Device):
    """An NVIDIA GPU."""

    kind = "cuda"
    collectives = "nccl"
    has_packed_products = True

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

    def _fused_operations(self, shapes: Shapes, dtype: torch.dtype) -> Candidates:
        try:
            from vlm.devices.cuda import attention, delta_rule, elementwise, products
        except Exception as error:
            logger.warning("Slow path: Triton does not load (%s).", summary(error))
            return {}
        return {
            "norm": [("triton", elementwise.add_and_norm)],
            "rotary": [("triton", elementwise.rotate)],
            "swiglu": [("triton", elementwise.swiglu)],
            "kv_write": [("triton", elementwise.write_kv)],
            "attention": [("triton", attention.TritonAttention)],
            "vision_attention": [("triton", attention.attend_within)],
            "quantised_linear": [("triton", products.multiply_quantised)],
            "grouped_product": [("triton", products.TritonProduct)],
            "delta_rule": [("triton", delta_rule.TritonRecurrence)],
            "graphs": [("graphs", self._recorder())],
        }

    def _recorder(self) -> Recorder:
        return _GraphRecorder()
