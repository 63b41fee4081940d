"""Gives each sequence its blocks and its recurrent state, and finds the longest prefix that it can start from."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from vlm.devices.batch import Indices, pack
from vlm.devices.layers import PoolShape
from vlm.engine.block_pool import BlockPool
from vlm.engine.sequences import Sequence, SequenceTable, extend_hashes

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

    def __init__(
        self, table: SequenceTable, shape: PoolShape, idle_limit: int | None, prefix_cache: bool,
        resumes_in_spans: bool, keeps_every_state: bool = False,
    ) -> None:  # fmt: skip
        """With `resumes_in_spans`, a cached prefix may end inside a bidirectional span."""
        self._block_size, self._window = shape.block_size, shape.window if shape.window_blocks else 0
        self._table, self._prefix_cache, self._resumes_in_spans = table, prefix_cache, resumes_in_spans
        self.blocks = BlockPool(shape.blocks, idle_limit)
        self.window_blocks = BlockPool(shape.window_blocks, idle_limit)
        self.states = BlockPool(shape.states, None if idle_limit is None else _IDLE_STATES)
        self._pools = (self.blocks, self.window_blocks) if self._window else (self.blocks,)
        self._new_blocks: list[tuple[Indices, Indices]] = []  # rows and columns, since the last step
        self._keeps_every_state = keeps_every_state
        self._spares: dict[int, dict[int, int]] = {}  # by row, the states with drafts in them, by where they end
        self._own_ends = np.zeros_like(table.ids)  # where such a row's own state ends after the step

    def find(self, sequence: Sequence) -> CacheHit:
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

    def is_coming(self, hit: CacheHit, prompts: Iterable[Sequence]) -> bool:
        """Says whether a running prompt is about to compute more of this prefix."""
        size, hashes = self._block_size, hit.hashes
        for other in prompts if len(hit.blocks) < len(hashes) else ():
            ends = [at // size for at in other.checkpoints if at // size > len(hit.blocks)]
            if self._table.computed[other.row] < (hit.matched + 1) * size <= len(other):
                ends.append(hit.matched + 1)
            if any(end <= len(hashes) and other.block_hashes(size)[end - 1] == hashes[end - 1] for end in ends):
                return True
        return False

    def admit(self, sequence: Sequence, hit: CacheHit, end: int, spare: int) -> bool:
        """Gives the sequence a row, if its first chunk, from the hit to `end`, leaves `spare` blocks in each pool."""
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
        table, count = self._table, len(hit.blocks)
        row = table.add(sequence, computed=count * self._block_size)
        table.blocks[0, row, : count + new_blocks] = hit.blocks + self.blocks.allocate(new_blocks)
        table.blocks[1, row, : len(hit.window_blocks)] = hit.window_blocks
        table.held[:, row] = count + new_blocks, len(hit.window_blocks)
        table.window_starts[row] = len(hit.window_blocks) - len(windowed)
        self._new_blocks.append((np.full(count + new_blocks, row), np.arange(count + new_blocks)))
        sequence.published_blocks, sequence.checkpoints = count, self._checkpoints(sequence, hit)
        if self.states.size:
            (state,) = self.states.allocate(1)
            table.states[row] = hit.state or state, state
        return True

    def reach(self, sequence: Sequence, hit: CacheHit | None = None) -> int:
        """Returns how far a prompt's next chunk may go: to its next checkpoint, and within the windowed pool."""
        checkpoints = self._checkpoints(sequence, hit) if hit else sequence.checkpoints
        end = min(checkpoints, default=len(sequence))
        if not self._window:
            return end
        held = len(hit.window_blocks) if hit else int(self._table.held[1, sequence.row])
        free = self.window_blocks.free - (self.window_blocks.cost_of_sharing(hit.window_blocks) if hit else 0)
        return min(end, (held + free) * self._block_size)

    def grow(self, rows: Indices, ends: Indices, spare: int = 0) -> bool:
        """Gives all these rows blocks up to their ends, if that leaves `spare` in each pool that they take from."""
        table, held = self._table, self._table.held[: len(self._pools), rows]
        needed = np.maximum(held, (ends + (self._block_size - 1)) // self._block_size)
        totals = (needed - held).sum(1).tolist()
        if any([total and total + spare > pool.free for total, pool in zip(totals, self._pools, strict=True)]):  # noqa: C419
            return False
        for kind, total in enumerate(totals):
            if total:
                owners, columns = rows.repeat(needed[kind] - held[kind]), pack(held[kind], needed[kind])[1]
                table.blocks[kind, owners, columns] = self._pools[kind].allocate(total)
                table.held[kind, rows] = needed[kind]
                self._new_blocks.append((owners, columns))
        return True

    @property
    def repeats_after_miss(self) -> bool:
        """Says whether a wrong draft has its step's other tokens computed again."""
        return bool(self.states.size) and not self._keeps_every_state

    def make_room_for_draft(self, row: int, end: int) -> bool:
        """Finds what one more draft token needs, if that takes nothing from another sequence.

        A state cannot take a token back. So a step's drafts leave theirs in spares, until `settle_drafts`: one after
        each token if the kernels can, and otherwise one after the last.
        """
        table, spares = self._table, self._spares.get(row, {})
        needs_state = self.states.size and (self._keeps_every_state or not spares)
        if needs_state and (not self.states.free or self._window or table.states[row, 0] != table.states[row, 1]):
            return False
        if not self.grow(np.array([row]), np.array([end]), spare=len(table.running)):
            return False
        if self.states.size:
            spares[end] = self.states.allocate(1)[0] if needs_state else spares.popitem()[1]
            self._spares[row] = spares
            self._own_ends[row] = table.computed[row] + (1 if self._keeps_every_state else -table.behind[row])
        return True

    def states_of(self, rows: Indices, offsets: Indices) -> tuple[Indices, Indices | None]:
        """Returns the state that each row's step reads and the one that it writes, and any that each token writes."""
        states: Indices = self._table.states[rows]
        by_token = states[:, 1].repeat(np.diff(offsets)) if self._spares and self._keeps_every_state else None
        for row, spares in self._spares.items():
            (place,) = (rows == row).nonzero()[0]
            if by_token is None:
                (states[place, 1],) = spares.values()
            else:
                by_token[offsets[place + 1] - len(spares) : offsets[place + 1]] = list(spares.values())
        return states, by_token

    def settle_drafts(self) -> None:
        """Keeps each row's last state that has only right tokens in it. The next step repeats any that it lacks."""
        table = self._table
        while self._spares:
            row, spares = self._spares.popitem()
            if (computed := int(table.computed[row])) in spares:
                spares[computed], table.states[row] = int(table.states[row, 1]), spares[computed]
            else:
                table.behind[row] = computed - self._own_ends[row]
            self.states.release(list(spares.values()))

    def take_new_blocks(self) -> Indices:
        """Returns the row and the column of each entry that has changed in either block table, once."""
        changes, self._new_blocks, width = self._new_blocks, [], self._table.blocks.shape[2]
        if len(changes) <= 1:
            return np.array(changes[0]) if changes else np.zeros((2, 0), np.int64)
        return np.array(np.divmod(np.unique(np.concatenate([rows * width + at for rows, at in changes])), width))

    def publish(self, sequence: Sequence, end: int) -> None:
        """Offers the blocks up to this position to later sequences."""
        if not self._prefix_cache or (count := end // self._block_size) <= sequence.published_blocks:
            return
        table, row, first, sequence.published_blocks = self._table, sequence.row, sequence.published_blocks, count
        hashes = extend_hashes(sequence.hashes, sequence.prompt, table.tokens[row, :end], self._block_size)
        for pool, blocks in zip(self._pools, table.blocks[:, row, first:count].tolist(), strict=False):
            pool.publish(blocks, hashes[first:count])

    def advance(self, rows: Indices, prompts: Iterable[Sequence]) -> None:
        """Frees what a step leaves behind, and keeps the states of the prompts that it brings to a checkpoint."""
        table = self._table
        if self._window:
            oldest = (table.computed[rows] + 1 - self._window) // self._block_size
            for place in (oldest > table.window_starts[rows]).nonzero()[0].tolist():
                row, end = rows[place], int(oldest[place])
                self.publish(table.sequences[row], min(end * self._block_size, table.lengths[row]))
                self.window_blocks.release(table.blocks[1, row, table.window_starts[row] : end][::-1].tolist())
                table.window_starts[row] = end
        if not self.states.size:
            return
        restored, own = table.states[rows].T
        self.states.release(restored[restored != own].tolist())
        table.states[rows, 0], table.behind[rows] = own, 0
        for sequence in prompts:
            if (computed := int(table.computed[sequence.row])) in sequence.checkpoints:
                sequence.checkpoints.remove(computed)
                block_hash = sequence.block_hashes(self._block_size)[computed // self._block_size - 1]
                if self.states.free and not self.states.lookup(block_hash):
                    # Nothing is copied: the next step reads this state, and writes another.
                    self.states.publish([int(table.states[sequence.row, 1])], [block_hash])
                    (table.states[sequence.row, 1],) = self.states.allocate(1)

    def release(self, sequence: Sequence) -> None:
        """Frees a sequence's row and blocks. Its answer's blocks are hashed only now, so that no step has to."""
        table, row = self._table, sequence.row
        self.publish(sequence, int(min(table.computed[row], table.lengths[row])))
        self.blocks.release(table.blocks[0, row, : table.held[0, row]].tolist())
        self.window_blocks.release(table.blocks[1, row, table.window_starts[row] : table.held[1, row]].tolist())
        self.states.release(list(set(table.states[row].tolist()) - {0}))
        self.states.release(list(self._spares.pop(row, {}).values()))
        table.remove(sequence)

    def forget_prefixes(self) -> None:
        for pool in (self.blocks, self.window_blocks, self.states):
            pool.forget_prefixes()

    def _checkpoints(self, sequence: Sequence, hit: CacheHit) -> list[int]:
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
