"""Prepares requests just ahead of the replicas, hands them out, and moves them if a replica dies."""

import logging
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from dataclasses import dataclass, field

from msgspec import structs

from vlm.configs.settings import MIB
from vlm.core.errors import VlmError, summary
from vlm.core.events import Accepted, EngineFacts, Event, Finished, Listener, Prefilled
from vlm.core.notices import warn_once
from vlm.core.requests import Request
from vlm.devices.host import trim_heap
from vlm.engine.output import StepOutput
from vlm.engine.request import PreparedRequest
from vlm.frontend.answer import Answer
from vlm.frontend.exchange import Exchange
from vlm.frontend.processor import Processor
from vlm.frontend.routing import Router
from vlm.launch.messages import Abort, Add, Lost, Ready, Report
from vlm.launch.replica import Replica

logger = logging.getLogger(__name__)

_PIXELS_PER_PLACE = 2 * MIB  # of the window. The rest of a long queue stays as files
_FEWEST_PIXELS = 64 * MIB
_MOST_DEATHS = 3  # a request that outlives this many replicas is probably what kills them


@dataclass(eq=False)
class _Entry:
    request: Request
    listener: Listener
    context: Context = field(default_factory=copy_context)  # the caller's, for its warnings
    telling: threading.RLock = field(default_factory=threading.RLock)  # keeps Accepted from following Finished
    exchange: Exchange | None = None
    pixel_bytes: int = 0
    replica: Replica | None = None
    load: int = 0
    deaths: int = 0
    ending: Finished | None = None  # set once it has failed or been aborted, while the engine lets go of it


