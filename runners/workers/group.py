"""The parent's side of a replica in worker processes, one for each rank. It starts them again when one dies."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from queue import SimpleQueue
from typing import Any

from vlm.configs.settings import MIB, Settings
from vlm.core.errors import VlmError, summary
from vlm.core.events import EngineFacts, EngineStats
from vlm.devices.base import Device
from vlm.models.processor import PreparedRequest
from vlm.runners.replica import Owner
from vlm.runners.workers.channel import Channel
from vlm.runners.workers.shared_memory import Segment, create_segment
from vlm.runners.workers.worker import Assignment

logger = logging.getLogger(__name__)

_RESTART_WAITS = (0, 2, 10)  # seconds before each try; a driver may take a while to free a dead process's memory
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
                [sys.executable, "-P", "-m", "vlm.runners.workers", json.dumps(arguments), str(self.device)],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # stdout carries results only
                pass_fds=[*(fd for fd in descriptors.values() if fd is not None), *(link.fileno() for link in links)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent, which may still want to finish its requests
            )
        self.outbox: SimpleQueue[Any] = SimpleQueue()
        self.outbox.put(assignment)
        self._sender = threading.Thread(target=self._send_all, name="vlm-send", daemon=True)
        self._sender.start()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.outbox.put(None)
        self._sender.join()
        self.channel.close()

    def cause_of_death(self) -> VlmError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        code = self.process.returncode or 0
        cause = f"signal {-code}" if code < 0 else f"exit code {code}"
        hint = " That is how the system ends a process when memory runs out." * (code == -9)
        return VlmError(f"The worker on {self.device} ended with {cause}.{hint}")

    def _send_all(self) -> None:
        with suppress(OSError):  # whoever reads will notice
            while (message := self.outbox.get()) is not None:
                self.channel.send(message, lend_arrays=True)
                del message


class WorkerGroup:
    def __init__(self, settings: Settings, devices: Sequence[Sequence[Device]], owner: Owner, said: set[str]) -> None:
        """`devices` has each rank's. `said` has the warnings that any group has passed on, so that each shows once."""
        self._settings, self._devices, self._owner, self._said = settings, devices, owner, said
        self._workers: list[_Worker] = []
        self._earlier, self._stats = EngineStats(), EngineStats()
        self._closing, self._launching = threading.Event(), threading.Lock()
        self.ready: Future[EngineFacts] = Future()
        self._thread = threading.Thread(target=self._supervise, name="vlm-supervise", daemon=True)
        self._thread.start()

    def add(self, request: PreparedRequest) -> None:
        self._post("add", replace(request, grammar=None))  # a matcher cannot be pickled, so the worker makes its own

    def abort(self, request_id: str) -> None:
        self._post("abort", request_id)

    def reset_prefix_cache(self) -> None:
        self._post("reset_prefix_cache")

    def stats(self) -> EngineStats:
        return self._earlier + self._stats

    def close(self) -> None:
        with self._launching:
            self._closing.set()
            for worker in self._workers:
                worker.process.kill()  # they hold nothing worth saving
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, *message: object) -> None:
        for leader in self._workers[:1]:
            leader.outbox.put(message)

    def _supervise(self) -> None:
        failed_starts = 0
        while not self._closing.wait(_RESTART_WAITS[failed_starts]):
            self._has_joined = False
            try:
                self._launch()
                error = self._listen()
            except Exception as problem:
                logger.debug("A replica failed.", exc_info=True)
                error = VlmError(f"The worker on {self._devices[0][0]} failed: {summary(problem)}.")
            for worker in self._workers:
                worker.stop()
            self._earlier, self._stats, self._workers = self.stats().counters(), EngineStats(), []
            if not self.ready.done():
                self.ready.set_exception(error)
                return
            if self._closing.is_set():
                return
            failed_starts = 0 if self._has_joined else failed_starts + 1
            comes_back = failed_starts < len(_RESTART_WAITS)
            logger.warning("%s %s", error, "Restarting it." if comes_back else "Giving up on it.")
            self._owner.lost(self, error, comes_back)
            if not comes_back:
                return
            self._earlier.restarts += 1

    def _launch(self) -> None:
        pairs = [socket.socketpair() for _ in self._devices[1:]]
        links = [[first for first, _ in pairs], *([second] for _, second in pairs)]
        try:
            with self._launching:
                if self._closing.is_set():
                    raise VlmError("it was closed")
                for rank, devices in enumerate(self._devices):
                    assignment = Assignment(self._settings, devices, rank, len(links), logger.getEffectiveLevel())
                    self._workers.append(_Worker(assignment, links[rank]))
        finally:
            for link in (link for own in links for link in own):
                link.close()

    def _listen(self) -> VlmError:
        """Until any rank fails."""
        workers = {worker.channel.fileno(): worker for worker in self._workers}
        while True:
            for worker in (workers[descriptor] for descriptor in wait(list(workers))):  # type: ignore[index]
                try:
                    message = worker.channel.receive()
                except (EOFError, OSError):
                    return worker.cause_of_death()
                match message:
                    case ("events", events, stats):
                        self._stats = stats or self._stats
                        for request_id, event in events:
                            self._owner.hear(request_id, event)
                    case ("log", level, text) if text not in self._said:
                        self._said.update([text] * (level == logging.WARNING))
                        logger.log(level, "%s", text)
                    case ("ready", facts):
                        self._has_joined = True
                        self._owner.joined(self, facts)
                        if not self.ready.done():
                            self.ready.set_result(facts)
                    case ("failed", VlmError() as error):
                        return error
