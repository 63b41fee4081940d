"""One copy of the model, wherever it runs, and what it reports to."""

from concurrent.futures import Future
from typing import Protocol

from vlm.core.errors import VlmError
from vlm.core.events import EngineFacts, EngineStats, Event
from vlm.models.processor import PreparedRequest


class Replica(Protocol):
    """Every method is safe from any thread, and only `close` waits."""

    ready: Future[EngineFacts]

    def add(self, request: PreparedRequest) -> None: ...

    def abort(self, request_id: str) -> None: ...

    def reset_prefix_cache(self) -> None: ...

    def stats(self) -> EngineStats: ...

    def close(self) -> None: ...


class Owner(Protocol):
    def joined(self, replica: Replica, facts: EngineFacts) -> None: ...

    def hear(self, request_id: str, event: Event) -> None: ...

    def lost(self, replica: Replica, error: VlmError, comes_back: bool) -> None:
        """Nothing more will be heard of its requests."""
