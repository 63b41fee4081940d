"""The driver's link to a replica in a Ray actor."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError, summary
from vlm.devices.spec import CLUSTER_RESOURCES
from vlm.launch.cluster.actor import Actor
from vlm.launch.cluster.nodes import Share
from vlm.launch.messages import Lost, Order, Ready, Report, Waiting

_PATIENCE_SECONDS = 300  # for a node with room, before the requests stop counting on this replica
_SILENCE_SECONDS = 120  # a poll returns every second


class RayLink:
    """Starts an actor on the share's node, or on any with room, and polls it for reports."""

    def __init__(self, settings: Settings, share: Share) -> None:
        self._settings, self._name = settings, f"The replica meant for the Ray node {share.node.name}"
        self._interrupted = threading.Event()
        resources = {"CPU": 0, CLUSTER_RESOURCES[share.kind]: share.amount}
        options = ray.remote(Actor).options(
            num_cpus=resources.pop("CPU"),
            num_gpus=resources.pop("GPU", 0),
            resources=resources,
            max_concurrency=2,  # one call polls while another gives orders
            scheduling_strategy=NodeAffinitySchedulingStrategy(share.node.id, soft=True, _spill_on_unavailable=True),
        )
        self._actor = options.remote()

    def send(self, orders: Sequence[Order]) -> None:
        # One call at a time, since Ray keeps no order among an actor's concurrent calls.
        self._is_done(call := self._actor.handle.remote(orders), math.inf)
        ray.get(call)

    def reports(self) -> Iterator[Report]:
        was_ready = False
        try:
            if not self._is_done(started := self._actor.start.remote(self._settings), _PATIENCE_SECONDS):
                yield Waiting(VlmError(f"No Ray node has had room for a replica in {_PATIENCE_SECONDS} s."))
                self._is_done(started, math.inf)
            ray.get(started)
            while self._is_done(poll := self._actor.poll.remote(), _SILENCE_SECONDS if was_ready else math.inf):
                for report in ray.get(poll):
                    if isinstance(report, Lost):
                        raise type(report.error)(f"{self._name} failed. {report.error}")
                    was_ready |= isinstance(report, Ready)
                    yield report
        except ray.exceptions.RayError as error:
            if was_ready and isinstance(error, ray.exceptions.RayActorError):
                raise VlmError(f"{self._name} was lost.") from None
            raise VlmError(f"{self._name} failed: {summary(error)}. Does it have this version of vlm?") from None
        raise VlmError(f"{self._name} has not answered for {_SILENCE_SECONDS} s.")

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        with suppress(Exception):  # the cluster may be gone
            ray.kill(self._actor)

    def _is_done(self, call: Any, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._interrupted.is_set():
            if ray.wait([call], timeout=0.2)[0]:
                return True
            if time.monotonic() > deadline:
                return False
        raise VlmError(f"{self._name} was lost.")
