"""The one interface through which every runner drives an engine, wherever that engine is."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError
from vlm.core.events import EngineFacts, EngineStats, Listener, ModelFacts
from vlm.core.requests import Request
from vlm.devices.hardware import likely_accelerator
from vlm.devices.spec import wanted_devices


class JobClient(Protocol):
    """What a job needs of an engine, which may be another process's. Every method is safe from any thread."""

    def facts(self) -> ModelFacts: ...

    def detokenize(self, token_ids: Sequence[int]) -> str: ...

    def check(self, request: Request) -> None:
        """Raises an InputError for a request that could not run. It works before `start`, and keeps nothing."""

    def start(self) -> None:
        """Fetches and loads the weights. It may follow `close`."""

    def failure(self) -> VlmError | None:
        """Returns why the engine is dead, if it is."""

    def submit(self, request: Request, listener: Listener) -> None:
        """Queues a request. The listener gets its events, and always a Finished at the end."""

    def abort(self, request_id: str) -> None: ...

    def engines(self) -> list[EngineFacts]:
        """Returns the facts of each replica."""

    def close(self) -> None:
        """Aborts what is unfinished, and lets go of the model."""


class EngineClient(JobClient, Protocol):
    """The whole interface of an engine that this process owns."""

    def tokenize(self, request: Request) -> list[int]: ...

    def token_names(self, token_ids: Sequence[int]) -> list[str]: ...

    def is_responsive(self) -> bool:
        """Says whether some replica would take up a request now."""

    def reset_prefix_cache(self) -> None: ...

    def describe(self) -> str:
        """Names the model, device, dtype and kernels in use."""

    def stats(self) -> EngineStats: ...

    def load_tokenizer(self) -> Any:
        """Loads a transformers tokenizer that the caller may change."""


def open_client(settings: Settings, will_start: bool = False, is_worker: bool = False) -> EngineClient:
    """Picks the devices and reads the model's small files, but no weights.

    With `will_start`, weights that are on disk may be read ahead while torch is imported, and an accelerator's worker
    imports its own meanwhile. With `is_worker`, an accelerator's engine runs in this process.
    """
    specs, _ = wanted_devices(settings)
    from vlm.models.loading.preload import Preload, read_ahead

    is_early = will_start and "torch" not in sys.modules and not settings.ray_address
    preload, worker = Preload.start(settings) if is_early else None, None
    if is_early and not preload and (kind := likely_accelerator(specs[0].kind)):
        from vlm.launch.workers.process import WorkerProcess

        worker = WorkerProcess(settings, f"{kind}:{specs[0].index}") if len(specs) == 1 and not is_worker else None
        read_ahead(settings)
    # torch is slow to import. The devices come first: they decide what transformers may find.
    from vlm.devices.select import select_devices

    if settings.ray_address:
        from vlm.launch.cluster.nodes import connect

        cluster = connect(settings)
        from vlm.frontend.local import LocalClient
        from vlm.launch.cluster.placement import OnRay

        return LocalClient(OnRay(settings, cluster))
    selection = select_devices(settings)
    from vlm.frontend.local import LocalClient
    from vlm.launch.placement import OnThisMachine

    return LocalClient(OnThisMachine(settings, selection, is_worker, worker), preload)
