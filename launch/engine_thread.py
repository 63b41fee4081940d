"""A replica on a thread of this process."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from vlm.core.errors import VlmError, summary
from vlm.core.events import EngineFacts, EngineStats
from vlm.engine.engine import Engine
from vlm.engine.output import StepOutput
from vlm.launch.messages import Abort, Add, Lost, Order, Ready, Report, ResetPrefixCache
from vlm.launch.replica import OnReport
from vlm.launch.watchdog import Watchdog

logger = logging.getLogger(__name__)

BuildEngine = Callable[[Callable[[StepOutput], None]], Engine]  # takes the engine's `on_output`


@dataclass
class _Life:
    """One thread, and its engine."""

    inbox: SimpleQueue[Order | None] = field(default_factory=SimpleQueue)
    over: threading.Event = field(default_factory=threading.Event)
    thread_id: int | None = None
    engine: Engine | None = None
    watchdog: Watchdog | None = None

    def progress(self) -> object:
        if not (engine := self.engine) or not (engine.has_work or self.inbox.qsize()):
            return None
        stats = engine.stats()
        return stats.steps, stats.encoded_units, stats.operations


class EngineThread:
    """Runs an engine's steps on a thread that owns the device, and takes orders between them."""

    def __init__(self, build: BuildEngine, on_report: OnReport, stall_timeout: float, restarts: bool) -> None:
        """`build` runs on the new thread: a second thread that computes would bring a second OpenMP pool.

        With `restarts`, a thread that hangs is left behind for a new one. Otherwise a supervisor ends this process.
        """
        self._build, self._on_report, self._stall_timeout, self._restarts = build, on_report, stall_timeout, restarts
        self._earlier, self._is_closing = EngineStats(), False
        self.ready: Future[EngineFacts] = Future()
        self._start()

    @property
    def is_responsive(self) -> bool:
        return bool(self._life.watchdog and not self._life.watchdog.is_doubtful)

    def send(self, order: Order) -> None:
        self._life.inbox.put(order)

    def stats(self) -> EngineStats:
        return self._earlier + engine.stats() if (engine := self._life.engine) else self._earlier

    def close(self) -> None:
        self._is_closing, life = True, self._life
        life.inbox.put(None)
        if threading.get_ident() != life.thread_id:  # the garbage collector may call this from anywhere
            life.over.wait()

    def _start(self) -> None:
        self._life = life = _Life()
        threading.Thread(target=self._run, args=(life,), name="vlm-engine", daemon=True).start()

    def _run(self, life: _Life) -> None:
        life.thread_id = threading.get_ident()
        try:
            life.engine = engine = self._build(partial(self._report, life))
            computes_here = engine.facts.device.startswith("cpu")
            life.watchdog = Watchdog(self._stall_timeout, life.progress, computes_here, partial(self._on_stall, life))
            self._report(life, Ready(engine.facts, self.stats()))
            if not self.ready.done():
                self.ready.set_result(engine.facts)
            self._loop(life, engine)
            del engine
        except BaseException as error:
            if self.ready.done():
                logger.exception("The engine stopped.")
                self._report(life, Lost(VlmError(f"The engine stopped: {summary(error)}.")))
            else:
                self.ready.set_exception(error)
        if life.watchdog:
            life.watchdog.stop()
        self._end(life)
        life.engine = life.watchdog = None

    def _report(self, life: _Life, report: Report) -> None:
        if not life.over.is_set():
            self._on_report(self, report)

    def _end(self, life: _Life) -> None:
        if not life.over.is_set():
            self._earlier, life.engine = self.stats().counters(), None
            life.over.set()

    def _on_stall(self, life: _Life) -> None:
        error = VlmError(f"The engine has made no progress for {self._stall_timeout:g} s (stall_timeout).")
        self._end(life)
        if comes_back := self._restarts and not self._is_closing:
            logger.warning("%s Restarting it.", error)
            self._earlier.restarts += 1
        self._on_report(self, Lost(error, comes_back))
        if comes_back:
            self._start()

    def _loop(self, life: _Life, engine: Engine) -> None:
        while not (self._is_closing or life.over.is_set()):
            if count := max(life.inbox.qsize(), int(not engine.has_work)):
                for _ in range(count):
                    _handle(engine, life.inbox.get())
                engine.report()
            if engine.has_work:
                engine.step()


def _handle(engine: Engine, order: Order | None) -> None:
    match order:
        case Add(requests):
            for request in requests:
                engine.add(request)
        case Abort(sequence_ids):
            engine.abort(sequence_ids)
        case ResetPrefixCache():
            engine.scheduler.cache.forget_prefixes()
