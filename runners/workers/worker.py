"""Inside a worker: one rank of one replica."""

import gc
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError, summary
from vlm.core.events import Encoding, EngineFacts, Event, Finished
from vlm.devices.base import Device
from vlm.devices.ranks import Ranks, SplitRanks
from vlm.engine.engine import Engine
from vlm.models.files import ModelFiles
from vlm.models.model import Blueprint
from vlm.models.processor import Processor
from vlm.runners.assembly import build_engine, follow_engine
from vlm.runners.engine_thread import EngineThread
from vlm.runners.replica import Replica
from vlm.runners.workers.channel import Channel

logger = logging.getLogger("vlm")


@dataclass(frozen=True)
class Assignment:
    settings: Settings
    devices: Sequence[Device]  # several if it spreads the layers
    rank: int
    ranks: int
    log_level: int


class _Reporter(logging.Handler):
    """Tells the parent everything. A step's events travel together."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._replica: Replica | None = None
        self._events: list[tuple[str, Event]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._send("log", record.levelno, self.format(record))

    def joined(self, replica: Replica, facts: EngineFacts) -> None:
        self._replica = replica
        self.report()
        self._send("ready", facts)

    def hear(self, request_id: str, event: Event) -> None:
        self._events.append((request_id, event))
        if isinstance(event, Encoding):  # the step may go on for seconds
            self.report()

    def report(self) -> None:
        assert self._replica
        events, self._events = self._events, []
        self._send("events", events, self._replica.stats())

    def refuse(self, request_id: str, error: VlmError) -> None:
        self._send("events", [(request_id, Finished(error))], None)

    def lost(self, replica: Replica | None, error: VlmError, comes_back: bool = False) -> NoReturn:
        self._send("failed", error)
        os._exit(1)

    def _send(self, *message: object) -> None:
        with suppress(OSError):  # the parent is gone, and this process is about to notice
            self._channel.send(message)


def work(channel: Channel, links: list[int]) -> NoReturn:
    reporter = _Reporter(channel)
    logger.addHandler(reporter)
    try:
        assignment: Assignment = channel.receive()
        logger.setLevel(assignment.log_level)
        _serve(assignment, channel, reporter, list(map(Connection, links)))
    except BaseException as error:
        logger.debug("A worker failed.", exc_info=True)
        reporter.lost(None, error if isinstance(error, VlmError) else VlmError(f"A worker failed: {summary(error)}."))


def _serve(assignment: Assignment, channel: Channel, reporter: _Reporter, links: list[Connection]) -> NoReturn:
    settings, device = assignment.settings, assignment.devices[0]
    files = ModelFiles(settings.model, None, settings.trust_remote_code)
    blueprint = Blueprint(files, settings)
    join = partial(SplitRanks, assignment.rank, assignment.ranks, links, device.collectives or "", device.torch_device)
    gc.freeze()
    if assignment.rank:
        device.activate(settings.threads)
        follow_engine(blueprint, settings, device, join())
    processor = Processor(files, blueprint.architecture, settings)

    def build() -> Engine:
        device.activate(settings.threads)
        return build_engine(blueprint, processor, settings, assignment.devices, join() if links else Ranks())

    engine = EngineThread(build, reporter, reporter.report)
    engine.ready.result()
    while True:
        action, *arguments = channel.receive()
        if action != "add":
            getattr(engine, action)(*arguments)
            continue
        try:
            engine.add(processor.with_grammar(arguments[0]))
        except VlmError as error:
            reporter.refuse(arguments[0].id, error)
        del arguments  # they may lie in shared memory
