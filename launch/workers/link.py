"""The parent's link to a replica in worker processes."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait

from vlm.configs.settings import MIB, Settings
from vlm.core.errors import VlmError
from vlm.devices.base import Device
from vlm.launch.messages import Order, Report
from vlm.launch.workers.channel import Channel
from vlm.launch.workers.shared_memory import Segment, create_segment
from vlm.launch.workers.worker import Assignment

logger = logging.getLogger(__name__)

_STDERR = 2


class _Worker:
    def __init__(self, assignment: Assignment, links: Sequence[socket.socket]) -> None:
        settings, self.device = assignment.settings, assignment.devices[0]
        inputs = outputs = None
        if settings.enable_shm and assignment.rank == 0:
            inputs = create_segment(settings.input_shm_size * MIB)
            outputs = None if inputs is None else create_segment(settings.output_shm_size * MIB)
        ours, theirs = socket.socketpair()
        self.channel = Channel(
            ours,
            None if inputs is None else Segment(inputs, "input_shm_size"),
            None if outputs is None else Segment(outputs, "output_shm_size"),
        )
        descriptors = {"connection": theirs.fileno(), "incoming": inputs, "outgoing": outputs}
        arguments = {"parent": os.getpid(), "links": [link.fileno() for link in links], **descriptors}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vlm.launch.workers", json.dumps(arguments), str(self.device)],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # stdout carries results only
                pass_fds=[*(fd for fd in descriptors.values() if fd is not None), *(link.fileno() for link in links)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent, which may still want to finish its requests
            )
        with suppress(OSError):  # whoever reads will notice
            self.channel.send(assignment)

    def cause_of_death(self) -> VlmError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        code = self.process.returncode or 0
        cause = f"signal {-code}" if code < 0 else f"exit code {code}"
        hint = " That is how the system ends a process when memory runs out." if code == -signal.SIGKILL else ""
        return VlmError(f"The worker on {self.device} ended with {cause}.{hint}")


class WorkerLink:
    """Starts one process for each rank of a replica. Orders go to the first, and any one's death ends the link."""

    def __init__(self, settings: Settings, devices: Sequence[Sequence[Device]]) -> None:
        """`devices` has each rank's."""
        pairs = [socket.socketpair() for _ in devices[1:]]
        links = [[first for first, _ in pairs], *([second] for _, second in pairs)]
        self._workers: list[_Worker] = []
        try:
            for rank, own in enumerate(devices):
                assignment = Assignment(settings, own, rank, len(devices), logger.getEffectiveLevel())
                self._workers.append(_Worker(assignment, links[rank]))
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
        while True:
            for worker in (workers[descriptor] for descriptor in wait(list(workers))):  # type: ignore[index]
                try:
                    yield worker.channel.receive()
                except (EOFError, OSError):
                    raise worker.cause_of_death() from None

    def interrupt(self) -> None:
        for worker in self._workers:
            worker.process.kill()  # they hold nothing worth saving

    def close(self) -> None:
        for worker in self._workers:
            worker.process.wait()
            worker.channel.close()
