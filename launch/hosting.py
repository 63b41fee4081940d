"""The far side of a link to a replica, inside a worker or a Ray actor."""

import logging
from collections.abc import Callable

from vlm.core.errors import VlmError, summary
from vlm.core.events import Finished
from vlm.launch.messages import Add, Events, Log, Lost, ReplicaOrder, Report
from vlm.launch.replica import OnReport, Replica
from vlm.models.prompts.processor import Processor

logger = logging.getLogger("vlm")


def host_replica(
    start: Callable[[OnReport], tuple[Processor, Replica]],
    receive: Callable[[], ReplicaOrder],
    report: Callable[[Report], None],
) -> None:
    """Starts a replica, hands it the orders, and passes on its reports and this process's log. Returns on failure."""
    handler = logging.Handler()
    handler.emit = lambda record: report(Log(record.levelno, handler.format(record)))  # type: ignore[method-assign]
    logger.addHandler(handler)
    try:
        processor, replica = start(lambda _, made: report(made))
        replica.ready.result()
        while True:
            _handle(receive(), processor, replica, report)
    except BaseException as error:
        logger.debug("A replica failed.", exc_info=True)
        report(Lost(error if isinstance(error, VlmError) else VlmError(f"A worker failed: {summary(error)}.")))


def _handle(order: ReplicaOrder, processor: Processor, replica: Replica, report: Callable[[Report], None]) -> None:
    if not isinstance(order, Add):
        replica.send(order)
        return
    try:
        replica.send(Add(processor.with_grammar(order.request)))
    except VlmError as error:
        report(Events([(order.request.id, Finished(error))]))
