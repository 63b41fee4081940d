"""An engine in this process."""

import gc
import logging
from collections.abc import Sequence
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError
from vlm.core.events import EngineStats, Listener, ModelFacts
from vlm.core.requests import Request
from vlm.devices.base import Device
from vlm.devices.host import usable_cores
from vlm.engine.engine import Engine
from vlm.models.architecture import read_architecture
from vlm.models.files import ModelFiles
from vlm.models.model import build_skeleton, check_fit, load_model
from vlm.models.processor import Processor
from vlm.models.tokenizer import load_transformers_tokenizer
from vlm.runners.engine_thread import EngineThread

logger = logging.getLogger(__name__)


class LocalClient:
    def __init__(self, settings: Settings, device: Device) -> None:
        self._settings, self._device = settings, device
        self._files = ModelFiles(settings.model, settings.revision, settings.trust_remote_code)
        self._architecture = read_architecture(self._files, settings)
        self._processor = Processor(self._files, self._architecture, settings)
        self._stats = EngineStats()  # the counters outlive a reload
        self._thread: EngineThread | None = None
        self._description = settings.model

    def facts(self) -> ModelFacts:
        return self._processor.facts()

    def tokenize(self, request: Request) -> list[int]:
        return self._processor.tokenize(request)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._processor.detokenize(token_ids)

    def token_names(self, token_ids: Sequence[int]) -> list[str]:
        return list(map(self._processor.tokenizer.token_name, token_ids))

    def check(self, request: Request) -> None:
        self._processor.check(request)

    def start(self) -> None:
        settings, device, architecture = self._settings, self._device, self._architecture
        threads = settings.threads or usable_cores()
        kernels = device.kernels(settings.kernels, settings.dtype, architecture.checkpoint_dtype)
        if settings.kernels == "auto" and (note := device.kernel_note()):
            logger.warning("Slow path: %s.", note)
        skeleton = build_skeleton(architecture)
        check_fit(skeleton, architecture, device, kernels)
        weights = self._files.weights()

        def build() -> Engine:
            # On the engine's thread: a second thread that computes would bring a second OpenMP pool.
            device.activate(threads)
            model = load_model(skeleton, architecture, weights, kernels)
            device.release_memory()
            return Engine(model, self._processor, device, settings, self._stats)

        self._thread = EngineThread(build, self._processor, preparers=min(8, max(2, threads // 2)))
        self._thread.ready.result()
        dtype = str(kernels.dtype).removeprefix("torch.")
        self._description = f"{settings.model} on {device}: fused route, {kernels.name} kernels, {dtype}"
        logger.info("%s.", self._description)

    def failure(self) -> VlmError | None:
        return self._thread.failure() if self._thread else None

    def submit(self, request: Request, listener: Listener) -> None:
        self._started().submit(request, listener)

    def abort(self, request_id: str) -> None:
        self._started().abort(request_id)

    def reset_prefix_cache(self) -> None:
        self._started().call_soon(lambda engine: engine.scheduler.pool.forget_prefixes())

    def describe(self) -> str:
        return self._description

    def stats(self) -> EngineStats:
        return self._started().stats()

    def load_tokenizer(self) -> Any:
        return load_transformers_tokenizer(self._processor.tokenizer_folder, self._settings.trust_remote_code)

    def close(self) -> None:
        if self._thread:
            self._thread.close()
            gc.collect()  # torch modules hold reference cycles
            self._device.release_memory()

    def _started(self) -> EngineThread:
        if self._thread is None:
            raise VlmError("The engine has not been started.")
        return self._thread
