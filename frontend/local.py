"""Prepares requests in this process, for replicas wherever they are placed."""

import logging
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any

from vlm.core.errors import VlmError
from vlm.core.events import EngineFacts, EngineStats, Finished, Listener, ModelFacts
from vlm.core.requests import Request
from vlm.devices.host import usable_cores
from vlm.frontend.dispatcher import Dispatcher
from vlm.frontend.processor import Processor
from vlm.launch.messages import ResetPrefixCache
from vlm.launch.placement import Placement
from vlm.launch.replica import Replica
from vlm.models.loader import ModelLoader
from vlm.models.loading.preload import Preload

logger = logging.getLogger(__name__)


class LocalClient:
    """The EngineClient of replicas that this process starts and owns."""

    def __init__(self, placement: Placement, preload: Preload | None = None) -> None:
        self._placement = placement
        self._settings = settings = placement.settings
        self._loader = ModelLoader(settings, preload)
        self._processor = Processor(self._loader)
        self._dispatcher: Dispatcher | None = None
        self._replicas: list[Replica] = []
        self._earlier = EngineStats()  # the counters outlive a reload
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
        slots = self._placement.plan(self._loader)
        window = sum(slot.sequences for slot in slots)
        cores = self._settings.threads or usable_cores()
        # Engines on this machine's CPU need its cores themselves.
        preparers = max(2, min(8 * len(slots), cores // 2) if self._placement.uses_host_cores else cores)
        self._earlier, self._replicas = self._replica_stats().counters(), []
        self._dispatcher = dispatcher = Dispatcher(self._processor, preparers, window, self._placement.uses_host_cores)
        try:
            for index in range(len(slots)):
                self._replicas.append(self._placement.start(index, self._processor.grammars, dispatcher.on_report))
            for done in wait([replica.ready for replica in self._replicas], return_when=FIRST_EXCEPTION).done:
                done.result()
        except BaseException:
            # A thread that is loading cannot be stopped, and Ctrl-C must not wait for it.
            if not self._placement.in_process:
                self.close()
            raise
        facts = self.engines()
        self._processor.context = min(engine.context for engine in facts)
        places: dict[str, list[str]] = {}
        for slot, engine in zip(slots, facts, strict=True):
            places.setdefault(engine.description, []).append(slot.name)
        where = "; ".join(f"on {', '.join(names)}: {description}" for description, names in places.items())
        self._description = f"{self._settings.model} {where}"
        if self._settings.enable_shm:
            self._description += ", shared memory"
        logger.info("%s.", self._description)

    def failure(self) -> VlmError | None:
        return self._dispatcher.failure() if self._dispatcher else None

    def is_responsive(self) -> bool:
        return any(replica.is_responsive for replica in self._replicas)

    def submit(self, request: Request, listener: Listener) -> None:
        self._started().submit(request, listener)

    def abort(self, request_id: str) -> None:
        self._started().abort(request_id)

    def reset_prefix_cache(self) -> None:
        for replica in self._replicas:
            replica.send(ResetPrefixCache())

    def describe(self) -> str:
        return self._description

    def engines(self) -> list[EngineFacts]:
        return [replica.ready.result() for replica in self._replicas]

    def stats(self) -> EngineStats:
        return self._replica_stats() + EngineStats(waiting=self._dispatcher.waiting() if self._dispatcher else 0)

    def load_tokenizer(self) -> Any:
        return self._loader.transformers_tokenizer(self._loader.files.tokenizer_folder(self._settings))

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()
        if self._dispatcher:
            self._dispatcher.end(Finished(aborted=True))
        if self._replicas:
            self._placement.release()

    def _replica_stats(self) -> EngineStats:
        return sum((replica.stats() for replica in self._replicas), self._earlier)

    def _started(self) -> Dispatcher:
        if self._dispatcher is None:
            raise VlmError("The engine has not been started.")
        return self._dispatcher
