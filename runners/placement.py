"""Where replicas run. On this machine that is a thread of this process, or any number of workers."""

import gc
import logging
from dataclasses import dataclass, replace
from typing import Any, Protocol

from vlm.configs.settings import Settings
from vlm.devices.base import Device
from vlm.devices.host import usable_cores
from vlm.devices.ranks import Ranks
from vlm.devices.select import Selection
from vlm.engine.engine import Engine
from vlm.engine.sizing import scheduler_limits
from vlm.models.files import ModelFiles
from vlm.models.model import Blueprint
from vlm.models.processor import Processor
from vlm.runners.assembly import build_engine
from vlm.runners.engine_thread import EngineThread
from vlm.runners.replica import Owner, Replica
from vlm.runners.workers.group import WorkerGroup

logger = logging.getLogger(__name__)

_USUAL_SHM_SIZES = (Settings.input_shm_size, Settings.output_shm_size)
_ROOM_FOR_CACHE = 0.9  # weights that take more of the budget than this do not count as fitting one device


@dataclass(frozen=True)
class Seat:
    """The place of one replica."""

    name: str
    sequences: int


class Placement(Protocol):
    settings: Settings  # for its kind of device
    in_process: bool

    def plan(self, files: ModelFiles) -> list[Seat]: ...

    def start(self, index: int, processor: Processor, owner: Owner) -> Replica:
        """For one seat of the last plan."""

    def release(self) -> None:
        """Once the replicas are closed."""


class OnThisMachine(Placement):
    def __init__(self, settings: Settings, selection: Selection) -> None:
        self._given, self._selection = settings, selection
        self.settings, self.in_process = settings.for_device(selection.devices[0].kind), False
        if (
            not self.settings.enable_shm
            and (self.settings.input_shm_size, self.settings.output_shm_size) != _USUAL_SHM_SIZES
        ):
            logger.warning("input_shm_size and output_shm_size have no effect without enable_shm.")

    def plan(self, files: ModelFiles) -> list[Seat]:
        self._files, self._said = files, set[str]()
        self._blueprint = blueprint = Blueprint(files, self.settings)
        budget = self.settings.max_memory_utilization * _ROOM_FOR_CACHE
        fits_one = all(blueprint.weight_bytes(d) <= d.capacity() * budget for d in self._selection.devices)
        self._groups = groups = self._selection.replicas(fits_one, blueprint.is_fused)
        for ranks in map(self._by_rank, groups):
            for rank, devices in enumerate(ranks):
                blueprint.check_fit(devices, sum(device.capacity() for device in devices), rank, len(ranks))
        self.in_process = len(groups) == len(self._by_rank(groups[0])) == 1 and not self.settings.enable_shm
        files.weights()  # only now that they are known to fit
        return [
            Seat("+".join(map(str, group)), scheduler_limits(self._given.for_device(group[0].kind), group[0]).sequences)
            for group in groups
        ]

    def start(self, index: int, processor: Processor, owner: Owner) -> Replica:
        group, blueprint = self._groups[index], self._blueprint

        def build() -> Engine:
            group[0].activate(self.settings.threads or usable_cores())
            return build_engine(blueprint, processor, self.settings, group, Ranks())

        if self.in_process:
            del self._blueprint  # loading puts weights into it, which must go when the engine does
            return EngineThread(build, owner)
        # A worker that restarts days later must load these very files, wherever this process has moved.
        folders = {"model": self._files.folder, "tokenizer": processor.tokenizer_folder}
        pinned: dict[str, Any] = {name: str(folder.absolute()) for name, folder in folders.items()}
        settings = replace(self._given.for_device(group[0].kind), **pinned, chat_template=None)
        return WorkerGroup(settings, self._by_rank(group), owner, self._said)

    def release(self) -> None:
        if self.in_process:
            gc.collect()  # torch modules hold reference cycles
            for device in self._selection.devices:
                device.release_memory()

    def _by_rank(self, group: list[Device]) -> list[list[Device]]:
        return [[device] for device in group] if self._blueprint.is_fused else [group]
