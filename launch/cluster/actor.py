"""One replica, inside a Ray actor."""

import threading
from collections.abc import Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from vlm.configs.loader import check_model_name
from vlm.configs.settings import Settings
from vlm.launch.messages import Order, Report
from vlm.launch.replica import OnReport, Replica

if TYPE_CHECKING:
    from vlm.engine.grammar.compiler import GrammarCompiler

_POLL_SECONDS = 1.0


class Actor:
    """Hosts a replica behind two queues. torch is imported only once Ray has said which cards it may see."""

    def __init__(self) -> None:
        self._orders: SimpleQueue[Order] = SimpleQueue()
        self._reports: SimpleQueue[Report] = SimpleQueue()

    def start(self, settings: Settings) -> None:
        from vlm.launch.hosting import host_replica

        arguments = (partial(_start, settings), self._orders.get, self._reports.put, settings.stall_timeout)
        threading.Thread(target=host_replica, args=arguments, name="vlm-host", daemon=True).start()

    def handle(self, orders: Sequence[Order]) -> None:
        for order in orders:
            self._orders.put(order)

    def poll(self) -> list[Report]:
        """Returns the reports so far, after at most a second."""
        try:
            first = self._reports.get(timeout=_POLL_SECONDS)
        except Empty:
            return []
        return [first, *(self._reports.get() for _ in range(self._reports.qsize()))]


def _start(settings: Settings, on_report: OnReport) -> tuple["GrammarCompiler", Replica]:
    from vlm.devices.select import select_devices

    check_model_name(settings.model)
    selection = select_devices(settings)
    from vlm.engine.grammar.compiler import GrammarCompiler
    from vlm.launch.placement import OnThisMachine
    from vlm.models.loader import ModelLoader

    placement = OnThisMachine(settings, selection, is_worker=True)
    loader = ModelLoader(placement.settings)
    placement.plan(loader)
    grammars = GrammarCompiler(loader.prompt_parts[0], loader.architecture)
    return grammars, placement.start(0, grammars, on_report)
