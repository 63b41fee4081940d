"""Engines on this machine: one in this process, or any number in workers."""

import gc
import logging
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import replace
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError
from vlm.core.events import EngineFacts, EngineStats, Finished, Listener, ModelFacts
from vlm.core.requests import Request
from vlm.devices.base import Device
from vlm.devices.host import usable_cores
from vlm.devices.ranks import Ranks
from vlm.devices.select import Selection
from vlm.engine.engine import Engine
from vlm.engine.sizing import scheduler_limits
from vlm.models.architecture import read_architecture
from vlm.models.files import ModelFiles
from vlm.models.model import Blueprint
from vlm.models.processor import Processor
from vlm.models.tokenizer import load_transformers_tokenizer
from vlm.runners.assembly import build_engine
from vlm.runners.dispatcher import Dispatcher
from vlm.runners.engine_thread import EngineThread
from vlm.runners.replica import Replica
from vlm.runners.workers.group import WorkerGroup

logger = logging.getLogger(__name__)

_USUAL_SHM_SIZES = (Settings.input_shm_size, Settings.output_shm_size)
_ROOM_FOR_CACHE = 0.9  # weights that take more of the budget than this do not count as fitting one device


def _by_rank(group: list[Device], blueprint: Blueprint) -> list[list[Device]]:
    return [[device] for device in group] if blueprint.is_fused else [group]


class LocalClient:
    def __init__(self, settings: Settings, selection: Selection) -> None:
        self._given, self._selection = settings, selection
        self._settings = settings = settings.for_device(selection.devices[0].kind)
        if not settings.enable_shm and (settings.input_shm_size, settings.output_shm_size) != _USUAL_SHM_SIZES:
            logger.warning("input_shm_size and output_shm_size have no effect without enable_shm.")
        self._files = ModelFiles(settings.model, settings.revision, settings.trust_remote_code)
        self._processor = Processor(self._files, read_architecture(self._files, settings), settings)
        self._dispatcher: Dispatcher | None = None
        self._replicas: list[Replica] = []
        self._earlier = EngineStats()  # the counters outlive a reload
        self._in_process = False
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
        blueprint = Blueprint(self._files, self._settings)
        groups = self._plan(blueprint)
        self._in_process = (
            len(groups) == 1 and not self._settings.enable_shm and (len(groups[0]) == 1 or not blueprint.is_fused)
        )
        self._files.weights()  # only now that they are known to fit
        window = sum(scheduler_limits(self._given.for_device(group[0].kind), group[0]).sequences for group in groups)
        preparers = min(8 * len(groups), max(2, (self._settings.threads or usable_cores()) // 2))
        self._earlier, self._replicas = self._replica_stats().counters(), []
        self._dispatcher = dispatcher = Dispatcher(self._processor, preparers, window)
        try:
            self._start_replicas(blueprint, groups, dispatcher)
            for done in wait([replica.ready for replica in self._replicas], return_when=FIRST_EXCEPTION).done:
                done.result()
        except BaseException:
            if not self._in_process:  # a thread that is loading cannot be stopped, and Ctrl-C must not wait for it
                self.close()
            raise
        facts = self.engines()
        self._processor.context = min(engine.context for engine in facts)
        places: dict[str, list[str]] = {}
        for group, engine in zip(groups, facts, strict=True):
            places.setdefault(engine.description, []).append("+".join(map(str, group)))
        where = "; ".join(f"on {', '.join(names)}: {description}" for description, names in places.items())
        self._description = f"{self._settings.model} {where}" + ", shared memory" * self._settings.enable_shm
        logger.info("%s.", self._description)

    def failure(self) -> VlmError | None:
        return self._dispatcher.failure() if self._dispatcher else None

    def submit(self, request: Request, listener: Listener) -> None:
        self._started().submit(request, listener)

    def abort(self, request_id: str) -> None:
        self._started().abort(request_id)

    def reset_prefix_cache(self) -> None:
        for replica in self._replicas:
            replica.reset_prefix_cache()

    def describe(self) -> str:
        return self._description

    def engines(self) -> list[EngineFacts]:
        return [replica.ready.result() for replica in self._replicas]

    def stats(self) -> EngineStats:
        return self._replica_stats() + EngineStats(waiting=self._started().waiting())

    def load_tokenizer(self) -> Any:
        return load_transformers_tokenizer(self._processor.tokenizer_folder, self._settings.trust_remote_code)

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()
        if self._dispatcher:
            self._dispatcher.end(Finished(aborted=True))
        if self._replicas and self._in_process:
            gc.collect()  # torch modules hold reference cycles
            for device in self._selection.devices:
                device.release_memory()

    def _plan(self, blueprint: Blueprint) -> list[list[Device]]:
        budget = self._settings.max_memory_utilization * _ROOM_FOR_CACHE
        fits_one = all(blueprint.weight_bytes(d) <= d.capacity() * budget for d in self._selection.devices)
        groups = self._selection.replicas(fits_one, blueprint.is_fused)
        for group in groups:
            ranks = _by_rank(group, blueprint)
            for rank, devices in enumerate(ranks):
                blueprint.check_fit(devices, sum(device.capacity() for device in devices), rank, len(ranks))
        return groups

    def _start_replicas(self, blueprint: Blueprint, groups: list[list[Device]], dispatcher: Dispatcher) -> None:
        def build() -> Engine:
            groups[0][0].activate(self._settings.threads or usable_cores())
            return build_engine(blueprint, self._processor, self._settings, groups[0], Ranks())

        if self._in_process:
            self._replicas.append(EngineThread(build, dispatcher))
            return
        # A worker that restarts days later must load these very files, wherever this process has moved.
        folders = {"model": self._files.folder, "tokenizer": self._processor.tokenizer_folder}
        pinned: dict[str, Any] = {name: str(folder.absolute()) for name, folder in folders.items()}
        said: set[str] = set()
        for group in groups:
            settings = replace(self._given.for_device(group[0].kind), **pinned, chat_template=None)
            self._replicas.append(WorkerGroup(settings, _by_rank(group, blueprint), dispatcher, said))

    def _replica_stats(self) -> EngineStats:
        return sum((replica.stats() for replica in self._replicas), self._earlier)

    def _started(self) -> Dispatcher:
        if self._dispatcher is None:
            raise VlmError("The engine has not been started.")
        return self._dispatcher
