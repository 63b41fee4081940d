"""The thread that owns the device."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

from vlm.core.errors import VlmError, summary
from vlm.core.events import EngineFacts, EngineStats, Finished
from vlm.engine.engine import Engine
from vlm.models.processor import PreparedRequest
from vlm.runners.replica import Owner

logger = logging.getLogger(__name__)


class EngineThread:
    def __init__(
        self, build: Callable[[], Engine], owner: Owner, between_steps: Callable[[], None] = lambda: None
    ) -> None:
        """`build` runs on the new thread: a second thread that computes would bring a second OpenMP pool."""
        self._owner, self._between_steps = owner, between_steps
        self._inbox: SimpleQueue[Callable[[Engine], None]] = SimpleQueue()
        self._engine: Engine | None = None
        self._last_stats, self._is_closing = EngineStats(), False
        self.ready: Future[EngineFacts] = Future()
        self._thread = threading.Thread(target=self._run, args=(build,), name="vlm-engine", daemon=True)
        self._thread.start()

    def add(self, request: PreparedRequest) -> None:
        self._inbox.put(lambda engine: engine.add(request, partial(self._owner.hear, request.id)))

    def abort(self, request_id: str) -> None:
        self._inbox.put(lambda engine: engine.end(request_id, Finished(aborted=True)))

    def reset_prefix_cache(self) -> None:
        self._inbox.put(lambda engine: engine.scheduler.pool.forget_prefixes())

    def stats(self) -> EngineStats:
        return engine.stats() if (engine := self._engine) else self._last_stats

    def close(self) -> None:
        self._is_closing = True
        self._inbox.put(lambda _: None)
        if threading.current_thread() is not self._thread:  # the garbage collector may call this from anywhere
            self._thread.join()

    def _run(self, build: Callable[[], Engine]) -> None:
        try:
            self._engine = build()
            self._owner.joined(self, self._engine.facts)
            self.ready.set_result(self._engine.facts)
            self._loop(self._engine)
        except BaseException as error:
            if self.ready.done():
                logger.exception("The engine stopped.")
                self._owner.lost(self, VlmError(f"The engine stopped: {summary(error)}."), comes_back=False)
            else:
                self.ready.set_exception(error)
        self._last_stats, self._engine = self.stats().counters(), None

    def _loop(self, engine: Engine) -> None:
        while not self._is_closing:
            if not engine.has_work:
                self._inbox.get()(engine)
            for _ in range(self._inbox.qsize()):
                self._inbox.get()(engine)
            self._between_steps()
            if engine.has_work:
                engine.step()
                self._between_steps()
