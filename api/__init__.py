"""Run vision-language models on CUDA, Ascend NPU, Apple MPS or the CPU."""

# This file runs on every import of the package, `vlm --help` included, so its names load on first use.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlm._arguments import ArgumentParser
    from vlm._llm import LLM, VLM, RequestParams
    from vlm._lora import LoRARequest
    from vlm._pooling import PoolingParams, PoolingRequestOutput
    from vlm.core.errors import DeviceError, InputError, SettingsError, VlmError
    from vlm.core.outputs import CompletionOutput, RequestOutput
    from vlm.core.sampling import GuidedDecodingParams, SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "VLM",
    "ArgumentParser",
    "CompletionOutput",
    "DeviceError",
    "GuidedDecodingParams",
    "InputError",
    "LoRARequest",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestParams",
    "SamplingParams",
    "SettingsError",
    "StructuredOutputsParams",
    "VlmError",
]

_MODULES = ("core.errors", "core.sampling", "core.outputs", "_lora", "_pooling", "_arguments", "_llm")  # lightest first


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("vlm.core.version").version()
    if name in __all__:
        for module in (import_module(f"vlm.{module_name}") for module_name in _MODULES):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'vlm' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
