"""The driver's side of replicas on a Ray cluster. One whose node is lost starts again wherever there is room."""

import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError, summary
from vlm.core.events import EngineFacts, EngineStats
from vlm.devices.select import KINDS
from vlm.devices.spec import CLUSTER_RESOURCES
from vlm.models.files import ModelFiles
from vlm.models.processor import PreparedRequest, Processor
from vlm.runners.cluster.actor import Actor
from vlm.runners.cluster.nodes import Share, free_nodes, share_out
from vlm.runners.placement import Placement, Seat
from vlm.runners.replica import Owner, Replica

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 300  # for a node with room, before the requests stop counting on this replica
_SILENCE_SECONDS = 120  # a poll returns every second
_MOST_FAILED_STARTS = 3


def _on_any_node(name: str | None) -> str | None:
    return str(Path(name).expanduser().absolute()) if name and Path(name).expanduser().is_dir() else name


class OnRay(Placement):
    in_process = False

    def __init__(self, settings: Settings, kind: str) -> None:
        self.settings, self._kind = settings.for_device(kind), kind
        self._shares: list[Share] = []

    def plan(self, files: ModelFiles) -> list[Seat]:
        # Every node must load the very commit whose tokenizer the driver has.
        self._revision = None if Path(self.settings.model).expanduser().is_dir() else files.folder.name
        self._shares, self._said = self._shares or share_out(free_nodes(), self._kind, self.settings), set[str]()
        sequences = self.settings.max_seqs_per_batch or KINDS[self._kind].limits.sequences
        return [Seat(f"{self._kind} of {share.node.name}", sequences) for share in self._shares]

    def start(self, index: int, processor: Processor, owner: Owner) -> Replica:
        share, given = self._shares[index], self.settings
        ranks = given.tensor_parallel_size or 1
        settings = replace(
            given,
            model=_on_any_node(given.model) or "",
            tokenizer=_on_any_node(given.tokenizer),
            revision=self._revision,
            chat_template=None,
            ray_address=None,
            devices=self._kind,
            cpu_fallback=self._kind == "cpu",
            dp_size=1,
            tensor_parallel_size=ranks,
            threads=share.amount // ranks if self._kind == "cpu" else given.threads,
        )
        return _RayReplica(settings, share, owner, self._said)

    def release(self) -> None:
        """The actors have ended, and their memory with them."""


class _RayReplica:
    def __init__(self, settings: Settings, share: Share, owner: Owner, said: set[str]) -> None:
        self._settings, self._share, self._owner, self._said = settings, share, owner, said
        self._earlier, self._stats = EngineStats(), EngineStats()
        self._orders: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        self._is_closing = False
        self.ready: Future[EngineFacts] = Future()
        self._thread = threading.Thread(target=self._supervise, name="vlm-supervise", daemon=True)
        self._thread.start()

    def add(self, request: PreparedRequest) -> None:
        self._orders.put(("add", replace(request, grammar=None)))

    def abort(self, request_id: str) -> None:
        self._orders.put(("abort", request_id))

    def reset_prefix_cache(self) -> None:
        self._orders.put(("reset_prefix_cache",))

    def stats(self) -> EngineStats:
        return self._earlier + self._stats

    def close(self) -> None:
        self._is_closing = True
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _supervise(self) -> None:
        failed_starts = 0
        while True:
            actor, failed_starts = None, failed_starts + 1
            try:
                actor = self._new_actor()
                self._start(actor)
                failed_starts = 0
                self._listen(actor)
            except Exception as problem:
                logger.debug("A replica failed.", exc_info=True)
                error = self._explain(problem)
            with suppress(Exception):
                ray.kill(actor)
            self._orders.put(None)
            self._earlier, self._stats = self.stats().counters(), EngineStats()
            if not self.ready.done():
                self.ready.set_exception(error)
                return
            if self._is_closing:
                return
            comes_back = failed_starts < _MOST_FAILED_STARTS
            logger.warning("%s %s", error, "It restarts when a node has room." if comes_back else "Giving up on it.")
            self._owner.lost(self, error, comes_back)
            if not comes_back:
                return
            self._earlier.restarts += 1

    def _explain(self, problem: Exception) -> VlmError:
        where = f"The replica meant for the Ray node {self._share.node.name}"
        if isinstance(problem, VlmError):
            return type(problem)(f"{where} failed. {problem}")
        if isinstance(problem, ray.exceptions.RayActorError) and self.ready.done():
            return VlmError(f"{where} was lost.")
        return VlmError(f"{where} failed: {summary(problem)}. Does it have this version of vlm?")

    def _new_actor(self) -> Any:
        resources = {"CPU": 0, CLUSTER_RESOURCES[self._share.kind]: self._share.amount}
        return (
            ray.remote(Actor)
            .options(
                num_cpus=resources.pop("CPU"),
                num_gpus=resources.pop("GPU", 0),
                resources=resources,
                max_concurrency=2,  # one call polls while another gives orders
                scheduling_strategy=NodeAffinitySchedulingStrategy(
                    self._share.node.id, soft=True, _spill_on_unavailable=True
                ),
            )
            .remote()
        )

    def _start(self, actor: Any) -> None:
        placed = actor.exists.remote()
        if not self._is_done(placed, _PATIENCE_SECONDS):
            no_room = VlmError(f"No Ray node has had room for a replica in {_PATIENCE_SECONDS} s.")
            if not self.ready.done():
                raise no_room
            self._owner.lost(self, no_room, comes_back=False)  # yet it is welcome if the others last until then
        loading = actor.start.remote(self._settings)
        self._is_done(loading, float("inf"))
        if isinstance(facts := ray.get(loading), VlmError):
            raise facts
        self._orders = SimpleQueue()
        threading.Thread(target=_send_all, args=(actor, self._orders), name="vlm-send", daemon=True).start()
        self._owner.joined(self, facts)
        if not self.ready.done():
            self.ready.set_result(facts)

    def _listen(self, actor: Any) -> None:
        while self._is_done(poll := actor.poll.remote(), _SILENCE_SECONDS):
            news, self._stats = ray.get(poll)
            for message in news:
                match message:
                    case ("event", request_id, event):
                        self._owner.hear(request_id, event)
                    case ("log", text) if text not in self._said:
                        self._said.add(text)
                        logger.warning("%s", text)
                    case ("failed", error):
                        raise error
        raise VlmError(f"It has not answered for {_SILENCE_SECONDS} s.")

    def _is_done(self, call: Any, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._is_closing:
            if ray.wait([call], timeout=0.2)[0]:
                return True
            if time.monotonic() > deadline:
                return False
        raise VlmError("It was closed.")


def _send_all(actor: Any, orders: SimpleQueue[tuple[Any, ...] | None]) -> None:
    """One call at a time, since Ray keeps no order among an actor's concurrent calls."""
    try:
        while None not in (batch := [orders.get(), *(orders.get() for _ in range(orders.qsize()))]):
            ray.get(actor.obey.remote(batch))
            del batch
    except Exception:
        with suppress(Exception):
            ray.kill(actor)  # orders are lost, so their requests must move
