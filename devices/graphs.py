"""Records work that repeats as a graph, which the host then starts with one call."""

import logging
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from vlm.core.errors import summary
from vlm.devices.batch import ForwardBatch
from vlm.devices.layers import PoolShape
from vlm.devices.transfer import StagingBuffer

logger = logging.getLogger(__name__)

Work = Callable[[], None]
MOST_SEQUENCES = 512
MOST_TOKENS = 2048  # with more, the card takes longer than the host's launches do, and padding would only add to that
_SMALL_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_MIXED_SEQUENCES = (8, 64, MOST_SEQUENCES)
_RUNS_BEFORE_RECORDING, _MOST_KINDS = 1, 512


def bucket(size: int, per_doubling: int = 2) -> int:
    """Rounds a size up to one of so many between each power of two and the next."""
    step = max(1, (1 << (size - 1).bit_length()) // (2 * per_doubling))
    return size + -size % step


def padded_size(count: int) -> int:
    """Rounds a count up, so that there are few graphs."""
    return _SMALL_SIZES[bisect_left(_SMALL_SIZES, count)] if count <= _SMALL_SIZES[-1] else bucket(count, 8)


def padded_for_graph(batch: ForwardBatch, pool: PoolShape) -> ForwardBatch | None:
    """Pads a step to one of a few sizes, if it is worth recording."""
    count, more = len(batch.rows), padded_size(batch.tokens) - batch.tokens
    if count > MOST_SEQUENCES or batch.tokens > MOST_TOKENS:
        return None
    if batch.is_decode:
        return batch.padded(np.ones(more, np.int64))
    if more > pool.context or batch.new_blocks.shape[1] > batch.room_for_new_blocks + more:
        return None
    # One more sequence takes all the padding tokens. The others are empty, and cost next to nothing.
    room = min(_MIXED_SEQUENCES[bisect_left(_MIXED_SEQUENCES, count)], pool.sequences, batch.tokens + more)
    return batch.padded(np.append(more, np.zeros(room - count, np.int64)))


class Recorder(Protocol):
    """A device's way to record graphs."""

    def can_hold(self, batch: ForwardBatch, pool: PoolShape) -> bool:
        """Says whether a graph can hold the attention of this padded step."""
        return True

    def warm_up(self, work: Work) -> None:
        """Does the work where it is to be recorded. Kernels compile and libraries allocate, which no graph can hold."""

    def record(self, work: Work, staging: StagingBuffer) -> Work:
        """Records the work without doing it. The result replays it, on whatever has been staged by then."""


class Graphs:
    """Does work, and replays it as a graph once it has come up again.

    A graph freezes addresses, shapes and Python values. The work must read all that varies from the staging buffer,
    and write its results into tensors that last. Its name and the layout together must tell all that is frozen.
    """

    def __init__(
        self, recorder: Recorder, staging: StagingBuffer, name: str, lowest: Callable[[int], int] = int
    ) -> None:
        """`lowest` polls the ranks of a split model, which must all record the same steps."""
        self.recorder: Recorder | None = recorder  # until a recording fails
        self._staging, self._name, self._lowest = staging, name, lowest
        self._runs = Counter[Hashable]()
        self._recorded: dict[Hashable, tuple[Work, Work]] = {}  # the work keeps its tensors alive

    def key(self, name: Hashable) -> Hashable:
        """Returns what tells the staged work's graph from the others."""
        return (name, *self._staging.layout)

    def run(self, name: Hashable, work: Work) -> None:
        if recorded := self._recorded.get(key := self.key(name)):
            recorded[0]()
        elif self.recorder and self._runs[key] == _RUNS_BEFORE_RECORDING:
            self.recorder.warm_up(work)
            self._record(self.recorder, key, work)
        else:
            if len(self._runs) < _MOST_KINDS:
                self._runs[key] += 1
            work()

    def _record(self, recorder: Recorder, key: Hashable, work: Work) -> None:
        problem = None
        try:
            self._recorded[key] = recorder.record(work, self._staging), work
        except Exception as error:
            problem = summary(error)
        if not self._lowest(problem is None):
            cause = problem or "it failed on another rank"
            logger.warning("%s without graphs, which could not be recorded: %s.", self._name, cause)
            self.recorder, self._recorded = None, {}


class LastingRows(dict[str, Tensor]):
    """Tensors whose addresses graphs may hold, by name, each with room for the largest recorded step."""

    def room_for(self, name: str, like: Tensor) -> Tensor:
        if name not in self:
            self[name] = like.new_zeros(MOST_TOKENS, *like.shape[1:])
        return self[name]


class StreamRecorder(Recorder):
    """Records with torch.cuda or torch.npu. Graphs share a memory pool, which lasts as long as any of them."""

    def __init__(self, module: Any) -> None:
        self._module, self._stream = module, module.Stream()
        self._graphs = weakref.WeakSet[Any]()

    def warm_up(self, work: Work) -> None:
        self._stream.wait_stream(self._module.current_stream())
        try:
            with self._module.stream(self._stream):
                work()
        finally:
            self._module.current_stream().wait_stream(self._stream)

    def capture(self, graph: Any, work: Work, **options: Any) -> None:
        pool = next((earlier.pool() for earlier in self._graphs), None)
        recording = self._module.graph(
            graph, pool=pool, stream=self._stream, capture_error_mode="thread_local", **options
        )
        # If a recording fails to begin or to end, torch leaves the thread on its stream.
        with self._module.stream(self._module.current_stream()), recording:
            work()
        self._graphs.add(graph)
