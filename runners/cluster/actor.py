"""One replica, inside a Ray actor."""

import logging
import time
from queue import Empty, SimpleQueue
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import VlmError, summary
from vlm.core.events import EngineFacts, EngineStats, Event, Finished

_POLL_SECONDS = 1.0
_GATHER_SECONDS = 0.005  # so that a step's events travel together


class Actor:
    """torch is imported only in `start`, once Ray has said which cards this process may see."""

    def __init__(self) -> None:
        self._news: SimpleQueue[tuple[Any, ...]] = SimpleQueue()

    def exists(self) -> bool:
        return True

    def start(self, settings: Settings) -> EngineFacts | VlmError:
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self._news.put(("log", record.getMessage()))  # type: ignore[method-assign]
        logging.getLogger("vlm").addHandler(handler)
        try:
            return self._load(settings)
        except Exception as error:
            return error if isinstance(error, VlmError) else VlmError(f"{summary(error)}.")

    def obey(self, orders: list[tuple[Any, ...]]) -> None:
        for action, *arguments in orders:
            if action != "add":
                getattr(self._replica, action)(*arguments)
                continue
            try:
                self._replica.add(self._processor.with_grammar(arguments[0]))
            except VlmError as error:
                self.hear(arguments[0].id, Finished(error))

    def poll(self) -> tuple[list[tuple[Any, ...]], EngineStats]:
        try:
            news = [self._news.get(timeout=_POLL_SECONDS)]
            time.sleep(_GATHER_SECONDS)
        except Empty:
            news = []
        return news + [self._news.get() for _ in range(self._news.qsize())], self._replica.stats()

    def joined(self, replica: object, facts: EngineFacts) -> None:
        """`start` returns the facts."""

    def hear(self, request_id: str, event: Event) -> None:
        self._news.put(("event", request_id, event))

    def lost(self, replica: object, error: VlmError, comes_back: bool) -> None:
        self._news.put(("failed", error))

    def _load(self, settings: Settings) -> EngineFacts:
        from vlm.configs.loader import check_model_name
        from vlm.devices.select import select_devices

        check_model_name(settings.model)
        selection = select_devices(settings)
        from vlm.models.architecture import read_architecture
        from vlm.models.files import ModelFiles
        from vlm.models.processor import Processor
        from vlm.runners.placement import OnThisMachine

        files = ModelFiles(settings.model, settings.revision, settings.trust_remote_code)
        self._processor = Processor(files, read_architecture(files, settings), settings)
        placement = OnThisMachine(settings, selection)
        placement.plan(files)
        self._replica = placement.start(0, self._processor, self)
        return self._replica.ready.result()
