"""Inside a worker: one rank of one replica."""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

from vlm.configs.settings import Settings
from vlm.devices.base import Device
from vlm.devices.ranks import Ranks, SplitRanks
from vlm.engine.engine import Engine
from vlm.engine.grammar.compiler import GrammarCompiler
from vlm.engine.output import StepOutput
from vlm.launch.assembly import build_engine, follow_engine
from vlm.launch.engine_thread import EngineThread
from vlm.launch.hosting import host_replica
from vlm.launch.messages import Report
from vlm.launch.replica import OnReport, Replica
from vlm.launch.workers.channel import Channel
from vlm.models.loader import ModelLoader


@dataclass(frozen=True)
class Assignment:
    """The first thing that a worker receives: which rank it is, and on which devices."""

    settings: Settings
    devices: Sequence[Device]  # several if it spreads the layers
    rank: int
    ranks: int
    log_level: int


def work(channel: Channel, links: list[int]) -> None:
    """Runs the rank that the parent assigns. `links` are the sockets to the replica's other ranks."""

    def report(made: Report) -> None:
        with suppress(OSError):  # the parent is gone, and this process is about to notice
            channel.send(made)

    assignment: Assignment = channel.receive()
    start = partial(_start, assignment, list(map(Connection, links)))
    host_replica(start, channel.receive, report, assignment.settings.stall_timeout)


def _start(assignment: Assignment, links: list[Connection], on_report: OnReport) -> tuple[GrammarCompiler, Replica]:
    logging.getLogger("vlm").setLevel(assignment.log_level)
    settings, device = assignment.settings, assignment.devices[0]
    loader = ModelLoader(settings)
    join = partial(SplitRanks, assignment.rank, assignment.ranks, links, device.collectives or "", device.torch_device)
    gc.freeze()
    if assignment.rank:
        device.activate(settings.threads)
        follow_engine(loader, settings, device, join())
    grammars = GrammarCompiler(loader.prompt_parts[0], loader.architecture)

    def build(on_output: Callable[[StepOutput], None]) -> Engine:
        device.activate(settings.threads)
        return build_engine(loader, grammars, settings, assignment.devices, join() if links else Ranks(), on_output)

    return grammars, EngineThread(build, on_report, settings.stall_timeout, restarts=False)
