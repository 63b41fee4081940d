"""Tells an engine that hangs from one that is only slow."""

import threading
import time
from collections.abc import Callable

_TICKS = 45  # in the time limit. Counting them leaves out any time for which the whole process was suspended
_DOUBTFUL_TICKS = 8
_COMPUTING_SHARE, _PATIENCE = 0.05, 20


def tick_seconds(timeout: float) -> float:
    return timeout / _TICKS


def is_overdue(seconds: float, timeout: float) -> bool:
    """Says whether a silence is long enough to send requests elsewhere."""
    return seconds >= _DOUBTFUL_TICKS * tick_seconds(timeout)


class Watchdog:
    """Watches the thread that makes it. `progress` changes as work gets done, and is None while there is none to do.

    On the CPU one call may take minutes, so a thread that is computing gets far longer. On a card that would prove
    nothing: a thread spins while it waits.
    """

    def __init__(
        self, timeout: float, progress: Callable[[], object], computes_here: bool, on_stall: Callable[[], None]
    ) -> None:
        self._timeout, self._progress, self._computes_here, self._on_stall = timeout, progress, computes_here, on_stall
        has_own_clock = hasattr(time, "pthread_getcpuclockid")  # not on macOS
        self._clock = (
            time.pthread_getcpuclockid(threading.get_ident()) if has_own_clock else time.CLOCK_PROCESS_CPUTIME_ID
        )
        self._still, self._stopped, self._looking = 0.0, threading.Event(), threading.Lock()
        threading.Thread(target=self._watch, name="vlm-watch", daemon=True).start()

    @property
    def is_doubtful(self) -> bool:
        return self._still >= _DOUBTFUL_TICKS

    def stop(self) -> None:
        with self._looking:  # the clock ends with its thread
            self._stopped.set()

    def _watch(self) -> None:
        last, last_busy, tick = None, 0.0, tick_seconds(self._timeout)
        while not self._stopped.wait(tick):
            with self._looking:
                if self._stopped.is_set():
                    return
                now, busy = self._progress(), time.clock_gettime(self._clock)
            is_computing = self._computes_here and busy - last_busy > _COMPUTING_SHARE * tick
            self._still = 0 if now is None or now != last else self._still + (1 / _PATIENCE if is_computing else 1)
            last, last_busy = now, busy
            if self._still >= _TICKS:
                self._on_stall()
                return
