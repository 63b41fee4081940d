"""Lets slow work on another thread notice that its caller has gone."""

import threading
from contextvars import ContextVar

from vlm.core.errors import VlmError

caller_has_left: ContextVar[threading.Event | None] = ContextVar("caller_has_left", default=None)


def stop_if_unwanted() -> None:
    if (signal := caller_has_left.get()) and signal.is_set():
        raise VlmError("The caller has gone.")
