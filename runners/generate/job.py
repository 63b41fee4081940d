"""Runs a stream of rows through an engine. Rows are read ahead on threads; this thread alone writes."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, VlmError
from vlm.core.events import Event, Finished, Token
from vlm.core.outputs import RequestOutput, part_thinking, record, require_json, result_row
from vlm.core.requests import Request
from vlm.core.sampling import resolve_sampling, with_probabilities
from vlm.devices.host import trim_heap
from vlm.frontend.client import JobClient
from vlm.inputs.rows import Row
from vlm.runners.generate.batch_lines import BatchCall, batch_row
from vlm.runners.generate.drive import advance
from vlm.runners.generate.files import Destinations
from vlm.runners.generate.ledger import Ledger
from vlm.runners.generate.limits import endings
from vlm.runners.generate.notes import Result
from vlm.runners.generate.progress import JobProgress
from vlm.runners.generate.sidecars import Sidecars
from vlm.runners.generate.tasks import Task, TaskReader

if TYPE_CHECKING:
    from vlm.runners.generate.batch_calls import BatchCaller

logger = logging.getLogger(__name__)

_LONG_JOB_SECONDS = 60
_READERS, _FIRST_WINDOW, _TICK_SECONDS = 8, 32, 0.25
_MOST_ERRORS_SHOWN = 50
_ROWS_BETWEEN_TRIMS = 512  # small cache entries between freed images keep glibc from shrinking its heap


class Sink(Protocol):
    """Takes a job's rows as they finish, in any order."""

    def add(self, row_id: str, row: Result | None, is_first: bool) -> None:
        """Takes a row's result, new or from before. `is_first` says that the row never had one, even a failure."""


