"""The thread that owns the device, and the threads that prepare requests ahead of it."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from vlm.configs.settings import MIB
from vlm.core.errors import VlmError, summary
from vlm.core.events import EngineStats, Event, Finished, Listener
from vlm.core.requests import Request
from vlm.devices.host import trim_heap
from vlm.engine.engine import Engine
from vlm.models.processor import PreparedRequest, Processor

logger = logging.getLogger(__name__)

_WAITING_PIXELS = 64 * MIB  # a long queue stays as files, not as pixels


class EngineThread:
    def __init__(self, build: Callable[[], Engine], processor: Processor, preparers: int) -> None:
        self._processor, self._preparers = processor, preparers
        self._pool = ThreadPoolExecutor(preparers, thread_name_prefix="vlm-prepare")
        self._inbox: SimpleQueue[Callable[[Engine], None]] = SimpleQueue()
        self._backlog: OrderedDict[str, Request] = OrderedDict()
        self._preparing: dict[str, Request] = {}
        self._engine: Engine | None = None
        self._last_stats = EngineStats()
        # Every unfinished request, so that each gets its Finished whatever becomes of the thread.
        self._listeners: dict[str, Listener] = {}
        self._ending: Finished | None = None
        self._lock = threading.Lock()
        self.ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(build,), name="vlm-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, listener: Listener) -> None:
        with self._lock:
            if self._ending:
                raise self._ending.error or VlmError("The engine has been shut down.")
            if request.id in self._listeners:
                raise VlmError(f"A request with the id '{request.id}' is running already.")
            self._listeners[request.id] = listener
        self._inbox.put(lambda _: self._backlog.update({request.id: request}))

    def abort(self, request_id: str) -> None:
        self._inbox.put(partial(self._abort, request_id))

    def call_soon(self, action: Callable[[Engine], None]) -> None:
        self._inbox.put(action)

    def failure(self) -> VlmError | None:
        return self._ending.error if self._ending else None

    def stats(self) -> EngineStats:
        if (engine := self._engine) is None:
            return self._last_stats
        stats = engine.stats()
        stats.waiting += len(self._backlog) + len(self._preparing)
        return stats

    def close(self) -> None:
        with self._lock:
            self._ending = self._ending or Finished(aborted=True)
        self._inbox.put(lambda _: None)
        if threading.current_thread() is not self._thread:  # the garbage collector may call this from anywhere
            self._thread.join()

    def _run(self, build: Callable[[], Engine]) -> None:
        try:
            self._engine = build()
            self.ready.set_result(None)
            self._loop(self._engine)
        except BaseException as error:
            if self.ready.done():
                logger.exception("The engine stopped.")
            with self._lock:
                self._ending = Finished(VlmError(f"The engine stopped: {summary(error)}."))
            if not self.ready.done():
                self.ready.set_exception(error)
        self._last_stats, self._engine = self.stats(), None
        self._pool.shutdown(wait=False, cancel_futures=True)
        for request_id in list(self._listeners):
            self._tell(request_id, self._ending or Finished(aborted=True))

    def _loop(self, engine: Engine) -> None:
        while not self._ending:
            if not engine.has_work:
                self._inbox.get()(engine)
            for _ in range(self._inbox.qsize()):
                self._inbox.get()(engine)
            self._prepare_ahead(engine)
            if engine.has_work:
                engine.step()
                self._prepare_ahead(engine)

    def _prepare_ahead(self, engine: Engine) -> None:
        waiting = engine.scheduler.waiting
        while self._backlog and len(waiting) + len(self._preparing) < engine.scheduler.limits.sequences:
            request = next(iter(self._backlog.values()))
            if request.prompt.images:
                busy = sum(bool(other.prompt.images) for other in self._preparing.values())
                units = {placed.unit for sequence in waiting for placed in sequence.prompt.units}
                if busy >= 2 * self._preparers or sum(unit.pixels.nbytes for unit in units) > _WAITING_PIXELS:
                    return
            self._preparing[request.id] = self._backlog.pop(request.id)
            self._pool.submit(self._prepare, request).add_done_callback(partial(self._hand_over, request))

    def _prepare(self, request: Request) -> PreparedRequest:
        prepared = self._processor.prepare(request)
        if sum(placed.unit.pixels.nbytes for placed in prepared.prompt.units) > MIB:
            trim_heap()
        return prepared

    def _hand_over(self, request: Request, result: Future[PreparedRequest]) -> None:
        self._inbox.put(partial(self._admit, request, result))

    def _admit(self, request: Request, result: Future[PreparedRequest], engine: Engine) -> None:
        if self._preparing.get(request.id) is not request:
            return  # aborted meanwhile
        del self._preparing[request.id]
        if (error := result.exception()) is None:
            engine.add(result.result(), partial(self._tell, request.id))
        elif isinstance(error, VlmError):
            self._tell(request.id, Finished(error.with_traceback(None)))
        else:
            logger.debug("A request could not be prepared.", exc_info=error)
            self._tell(request.id, Finished(VlmError(f"The request could not be prepared: {summary(error)}.")))

    def _abort(self, request_id: str, engine: Engine) -> None:
        if self._backlog.pop(request_id, None) or self._preparing.pop(request_id, None):
            self._tell(request_id, Finished(aborted=True))
        else:
            engine.end(request_id, Finished(aborted=True))

    def _tell(self, request_id: str, event: Event) -> None:
        listener = self._listeners.pop(request_id) if isinstance(event, Finished) else self._listeners[request_id]
        try:
            listener(event)
        except Exception:
            logger.exception("A listener failed, so its request is aborted.")
            self.abort(request_id)
