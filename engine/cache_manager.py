"""Gives each sequence its blocks and its recurrent state, and finds the longest prefix that it can start from."""

from collections.abc import Iterable
from dataclasses import dataclass

from vlm.devices.layers import PoolShape
from vlm.engine.block_pool import BlockPool
from vlm.engine.sequence import SequenceState

_IDLE_STATES = 8  # of finished requests, in memory that the rest of the machine could use
_ANSWER_OPENING = 4  # tokens at a prompt's end, such as <think>, that the next turn's history may lack


@dataclass(frozen=True)
class CacheHit:
    """What a waiting sequence could start from."""

    hashes: list[bytes]  # of the blocks that it may reuse
    matched: int  # how many of those the cache has keys and values for
    blocks: list[int]  # as many as every layer can continue from
    window_blocks: list[int]  # with 0 for those that the window has left behind
    state: int


class CacheManager:
    """Owns the three pools: blocks, the windowed layers' blocks, and recurrent states.

    A windowed block is released once the window has passed it. A state sums up all its tokens, so it can be reused
    only from a checkpoint: a place where a chunk is made to end, and the state is kept under that prefix's hash.
    """

    def __init__(self, shape: PoolShape, idle_limit: int | None, prefix_cache: bool, resumes_in_spans: bool) -> None:
        """With `resumes_in_spans`, a cached prefix may end inside a bidirectional span."""
        self._block_size, self._window = shape.block_size, shape.window if shape.window_blocks else 0
        self._prefix_cache, self._resumes_in_spans = prefix_cache, resumes_in_spans
        self.blocks = BlockPool(shape.blocks, idle_limit)
        self.window_blocks = BlockPool(shape.window_blocks, idle_limit)
        self.states = BlockPool(shape.states, None if idle_limit is None else _IDLE_STATES)

    def find(self, sequence: SequenceState) -> CacheHit:
        size, hashes = self._block_size, []
        if self._prefix_cache and not sequence.needs_every_position:
            # The last token is always computed, for its logits.
            hashes = sequence.block_hashes(size)[: (len(sequence) - 1) // size]
        blocks = self.blocks.find(hashes)
        if not self._resumes_in_spans and (span := sequence.span_around(len(blocks) * size)):
            blocks = blocks[: span.start // size]
            hashes = hashes[: len(blocks)]
        windowed = list(map(self.window_blocks.lookup, hashes[: len(blocks)])) if self._window else []
        count = gap = 0  # `gap` is the number of blocks up to the last windowed one that is missing
        for index in range(len(blocks)):
            if self._window and not windowed[index]:
                gap = index + 1
            has_state = not self.states.size or self.states.lookup(hashes[index])
            if has_state and gap <= self._oldest_needed((index + 1) * size):
                count = index + 1
        oldest = self._oldest_needed(count * size)
        state = self.states.lookup(hashes[count - 1]) if count else 0
        return CacheHit(hashes, len(blocks), blocks[:count], [0] * oldest + windowed[oldest:count], state)

    def is_coming(self, hit: CacheHit, running: Iterable[SequenceState]) -> bool:
        """Says whether a running prompt is about to compute more of this prefix."""
        size, hashes = self._block_size, hit.hashes
        for other in running if len(hit.blocks) < len(hashes) else ():
            ends = [at // size for at in other.checkpoints if at // size > len(hit.blocks)]
            if other.computed < (hit.matched + 1) * size <= len(other.token_ids):
                ends.append(hit.matched + 1)
            if any(end <= len(hashes) and other.block_hashes(size)[end - 1] == hashes[end - 1] for end in ends):
                return True
        return False

    def admit(self, sequence: SequenceState, hit: CacheHit, end: int, spare: int) -> bool:
        """Starts the sequence from a hit, if its first chunk, up to `end`, leaves `spare` blocks in each pool."""
        windowed, restored = list(filter(None, hit.window_blocks)), [hit.state] if hit.state else []
        # Blocks for the whole prompt keep preemption rare.
        new_blocks = self._blocks_for(len(sequence)) - len(hit.blocks)
        needs = (
            (self.blocks, hit.blocks, new_blocks + spare),
            (self.window_blocks, windowed, self._blocks_for(end) - len(hit.blocks) + spare),
            (self.states, restored, 1),
        )
        if any(pool.size and new + pool.cost_of_sharing(shared) > pool.free for pool, shared, new in needs):
            return False
        for pool, shared, _ in needs:
            pool.share(shared)
        sequence.blocks = hit.blocks + [self.blocks.allocate() for _ in range(new_blocks)]
        sequence.window_blocks, sequence.window_start = hit.window_blocks, len(hit.window_blocks) - len(windowed)
        sequence.computed, sequence.checkpoints = len(hit.blocks) * self._block_size, self._checkpoints(sequence, hit)
        if self.states.size:
            sequence.state, sequence.restored_state = self.states.allocate(), hit.state
        return True

    def reach(self, sequence: SequenceState, hit: CacheHit | None = None) -> int:
        """Returns how far a prompt's next chunk may go: to its next checkpoint, and within the windowed pool."""
        checkpoints = self._checkpoints(sequence, hit) if hit else sequence.checkpoints
        end = min(checkpoints, default=len(sequence))
        if not self._window:
            return end
        table, pool = (hit or sequence).window_blocks, self.window_blocks
        free = pool.free - (pool.cost_of_sharing(table) if hit else 0)
        return min(end, (len(table) + free) * self._block_size)

    def grow(self, sequence: SequenceState, end: int, spare: int = 0) -> bool:
        """Gives the sequence blocks up to `end`, if that leaves `spare` in each pool that it takes from."""
        count = self._blocks_for(end)
        tables = [(self.blocks, sequence.blocks), (self.window_blocks, sequence.window_blocks)]
        lacking = [(pool, table) for pool, table in tables if pool.size and len(table) < count]
        if any(count - len(table) + spare > pool.free for pool, table in lacking):
            return False
        for pool, table in lacking:
            table += [pool.allocate() for _ in range(count - len(table))]
        return True

    def publish(self, sequence: SequenceState, start: int, end: int) -> None:
        """Offers the blocks that these tokens complete to later sequences."""
        size = self._block_size
        for index in range(start // size, end // size) if self._prefix_cache else ():
            block_hash = sequence.block_hashes(size)[index]
            self.blocks.publish(sequence.blocks[index], block_hash)
            if self._window:
                self.window_blocks.publish(sequence.window_blocks[index], block_hash)

    def advance(self, sequence: SequenceState) -> None:
        """Frees what a step has left behind, and keeps the state if it ended at a checkpoint."""
        if self._window and (oldest := self._oldest_needed(sequence.computed)) > sequence.window_start:
            self.window_blocks.release(sequence.window_blocks[sequence.window_start : oldest][::-1])
            sequence.window_start = oldest
        if sequence.restored_state:
            self.states.release([sequence.restored_state])
            sequence.restored_state = 0
        if sequence.computed in sequence.checkpoints:
            sequence.checkpoints.remove(sequence.computed)
            block_hash = sequence.block_hashes(self._block_size)[sequence.computed // self._block_size - 1]
            if self.states.free and not self.states.lookup(block_hash):
                # Nothing is copied: the next step reads this state, and writes another.
                self.states.publish(sequence.state, block_hash)
                sequence.restored_state, sequence.state = sequence.state, self.states.allocate()

    def release(self, sequence: SequenceState) -> None:
        self.blocks.release(sequence.blocks)
        self.window_blocks.release(sequence.window_blocks[sequence.window_start :])
        self.states.release([state for state in (sequence.state, sequence.restored_state) if state])
        sequence.reset()

    def forget_prefixes(self) -> None:
        for pool in (self.blocks, self.window_blocks, self.states):
            pool.forget_prefixes()

    def _checkpoints(self, sequence: SequenceState, hit: CacheHit) -> list[int]:
        """Picks where others may branch off: where one already has, after the last image, and before the answer."""
        if not (self.states.size and self._prefix_cache):
            return []
        size, inputs, length = self._block_size, sequence.prompt.encoder_inputs, len(sequence.prompt.token_ids)
        places = (hit.matched * size, min(inputs[-1].end, length - 1) if inputs else 0, length - _ANSWER_OPENING)
        return sorted({at // size * size for at in places if at // size > len(hit.blocks)})

    def _oldest_needed(self, position: int) -> int:
        """Returns the first windowed block that the token at this position reads."""
        return max(0, position + 1 - self._window) // self._block_size if self._window else 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
