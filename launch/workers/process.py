"""Starts a worker's process. This imports no torch, so a worker can start while its parent still does."""

import json
import math
import os
import signal
import socket
import struct
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress

from vlm.configs.settings import MIB, Settings
from vlm.core.errors import VlmError
from vlm.launch.workers.channel import Channel
from vlm.launch.workers.shared_memory import Segment, create_segment

_STDERR = 2


class WorkerProcess:
    """A worker, which imports torch and then waits for its assignment. It ends with this object, at the latest."""

    def __init__(self, settings: Settings, device: str, rank: int = 0, links: Sequence[socket.socket] = ()) -> None:
        self.device, inputs, outputs = device, None, None
        if settings.enable_shm and rank == 0:
            inputs = create_segment(settings.input_shm_size * MIB)
            outputs = None if inputs is None else create_segment(settings.output_shm_size * MIB)
        ours, theirs = socket.socketpair()
        # A worker may freeze in the middle of a message.
        ours.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", math.ceil(min(settings.stall_timeout, 1e6)), 0)
        )
        self.channel = Channel(
            ours,
            None if inputs is None else Segment(inputs, "input_shm_size"),
            None if outputs is None else Segment(outputs, "output_shm_size"),
        )
        descriptors = {"connection": theirs.fileno(), "incoming": inputs, "outgoing": outputs}
        arguments = {"parent": os.getpid(), "links": [link.fileno() for link in links], **descriptors}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vlm.launch.workers", json.dumps(arguments), device],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # stdout carries results only
                pass_fds=[*(fd for fd in descriptors.values() if fd is not None), *(link.fileno() for link in links)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent, which may still want to finish its requests
            )
        self.close = weakref.finalize(self, _end, self.process, self.channel)
        self.close.atexit = False  # it follows its parent by itself

    def cause_of_death(self) -> VlmError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        if (code := self.process.returncode) is None:
            return VlmError(f"The worker on {self.device} has stopped answering.")
        cause = f"signal {-code}" if code < 0 else f"exit code {code}"
        hint = " That is how the system ends a process when memory runs out." if code == -signal.SIGKILL else ""
        return VlmError(f"The worker on {self.device} ended with {cause}.{hint}")


def _end(process: subprocess.Popen[bytes], channel: Channel) -> None:
    process.kill()  # it holds nothing worth saving
    process.wait()
    channel.close()
