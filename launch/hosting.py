"""The far side of a link to a replica, inside a worker or a Ray actor."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from vlm.core.errors import VlmError, summary
from vlm.engine.grammar.compiler import GrammarCompiler
from vlm.engine.output import StepOutput
from vlm.engine.request import PreparedRequest
from vlm.launch.messages import Add, Log, Lost, Order, Pulse, Report
from vlm.launch.replica import OnReport, Replica
from vlm.launch.watchdog import tick_seconds

logger = logging.getLogger("vlm")


def host_replica(
    start: Callable[[OnReport], tuple[GrammarCompiler, Replica]],
    receive: Callable[[], Order],
    report: Callable[[Report], None],
    stall_timeout: float,
) -> None:
    """Starts a replica, hands it the orders, and passes on its reports and this process's log. Returns on failure."""
    handler = logging.Handler()
    handler.emit = lambda record: report(Log(record.levelno, handler.format(record)))  # type: ignore[method-assign]
    logger.addHandler(handler)
    started: list[Replica] = []

    def beat() -> None:
        while True:
            report(Pulse(all(replica.is_responsive for replica in started)))
            time.sleep(tick_seconds(stall_timeout))

    threading.Thread(target=beat, name="vlm-pulse", daemon=True).start()
    try:
        grammars, replica = start(lambda _, made: report(made))
        replica.ready.result()
        started.append(replica)
        while True:
            _handle(receive(), grammars, replica, report)
    except BaseException as error:
        logger.debug("A replica failed.", exc_info=True)
        report(Lost(error if isinstance(error, VlmError) else VlmError(f"A worker failed: {summary(error)}.")))


def _handle(order: Order, grammars: GrammarCompiler, replica: Replica, report: Callable[[Report], None]) -> None:
    def with_grammar(request: PreparedRequest) -> PreparedRequest:
        return replace(request, grammar=grammars.compile(request.sampling, request.follows_mark))

    if not isinstance(order, Add):
        replica.send(order)
        return
    try:
        replica.send(Add(list(map(with_grammar, order.requests))))
    except VlmError as error:
        report(StepOutput(ended={key: error for request in order.requests for key in request.sequences}))