class Dispatcher:
    """Follows each request from submission to its Finished. Listeners are never called under the lock."""

    def __init__(self, processor: Processor, preparers: int, window: int, shares_cores: bool) -> None:
        """`window` is how many requests may be between the backlog and their first token.

        With `shares_cores`, the engines compute on this machine's CPU, and so need its memory more than fast feeding.
        """
        self._trims_heap = shares_cores
        self._processor, self._preparers, self._window = processor, preparers, window
        self._pool = ThreadPoolExecutor(preparers, thread_name_prefix="vlm-prepare")
        self._lock = threading.RLock()
        self._entries: dict[str, _Entry] = {}
        self._sequences: dict[int, tuple[_Entry, Exchange, Answer]] = {}  # those that a replica has
        self._backlog: OrderedDict[_Entry, None] = OrderedDict()
        self._ahead: set[_Entry] = set()
        self._unplaced = self._images_preparing = self._pixel_bytes = 0
        self._router: Router[Replica] = Router()
        self._devices: dict[Replica, str] = {}
        self._restarting: set[Replica] = set()
        self._ending: Finished | None = None

    def failure(self) -> VlmError | None:
        return self._ending.error if self._ending else None

    def waiting(self) -> int:
        """Counts the requests that no replica has yet."""
        return self._unplaced

    def submit(self, request: Request, listener: Listener) -> None:
        with self._lock:
            if self._ending:
                raise self._ending.error or VlmError("The engine has been shut down.")
            if request.id in self._entries:
                raise VlmError(f"A request with the id '{request.id}' is running already.")
            entry = self._entries[request.id] = _Entry(request, listener)
            self._backlog[entry] = None
            self._unplaced += 1
            self._prepare_ahead()

    def abort(self, request_id: str) -> None:
        if entry := self._entries.get(request_id):
            self._stop(entry, Finished(aborted=True))

    def end(self, ending: Finished) -> None:
        """Ends every request, once no replica will report any more."""
        with self._lock:
            self._ending = self._ending or ending
            entries = list(self._entries.values())
        self._pool.shutdown(wait=False, cancel_futures=True)
        for entry in entries:
            self._finish(entry, ending)

    def on_report(self, replica: Replica, report: Report) -> None:
        match report:
            case StepOutput():
                self._on_output(replica, report)
            case Ready(facts):
                self._on_ready(replica, facts)
            case Lost(error, comes_back):
                self._on_lost(replica, error, comes_back)

    def _on_output(self, replica: Replica, output: StepOutput) -> None:
        sequences, stopped = self._sequences, []
        for sequence_id, event in output.events:
            if (known := sequences.get(sequence_id)) and (passed := known[1].passed_on(sequence_id, event, output)):
                if isinstance(passed, Prefilled):
                    passed = structs.replace(passed, device=self._devices[replica])
                    with self._lock:
                        self._leave_window(known[0])
                self._tell(known[0], passed)
        for sequence_id, warning in output.warnings.items():
            if known := sequences.get(sequence_id):
                known[0].context.copy().run(warn_once, warning)
        for sequence_id, token_id in zip(output.ids, output.token_ids, strict=True):
            if (known := sequences.get(sequence_id)) and not known[2].is_over:
                entry, exchange, answer = known
                token = answer.add(sequence_id, token_id, output)
                if exchange.search:
                    exchange.search.add(answer.request.forced, token)
                else:
                    self._tell(entry, token)
                if answer.is_over and sequence_id not in output.finish_reasons:
                    stopped.append(sequence_id)
        if stopped:  # at a stop string or in a loop, which the engine does not know of
            replica.send(Abort(stopped))
        for sequence_id in (*output.finish_reasons, *output.ended):
            self._on_sequence_end(replica, sequence_id, output)

    def _on_sequence_end(self, replica: Replica, sequence_id: int, output: StepOutput) -> None:
        if (known := self._sequences.get(sequence_id)) is None:
            return
        entry, exchange, answer = known
        if (error := output.ended.get(sequence_id)) and not answer.is_over:
            self._stop(entry, Finished(error))
        with self._lock:
            del self._sequences[sequence_id], exchange.running[sequence_id]
            others_run = bool(output.stats and output.stats.running > len(exchange.running))
            if not entry.ending and (parts := exchange.next_parts(others_run)):
                self._send(entry, exchange, replica, parts)
        if not exchange.running:
            *tokens, ending = [entry.ending] if entry.ending else exchange.last_events()
            for token in tokens:
                self._tell(entry, token)
            self._finish(entry, ending)

    def _on_ready(self, replica: Replica, facts: EngineFacts) -> None:
        with self._lock:
            self._restarting.discard(replica)
            self._devices[replica] = facts.device
            self._router.add(replica, facts.relative_speed)
            self._place_stranded()

    def _on_lost(self, replica: Replica, error: VlmError, comes_back: bool) -> None:
        with self._lock:
            self._router.remove(replica)
            (self._restarting.add if comes_back else self._restarting.discard)(replica)
            is_hopeless = not self._router and not self._restarting
            self._sequences = {key: known for key, known in self._sequences.items() if known[0].replica is not replica}
            stranded = [entry for entry in self._entries.values() if entry.replica is replica]
            for entry in stranded:
                entry.replica, entry.deaths = None, entry.deaths + 1
                self._unplaced += 1
                if entry.exchange and entry.exchange.is_answered:
                    entry.ending = Finished()
                elif entry.deaths >= _MOST_DEATHS:
                    entry.ending = entry.ending or Finished(error)
            over = [(entry, entry.ending) for entry in stranded if entry.ending]
            self._place_stranded()
        for entry, ending in over:
            self._finish(entry, ending)
        if is_hopeless:
            self.end(Finished(error))

    def _prepare_ahead(self) -> None:
        most_pixels = max(_FEWEST_PIXELS, self._window * _PIXELS_PER_PLACE)
        while self._backlog and len(self._ahead) < self._window and not self._ending:
            entry = next(iter(self._backlog))
            has_images = bool(entry.request.prompt.media)
            if has_images and (self._images_preparing >= 2 * self._preparers or self._pixel_bytes > most_pixels):
                return
            del self._backlog[entry]
            self._ahead.add(entry)
            self._images_preparing += has_images
            self._pool.submit(entry.context.run, self._prepare, entry)

    def _prepare(self, entry: _Entry) -> None:
        exchange, pixel_bytes = None, 0
        try:
            exchange = self._processor.prepare(entry.request)
            prompt = exchange.request.prompt
            if (pixel_bytes := sum(placed.input.nbytes for placed in prompt.encoder_inputs)) > MIB and self._trims_heap:
                trim_heap()
            with entry.telling:
                if entry in self._ahead:
                    self._tell(entry, Accepted(prompt.text, prompt.token_ids, exchange.request.sampling.n, prompt.view))
        except VlmError as error:
            self._finish(entry, Finished(error.with_traceback(None)))
        except Exception as error:
            logger.debug("A request could not be prepared.", exc_info=error)
            self._finish(entry, Finished(VlmError(f"The request could not be prepared: {summary(error)}.")))
        with self._lock:
            self._images_preparing -= bool(entry.request.prompt.media)
            if entry in self._ahead:
                entry.exchange, entry.pixel_bytes = exchange, pixel_bytes
                self._pixel_bytes += pixel_bytes
                self._place(entry)
            self._prepare_ahead()

    def _place(self, entry: _Entry) -> None:
        if (exchange := entry.exchange) and self._router and not entry.replica and not entry.ending:
            prompt, sampling = exchange.request.prompt, exchange.request.sampling
            entry.replica, entry.load = self._router.assign(prompt, sampling.max_tokens, sampling.n)
            self._unplaced -= 1
            self._send(entry, exchange, entry.replica, exchange.start())

    def _send(self, entry: _Entry, exchange: Exchange, replica: Replica, requests: list[PreparedRequest]) -> None:
        self._sequences.update({key: (entry, exchange, answer) for key, answer in exchange.running.items()})
        replica.send(Add(requests))

    def _place_stranded(self) -> None:
        for entry in self._entries.values():
            self._place(entry)

    def _leave_window(self, entry: _Entry) -> None:
        if entry in self._ahead:
            self._ahead.remove(entry)
            self._pixel_bytes -= entry.pixel_bytes
        self._prepare_ahead()

    def _stop(self, entry: _Entry, ending: Finished) -> None:
        """Ends a request early. If a replica has it, the caller hears so once that has freed its memory."""
        with self._lock:
            entry.ending = entry.ending or ending
            if entry.replica and entry.exchange:
                entry.replica.send(Abort(list(entry.exchange.running)))
                return
        self._finish(entry, ending)

    def _finish(self, entry: _Entry, ending: Event) -> None:
        with self._lock:
            if self._entries.get(entry.request.id) is not entry:
                return
            del self._entries[entry.request.id]
            self._backlog.pop(entry, None)
            if entry.replica:
                self._router.release(entry.replica, entry.load)
            else:
                self._unplaced -= 1
            self._leave_window(entry)
        with entry.telling:
            self._tell(entry, ending)

    def _tell(self, entry: _Entry, event: Event) -> None:
        try:
            entry.listener(event)
        except Exception:
            logger.exception("A listener failed, so its request is aborted.")
            self.abort(entry.request.id)
