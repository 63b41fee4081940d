"""Progress on stderr: a bar on a terminal, and an occasional plain line elsewhere."""

import logging
import sys
import time
from collections import Counter
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

from vlm.core.events import Encoding, Event, Finished
from vlm.frontend.client import EngineClient

logger = logging.getLogger(__name__)

_SLOW_SECONDS = 2.0
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_BETWEEN_LINES = 10.0
_ROWS_FOR_ESTIMATE = 32  # the rows of a batch end together, so the first few say little about the rate


def _new_bar(title: str, transient: bool) -> Any:
    # Rich takes longer to import than a kept engine takes to answer.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    note = TextColumn("{task.description}", markup=False)
    bar = Progress(title, *columns, note, console=Console(stderr=True), transient=transient, redirect_stdout=False)
    bar.add_task("", total=None)
    return bar


class _Display:
    def __init__(self, title: str, transient: bool) -> None:
        self._title, self._transient, self._next_line = title, transient, 0.0
        self._has_terminal = sys.stderr.isatty()
        self._bar: Any = None

    def show(self, done: int, total: int | None, note: str, worth_a_line: bool = True) -> None:
        if self._has_terminal:
            self._bar = self._bar or _new_bar(self._title, self._transient)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, description=note)
            self._bar.start()
        elif worth_a_line and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(f"{self._title}: {done}/{total or '?'} {note}".rstrip(), file=sys.stderr, flush=True)

    def stop(self) -> None:
        if self._bar and self._bar.live.is_started:
            self._bar.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self.stop()


class EncodingProgress(_Display):
    """Shows the tower's progress on one request, if its images turn out to be slow."""

    def __init__(self, hint: str) -> None:
        super().__init__("Encoding images", transient=True)
        self._hint = hint
        self._latest: Encoding | None = None
        self._since = 0.0

    def __call__(self, event: Event | None) -> None:
        if isinstance(event, Encoding):
            self._since, self._latest = self._since or time.monotonic(), event
        elif event is not None:
            self._latest = None
            self.stop()
        if self._latest and self._latest.done < self._latest.total and time.monotonic() - self._since > _SLOW_SECONDS:
            self.show(self._latest.done, self._latest.total, self._hint)


class BatchProgress(_Display):
    """Shows how many of a call's prompts are finished."""

    def __init__(self, client: EngineClient, total: int) -> None:
        super().__init__("Generating", transient=False)
        self._client, self._total, self._done = client, total, 0
        self._start, self._tokens_before = time.monotonic(), client.stats().generated_tokens
        self._encoding = ""

    def __call__(self, event: Event | None) -> None:
        self._done += isinstance(event, Finished)
        if isinstance(event, Encoding):
            self._encoding = f", encoding {event.done}/{event.total}" if event.done < event.total else ""
        seconds = time.monotonic() - self._start
        rate = (self._client.stats().generated_tokens - self._tokens_before) / seconds
        hint = " (low detail is faster)" if self._encoding and seconds > _SLOW_SECONDS else ""
        self.show(
            self._done, self._total, f"{rate:.1f} tokens/s{self._encoding}{hint}", seconds > _SECONDS_BETWEEN_LINES
        )


class JobProgress(_Display):
    """Shows a job's rows and tokens so far."""

    def __init__(self, total: int | None, title: str) -> None:
        super().__init__(title, transient=False)
        self._total, self._start, self._next_look = total, time.monotonic(), 0.0

    def __call__(self, counts: Counter[str], tokens: int) -> None:
        now, done = time.monotonic(), counts["rows"]
        if (now < self._next_look and done != self._total) or not logger.isEnabledFor(logging.INFO):
            return
        self._next_look, seconds = now + _SECONDS_BETWEEN_LOOKS, now - self._start
        new_rows = done - counts["done before"]
        rate = new_rows / seconds
        note = f"{rate:.2f} rows/s, {tokens / seconds:.1f} tokens/s, {counts['failed']:,} failed"
        if not self._has_terminal and self._total and new_rows >= _ROWS_FOR_ESTIMATE:
            note += f", {timedelta(seconds=round((self._total - done) / rate))} left"
        self.show(done, self._total, note, seconds > _SECONDS_BETWEEN_LINES)