class Job:
    """Runs the rows that are not done yet, and stores each result as it arrives."""

    def __init__(
        self,
        reader: TaskReader,
        connect: Callable[[], JobClient],
        settings: Settings,
        ledger: Ledger,
        destinations: Destinations,
        output: Sink | Callable[[Result], None] | None,
        check_model: Callable[[], None],
    ) -> None:
        """`output` is a file, or takes the rows in input order. With None, rows are only checked.

        `check_model` is called once the model is loaded, since only then are all of its files sure to be here.
        """
        self._reader, self._connect, self._settings = reader, connect, settings
        self._ledger, self._output, self._check_model = ledger, output, check_model
        self._sidecars = Sidecars(destinations, ledger)
        self._client: JobClient | None = None  # a job with nothing left to do never loads the model
        self._caller: BatchCaller | None = None
        self._tokens = self._finished = 0
        self._hint_due = time.monotonic() + _LONG_JOB_SECONDS
        self.counts: Counter[str] = Counter()
        self._chores: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._window = threading.Semaphore(_FIRST_WINDOW)  # rows between the input and the output
        self._total: int | None = None
        self._arrived: dict[int, Task] = {}
        self._held: dict[int, Result | None] = {}
        self._next_to_start = self._next_to_print = 0
        self._is_stopping, self._steppers = False, ThreadPoolExecutor(_READERS, thread_name_prefix="vlm-steps")

    def run(self, rows: Iterator[Row], progress: JobProgress) -> None:
        threading.Thread(target=self._feed, args=(rows,), name="vlm-rows", daemon=True).start()
        try:
            while self._finished != self._total:
                try:
                    chore = self._chores.get(timeout=_TICK_SECONDS)
                except Empty:
                    pass
                else:
                    chore()
                progress(self.counts, self._tokens)
        finally:
            self._is_stopping = True
            self._window.release()

    def close(self) -> None:
        self._steppers.shutdown(wait=False, cancel_futures=True)
        if self._client:
            self._client.close()
        if self._caller:
            self._caller.close()

    def _feed(self, rows: Iterator[Row]) -> None:
        outcome: Future[int] = Future()
        try:
            with ThreadPoolExecutor(_READERS, thread_name_prefix="vlm-read") as pool:
                position = -1
                for position, row in enumerate(rows):
                    if self._window.acquire() and self._is_stopping:
                        return
                    task = pool.submit(self._reader.read, row, partial(self._ledger.is_done, row.id))
                    task.add_done_callback(partial(self._later, self._arrive, position))
            outcome.set_result(position + 1)
        except Exception as error:
            outcome.set_exception(error)
        self._chores.put(lambda: setattr(self, "_total", outcome.result()))

    def _later(self, chore: Callable[..., None], *arguments: object) -> None:
        self._chores.put(partial(chore, *arguments))

    def _arrive(self, position: int, task: Future[Task]) -> None:
        self._arrived[position] = task.result()
        while self._next_to_start in self._arrived:
            self._next_to_start += 1
            self._start(self._next_to_start - 1, self._arrived.pop(self._next_to_start - 1))

    def _start(self, position: int, task: Task) -> None:
        if self._ledger.has_seen(task.row.id):
            repeated = InputError(f"An earlier row has the id '{task.row.id}'.")
            task = Task(replace(task.row, id=f"{task.row.id} (row {position + 1})"), request=repeated)
        sidecar, request = None, task.request
        try:
            sidecar = None if isinstance(request, InputError) else self._sidecars.claim(task)
        except InputError as error:
            request = error
        self._ledger.see(position, task.row.id, task.fingerprint, sidecar, task.notes)
        result = RequestOutput(task.row.id)
        if request is None or not task.row.is_wanted or (sidecar and self._sidecars.is_anothers(sidecar, task.row.id)):
            self._reuse(position, task, sidecar)
        elif isinstance(request, InputError):
            self._finish(position, task, None, replace(result, error=request))
        elif isinstance(request, BatchCall):
            self._batch_caller().call(request).add_done_callback(
                partial(self._later, self._finish_batch, position, task)
            )
        elif isinstance(request, dict):
            self._store(position, task, None, request)
        elif self._output is None:
            try:
                self._engine().check(request)
            except InputError as error:
                result.error = error
            self._finish(position, task, None, result)
        elif task.steps:
            self._take_step(position, task, request)
        else:
            finish = partial(self._later, self._finish, position, task, sidecar, result)
            params = (
                with_probabilities(request.params, self._settings.sampling) if not request.pooling else request.params
            )
            self._engine().submit(replace(request, params=params), partial(self._listen, result, finish))

    def _take_step(self, position: int, task: Task, step: Request | Result | InputError) -> None:
        if isinstance(step, InputError):
            self._finish(position, task, None, RequestOutput(task.row.id, error=step))
        elif isinstance(step, dict):
            if error := step["error"]:
                error["message"] = str(self._placed(VlmError(error["message"]), task))
            self._store(position, task, None, step)
            self._mention_faster_flag()
        else:
            result = RequestOutput(step.id, model=self._settings.model)
            self._engine().submit(
                step, partial(self._listen, result, partial(self._later, self._go_on, position, task, result))
            )

    def _go_on(self, position: int, task: Task, result: RequestOutput) -> None:
        def next_step() -> Request | Result | InputError:
            assert task.steps
            try:
                return advance(task.steps, result)
            except InputError as error:
                return error

        outcome = self._steppers.submit(next_step)
        outcome.add_done_callback(lambda _: self._later(lambda: self._take_step(position, task, outcome.result())))

    def _wants_json(self, request: Request) -> bool:
        return not request.pooling and resolve_sampling(request.params, self._settings.sampling, {}).wants_json

    def _reuse(self, position: int, task: Task, sidecar: Path | None) -> None:
        if row := self._ledger.reuse(task.row.id, task.fingerprint, task.outline):
            if sidecar and self._output:
                self._sidecars.write(sidecar, row)
        elif not task.row.is_wanted:
            self._ledger.show_earlier(task.row.id, task.fingerprint, task.outline, "This run leaves it out.")
        if self._output and not callable(self._output):
            self._output.add(task.row.id, row, False)
        self._leave(position, "done before" if task.row.is_wanted else None, row)

    def _engine(self) -> JobClient:
        if self._client is None:
            self._client = self._connect()
            if self._output:
                self._client.start()
                self._check_model()
                self._window.release(2 * sum(engine.sequences for engine in self._client.engines()))
        return self._client

    def _batch_caller(self) -> "BatchCaller":
        if self._caller is None:
            from vlm.runners.generate.batch_calls import BatchCaller  # pydantic is slow to import

            self._caller = BatchCaller(self._engine(), self._settings, checks_only=self._output is None)
        return self._caller

    def _listen(self, result: RequestOutput, finish: Callable[[], None], event: Event) -> None:
        record(result, event)
        self._tokens += isinstance(event, Token)
        if isinstance(event, Finished):
            if event.aborted:
                result.error = VlmError("The engine stopped before the answer was complete.")
            finish()

    def _finish_batch(self, position: int, task: Task, call: Future[dict[str, Any] | VlmError]) -> None:
        outcome = call.result()
        body, error = (None, outcome) if isinstance(outcome, VlmError) else (outcome, None)
        row = batch_row(task.row.id, body, self._placed(error, task))
        self._tokens += row["usage"]["completion_tokens"]
        self._store(position, task, None, row)

    def _finish(self, position: int, task: Task, sidecar: Path | None, result: RequestOutput) -> None:
        request = task.request if isinstance(task.request, Request) and self._output else None
        generated = request and not request.pooling and not result.error
        if request and generated and request.may_think:
            part_thinking(result)
        if with_json := bool(request and generated and self._wants_json(request)):
            require_json(result)
        result.error = self._placed(result.error, task)
        result.model = (request and request.adapter) or self._settings.model
        asks_logprobs = bool(request and "logprobs" in self._settings.sampling | request.params.given())
        row = (
            batch_row(task.row.id, None, result.error)
            if task.row.is_batch
            else result_row(result, with_json, asks_logprobs)
        )
        if request and request.pooling:
            vector = None if result.pooled is None else result.pooled.tolist()
            row = {"id": row["id"], "embedding": vector, "error": row["error"], "usage": row["usage"]}
            row |= {"device": result.device} if result.device else {}
        self._store(position, task, sidecar, row)
        if task.image_path and generated:
            self._mention_faster_flag()

    def _mention_faster_flag(self) -> None:
        """Says once, when images have taken long and more are to come, that this CPU can go faster."""
        if time.monotonic() > self._hint_due and self._finished != self._total:
            self._hint_due = math.inf
            if flag := next((engine.faster_flag for engine in self._engine().engines()), None):
                logger.info(
                    "This job is exact. With %s, images take about half the time, and a few words change.", flag
                )

    def _placed(self, error: VlmError | None, task: Task) -> VlmError | None:
        """The error with its row's file and line. If it is the engine that has failed, so does the job."""
        if error is None:
            return None
        if self._client and (failure := self._client.failure()):
            raise failure
        error = type(error)(f"{task.row.where}: {error}")
        if self.counts["failed"] < _MOST_ERRORS_SHOWN or self._output is None:
            logger.error("%s", error)
        return error

    def _store(self, position: int, task: Task, sidecar: Path | None, row: Result) -> None:
        ledger, row_id = self._ledger, task.row.id
        if sidecar and not row["error"]:
            self._sidecars.before_storing(sidecar, row_id)
        is_first = ledger.store(row, task.fingerprint, task.outline, task.limits)
        if row["error"]:
            cause = row["error"]["message"]
            is_kept = ledger.show_earlier(row_id, task.fingerprint, task.outline, cause)
            self.counts["kept"] += is_kept or ledger.show_earlier_pages(row_id, cause)
        elif sidecar and self._output:
            self._sidecars.write(sidecar, row)
        row = task.notes.on(row)
        if self._output and not callable(self._output):
            self._output.add(row_id, row, is_first)
        self._leave(position, "failed" if row["error"] else "succeeded", row)

    def _leave(self, position: int, outcome: str | None, row: Result | None) -> None:
        if outcome:
            cuts = endings(row or {}) & {"length", "repetition"}
            self.counts.update(("rows", outcome, *cuts, *[f"{outcome}, but cut short"] * bool(cuts)))
        self._finished += 1
        if self._finished % _ROWS_BETWEEN_TRIMS == 0:
            trim_heap()
        if not callable(self._output):
            self._window.release()
            return
        self._held[position] = row
        while self._next_to_print in self._held:
            if ready := self._held.pop(self._next_to_print):
                self._output(ready)
            self._next_to_print += 1
            self._window.release()
