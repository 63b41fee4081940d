"""The messages between the front end and a replica: orders go out, and reports come back.

Threads pass them as they are. Private sockets and Ray pickle them.
"""

from typing import TYPE_CHECKING

from msgspec import Struct

from vlm.core.errors import VlmError
from vlm.core.events import EngineFacts, EngineStats
from vlm.engine.output import StepOutput

if TYPE_CHECKING:  # a Ray actor imports torch only once it knows its cards
    from vlm.engine.request import PreparedRequest


class Add(Struct, frozen=True):
    """Orders a replica to run the sequences of these requests."""

    requests: "list[PreparedRequest]"


class Abort(Struct, frozen=True):
    """Orders a replica to end these sequences."""

    sequence_ids: list[int]


class ResetPrefixCache(Struct, frozen=True):
    """Orders the prefix cache to be emptied."""


Order = Add | Abort | ResetPrefixCache


class Ready(Struct, frozen=True):
    """Reports that a replica has loaded its weights."""

    facts: EngineFacts
    stats: EngineStats


class Log(Struct, frozen=True):
    """Reports a line for the caller's log."""

    level: int
    text: str


class Pulse(Struct, frozen=True):
    """Reports that a process is alive, and whether its engine is getting on."""

    is_responsive: bool


class Waiting(Struct, frozen=True):
    """Reports that a replica has waited so long for room that requests should not count on it."""

    error: VlmError


class Lost(Struct, frozen=True):
    """Reports that the engine is gone, and that nothing more will be heard of its requests."""

    error: VlmError
    comes_back: bool = False


Report = Ready | StepOutput | Log | Pulse | Waiting | Lost
