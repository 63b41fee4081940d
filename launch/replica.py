"""A replica is one copy of the model. This is the caller's side of it."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Protocol

from vlm.core.events import EngineFacts, EngineStats
from vlm.engine.output import StepOutput
from vlm.launch.messages import Add, Lost, Order, Pulse, Ready, Report
from vlm.launch.supervisor import Link, Supervisor
from vlm.launch.watchdog import is_overdue

logger = logging.getLogger(__name__)

_RESTART_WAITS = (0, 2, 10)  # seconds before each try; a driver may take a while to free a dead process's memory


class Replica(Protocol):
    """Takes orders from any thread. Only `close` waits."""

    ready: Future[EngineFacts]

    @property
    def is_responsive(self) -> bool:
        """Says whether it is loaded, and has lately shown that it does not hang."""

    def send(self, order: Order) -> None: ...

    def stats(self) -> EngineStats: ...

    def close(self) -> None: ...


# Gets a replica's Ready, StepOutput and Lost. A failure of its first start goes to `ready` instead.
OnReport = Callable[[Replica, Report], None]


class SupervisedReplica:
    """A replica in other processes, which is started again when it is lost."""

    def __init__(
        self,
        connect: Callable[[], Link],
        on_report: OnReport,
        stall_timeout: float,
        warned: set[str],
        restart_note: str = "Restarting it.",
    ) -> None:
        self._on_report, self._restart_note = on_report, restart_note
        self._earlier, self._stats = EngineStats(), EngineStats()
        self.ready: Future[EngineFacts] = Future()
        self._is_closing, self._is_up = False, False
        self._stall_timeout, self._last_pulse = stall_timeout, time.monotonic()
        self._supervisor = Supervisor(connect, self._handle, _RESTART_WAITS, warned)

    @property
    def is_responsive(self) -> bool:
        return self._is_up and not is_overdue(time.monotonic() - self._last_pulse, self._stall_timeout)

    def send(self, order: Order) -> None:
        if isinstance(order, Add):  # a compiled grammar cannot be sent. The engine's process compiles it again
            order = Add([replace(request, grammar=None) for request in order.requests])
        self._supervisor.send(order)

    def stats(self) -> EngineStats:
        return self._earlier + self._stats

    def close(self) -> None:
        self._is_closing = True
        self._supervisor.close()

    def _handle(self, report: Report) -> None:
        if isinstance(report, Pulse):
            self._last_pulse = time.monotonic() if report.is_responsive else -math.inf
            return
        if isinstance(report, Ready | Lost):
            self._is_up, self._last_pulse = isinstance(report, Ready), time.monotonic()
        if isinstance(report, Ready | StepOutput):
            self._stats = report.stats or self._stats
        elif isinstance(report, Lost):
            self._earlier, self._stats = self.stats().counters(), EngineStats()
            if not self.ready.done():
                self.ready.set_exception(report.error)
                return
            if self._is_closing:
                return
            self._earlier.restarts += report.comes_back
            logger.warning("%s %s", report.error, self._restart_note if report.comes_back else "Giving up on it.")
        self._on_report(self, report)
        if isinstance(report, Ready) and not self.ready.done():
            self.ready.set_result(report.facts)
