"""One model split over several processes. Rank 0 runs the engine, and the others run their share of each layer."""

import os
import socket
import sys
from collections.abc import Sequence
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from vlm.core.errors import summary
from vlm.core.plan import Span
from vlm.devices.step import LayerStack, Reduce, StepInputs

_LOOPBACK = "127.0.0.1"
_PATIENCE = timedelta(hours=1)  # ranks load at their own pace. A dead one is noticed by whoever started it


class RanksOutOfStep(BaseException):
    """A failure that left other ranks waiting in a collective. It is no Exception, or the engine would retry."""


class Ranks:
    """A model that is not split."""

    rank, size = 0, 1
    reduce: Reduce | None = None

    def lowest(self, value: int) -> int:
        return value

    def lead(self, stack: LayerStack) -> LayerStack:
        return stack


class SplitRanks(Ranks):
    """One process's place among the ranks of a split model, and its links to the others."""

    def __init__(self, rank: int, size: int, links: Sequence[Connection], backend: str, device: torch.device) -> None:
        """Rank 0 has a link to each other rank, and they have one to it."""
        self.rank, self.size, self._links, self._device = rank, size, links, device
        self.reduce = distributed.all_reduce
        # Left alone, the store and the collectives would listen on the network.
        for library in ("GLOO", "NCCL", "HCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        if rank == 0:
            listener = socket.create_server((_LOOPBACK, 0))
            port = listener.getsockname()[1]
            for link in links:
                link.send(port)
            store = TCPStore(_LOOPBACK, port, size, True, _PATIENCE, master_listen_fd=listener.detach())
        else:
            store = TCPStore(_LOOPBACK, links[0].recv(), size, False, _PATIENCE)
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)

    def lowest(self, value: int) -> int:
        polled = torch.tensor([value], dtype=torch.int32).to(self._device)
        distributed.all_reduce(polled, distributed.ReduceOp.MIN)
        return int(polled)

    def lead(self, stack: LayerStack) -> LayerStack:
        return _Leader(stack, self._links)

    @torch.inference_mode()
    def follow(self, stack: LayerStack) -> NoReturn:
        while True:
            shape, dtype, shapes, spans = self._links[0].recv()
            _run(stack, torch.empty(shape, dtype=dtype, device=self._device), shapes, spans)


class _Leader(LayerStack):
    """Rank 0's layers. It hands each step to the other ranks first."""

    def __init__(self, stack: LayerStack, links: Sequence[Connection]) -> None:
        self._stack, self._links = stack, links

    def __call__(self, inputs: StepInputs, spans: Sequence[Span]) -> Tensor:
        packed = torch.cat([rows.flatten(1) for rows in inputs.given().values()], dim=1)
        shapes = {name: rows.shape for name, rows in inputs.given().items()}
        try:
            for link in self._links:
                link.send((packed.shape, packed.dtype, shapes, spans))
            return _run(self._stack, packed, shapes, spans)
        except Exception as error:
            raise RanksOutOfStep(summary(error)) from error


def _run(stack: LayerStack, packed: Tensor, shapes: dict[str, torch.Size], spans: Sequence[Span]) -> Tensor:
    distributed.broadcast(packed, src=0)
    parts = zip(shapes.items(), packed.split([shape[1:].numel() for shape in shapes.values()], dim=1), strict=True)
    return stack(StepInputs(**{name: rows.contiguous().view(shape) for (name, shape), rows in parts}), spans)
