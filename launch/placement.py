"""Where replicas run. On this machine that is a thread of this process, or any number of workers."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from vlm.configs.settings import Settings
from vlm.devices.base import Device
from vlm.devices.host import usable_cores
from vlm.devices.ranks import Ranks
from vlm.devices.select import Selection
from vlm.engine.engine import Engine
from vlm.engine.grammar.compiler import GrammarCompiler
from vlm.engine.output import StepOutput
from vlm.engine.sizing import scheduler_limits
from vlm.launch.assembly import build_engine
from vlm.launch.engine_thread import EngineThread
from vlm.launch.replica import OnReport, Replica, SupervisedReplica
from vlm.launch.workers.link import WorkerLink
from vlm.launch.workers.process import WorkerProcess
from vlm.models.loader import ModelLoader
from vlm.models.loading.files import AdapterFiles

logger = logging.getLogger(__name__)

_USUAL_SHM_SIZES = (Settings.input_shm_size, Settings.output_shm_size)
_ROOM_FOR_CACHE = 0.9  # weights that take more of the budget than this do not count as fitting one device


@dataclass(frozen=True)
class ReplicaSlot:
    """The place of one replica."""

    name: str
    sequences: int


class Placement(Protocol):
    """Decides how many replicas there are and where, and starts them."""

    settings: Settings  # for its kind of device
    in_process: bool
    uses_host_cores: bool  # its replicas compute on this machine's CPU

    def plan(self, loader: ModelLoader) -> list[ReplicaSlot]: ...

    def start(self, index: int, grammars: GrammarCompiler, on_report: OnReport) -> Replica:
        """Starts the replica for one slot of the last plan."""

    def release(self) -> None:
        """Frees what the replicas held, once they are closed."""


class OnThisMachine(Placement):
    """Runs a single replica on the CPU on a thread, and anything else in workers."""

    def __init__(
        self, settings: Settings, selection: Selection, is_worker: bool = False, early: WorkerProcess | None = None
    ) -> None:
        """With `is_worker`, this process has no front end, so an accelerator's engine needs none of its own.

        `early` is a worker that was started in case one is needed.
        """
        self._given, self._selection, self._early = settings, selection, [early] if early else []
        self._needs_worker = selection.devices[0].needs_own_process and not is_worker
        self.uses_host_cores = any(device.kind == "cpu" for device in selection.devices)
        self.settings, self.in_process = settings.for_device(selection.devices[0].kind), False
        if (
            not self.settings.enable_shm
            and (self.settings.input_shm_size, self.settings.output_shm_size) != _USUAL_SHM_SIZES
        ):
            logger.warning("input_shm_size and output_shm_size have no effect without enable_shm.")

    def plan(self, loader: ModelLoader) -> list[ReplicaSlot]:
        self._loader, self._warned = loader, set[str]()
        budget = self.settings.max_memory_utilization * _ROOM_FOR_CACHE
        fits_one = all(loader.weight_bytes(d) <= d.capacity() * budget for d in self._selection.devices)
        self._groups = groups = self._selection.replicas(fits_one, loader.is_fused)
        for ranks in map(self._by_rank, groups):
            for rank, devices in enumerate(ranks):
                loader.check_fit(devices, sum(device.capacity() for device in devices), rank, len(ranks))
        self.in_process = len(groups) == len(self._by_rank(groups[0])) == 1 and not (
            self.settings.enable_shm or self._needs_worker
        )
        if self.in_process:
            self._early.clear()
        loader.files.weights()  # only now that they are known to fit
        return [
            ReplicaSlot(
                "+".join(map(str, group)), scheduler_limits(self._given.for_device(group[0].kind), group[0]).sequences
            )
            for group in groups
        ]

    def start(self, index: int, grammars: GrammarCompiler, on_report: OnReport) -> Replica:
        group, loader = self._groups[index], self._loader

        def build(on_output: Callable[[StepOutput], None]) -> Engine:
            group[0].activate(self.settings.threads or usable_cores())
            return build_engine(loader, grammars, self.settings, group, Ranks(), on_output)

        if self.in_process:
            return EngineThread(build, on_report, self.settings.stall_timeout, restarts=True)
        # A worker that restarts days later must load these very files, wherever this process has moved.
        folders = {"model": loader.files.folder, "tokenizer": loader.files.tokenizer_folder(self.settings)}
        pinned: dict[str, Any] = {name: str(folder.absolute()) for name, folder in folders.items()}
        if self.settings.draft_model and (draft := Path(self.settings.draft_model).expanduser()).exists():
            pinned["draft_model"] = str(draft.absolute())
        settings = replace(self._given.for_device(group[0].kind), **pinned, revision=None, chat_template=None)
        settings = settings.with_adapters_at(lambda path: str(AdapterFiles(path).folder.absolute()))
        return SupervisedReplica(
            partial(WorkerLink, settings, self._by_rank(group), self._early),
            on_report,
            settings.stall_timeout,
            self._warned,
        )

    def release(self) -> None:
        if self.in_process:
            gc.collect()  # torch modules hold reference cycles
            for device in self._selection.devices:
                device.release_memory()

    def _by_rank(self, group: list[Device]) -> list[list[Device]]:
        return [[device] for device in group] if self._loader.is_fused else [group]
