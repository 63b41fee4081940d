"""A worker's entry point. It never imports the user's script, and it watches its parent before it imports torch."""

import json
import os
import socket
import sys
import threading
import time

from vlm.launch.workers.channel import Channel
from vlm.launch.workers.shared_memory import Segment


def _exit_with(parent: int) -> None:
    # The socket closing would not do: a child that the parent has forked holds it open.
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main(parent: int, connection: int, incoming: int | None, outgoing: int | None, links: list[int]) -> None:
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    channel = Channel(
        socket.socket(fileno=connection),
        None if outgoing is None else Segment(outgoing, "output_shm_size"),
        None if incoming is None else Segment(incoming, "input_shm_size"),
    )
    from vlm.devices.npu.device import import_torch_npu

    import_torch_npu()
    from vlm.launch.workers.worker import work

    work(channel, links)
    os._exit(1)


main(**json.loads(sys.argv[1]))
