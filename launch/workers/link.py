"""The parent's link to a replica in worker processes."""

import logging
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError
from vlm.devices.base import Device
from vlm.launch.messages import Order, Report
from vlm.launch.watchdog import tick_seconds
from vlm.launch.workers.process import WorkerProcess
from vlm.launch.workers.worker import Assignment

logger = logging.getLogger(__name__)


class WorkerLink:
    """Starts one process for each rank of a replica. Orders go to the first, and any one's death ends the link."""

    def __init__(self, settings: Settings, devices: Sequence[Sequence[Device]], early: list[WorkerProcess]) -> None:
        """`devices` has each rank's. `early` may hold a worker that was started ahead, which a lone rank takes."""
        self._timeout = settings.stall_timeout
        pairs = [socket.socketpair() for _ in devices[1:]]
        links = [[first for first, _ in pairs], *([second] for _, second in pairs)]
        self._workers: list[WorkerProcess] = []
        try:
            for rank, own in enumerate(devices):
                assignment = Assignment(settings, own, rank, len(devices), logger.getEffectiveLevel())
                worker = early.pop() if early and not pairs else WorkerProcess(settings, str(own[0]), rank, links[rank])
                worker.device = str(own[0])
                self._workers.append(worker)
                with suppress(OSError):  # whoever reads will notice
                    worker.channel.send(assignment)
        except BaseException:
            self.interrupt()
            self.close()
            raise
        finally:
            for link in (link for own_links in links for link in own_links):
                link.close()

    def send(self, orders: Sequence[Order]) -> None:
        for order in orders:
            self._workers[0].channel.send(order, lend_arrays=True)

    def reports(self) -> Iterator[Report]:
        workers = {worker.channel.fileno(): worker for worker in self._workers}
        heard: dict[WorkerProcess, float] = {}  # from its first pulse on: importing torch may take any time
        while True:
            for worker in (workers[descriptor] for descriptor in wait(list(workers), tick_seconds(self._timeout))):  # type: ignore[index]
                try:
                    yield worker.channel.receive()
                except (EOFError, OSError):
                    raise worker.cause_of_death() from None
                heard[worker] = time.monotonic()
            # This process may have been the one that stood still, and then a pulse is waiting.
            for worker, last in heard.items():
                if time.monotonic() - last > self._timeout and not wait([worker.channel.fileno()], 0):
                    raise VlmError(
                        f"The worker on {worker.device} has not answered for {self._timeout:g} s (stall_timeout)."
                    )

    def interrupt(self) -> None:
        for worker in self._workers:
            worker.process.kill()

    def close(self) -> None:
        for worker in self._workers:
            worker.process.wait()
            worker.close()
