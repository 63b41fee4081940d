"""One step's work as arrays. The scheduler makes it, and the model and its kernels read it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import replace
from torch import Tensor

Indices = np.ndarray[Any, Any]
SAMPLING_FIELDS = 6
_BY_SEQUENCE = ("rows", "starts", "ends", "states", "adapters")
_SENT: tuple[str, ...] = (
    *_BY_SEQUENCE,
    "offsets",
    "token_ids",
    "positions",
    "rope_positions",
    "new_blocks",
    "visible_ends",
)
_SENT += ("token_states", "scored")


class Chunk(NamedTuple):
    """The tokens [start, end) of one sequence, for a batch that is made by hand."""

    start: int
    end: int
    blocks: Sequence[int] = ()
    states: tuple[int, int] = (0, 0)
    bidirectional: Sequence[range] = ()


class ForwardBatch(msgspec.Struct, frozen=True, kw_only=True):
    """Asks for the tokens [start, end) of each of some sequences, which are packed one after another.

    Row 0, block 0 and state 0 belong to no sequence. They take the writes of padding.
    """

    # For each sequence.
    rows: Indices  # in the block tables
    starts: Indices
    ends: Indices
    states: Indices  # [sequences, 2]: the recurrent state to continue from, and where to leave the new one
    adapters: Indices  # 0 is the base model
    offsets: Indices  # where its tokens start among the step's. One more entry has their number

    # For each token.
    token_ids: Indices  # -1 - row stands for that row's token in `awaited`
    positions: Indices
    rope_positions: Indices  # [1 or 3, tokens]. Under M-RoPE, images bend them
    visible_ends: Indices | None = None  # the position after the last that it sees, if some token sees later ones
    token_states: Indices | None = None  # where it leaves its recurrent state, for kernels that `keep_every_state`

    # These last from step to step, with a row for each running sequence.
    blocks: Indices
    window_blocks: Indices  # for the windowed layers, if they have a pool of their own
    new_blocks: Indices  # [2, changes]: the row and the column of each entry that is new in either table
    sequences: Sequence[Any] = ()

    is_decode: bool = False  # each sequence adds one token to its answer
    images: Sequence[tuple[slice, dict[str, Tensor]]] = ()  # the step's tokens that image features fill
    awaited: Tensor | None = None  # by row, the last step's tokens, which the host may not have seen yet
    scored: Indices | None = None  # with drafts, the tokens whose logits are wanted. Otherwise each sequence's last
    sampling: Indices | None = None  # the sampler's settings for each of those, which a recorded step uploads too

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> Self:
        """Makes a batch in which every token id is 0."""
        blocks = np.zeros((len(chunks) + 1, max(1, *(len(chunk.blocks) for chunk in chunks))), np.int64)
        for row, chunk in enumerate(chunks, start=1):
            blocks[row, : len(chunk.blocks)] = chunk.blocks
        starts, ends = np.array([chunk[:2] for chunk in chunks]).T.copy()
        offsets, positions = pack(starts, ends)
        visible_ends = positions + 1
        for chunk, offset in zip(chunks, offsets - np.append(starts, 0), strict=False):
            for span in chunk.bidirectional:
                visible_ends[offset + max(span.start, chunk.start) : offset + span.stop] = span.stop
        return cls(
            rows=np.arange(1, len(blocks)),
            starts=starts,
            ends=ends,
            states=np.array([chunk.states for chunk in chunks]),
            adapters=np.zeros_like(starts),
            offsets=offsets,
            token_ids=np.zeros_like(positions),
            positions=positions,
            rope_positions=positions[None],
            visible_ends=visible_ends if any(chunk.bidirectional for chunk in chunks) else None,
            blocks=blocks,
            window_blocks=blocks,
            new_blocks=np.indices(blocks.shape).reshape(2, -1),
        )

    @property
    def tokens(self) -> int:
        return len(self.positions)

    @property
    def counts(self) -> Indices:
        """The number of tokens that each sequence has in this step."""
        return self.ends - self.starts

    @property
    def room_for_new_blocks(self) -> int:
        """The changes to a block table that a step of this size usually stays within, a cached prefix included."""
        return len(self.rows) if self.is_decode else self.tokens + self.blocks.shape[1]

    def chunks(self) -> Iterator[tuple[int, int, int, slice]]:
        """Yields each sequence's row, start and end, and its place among the step's tokens."""
        offsets = self.offsets.tolist()
        places = map(slice, offsets, offsets[1:])
        return zip(self.rows.tolist(), self.starts.tolist(), self.ends.tolist(), places, strict=True)

    def slots(self, rows: Indices | int, positions: Indices, block_size: int) -> Indices:
        """Returns where these positions of these rows are in the KV cache."""
        columns, within = np.divmod(positions, block_size)
        return self.blocks[rows, columns] * block_size + within  # type: ignore[no-any-return]

    def new_slots(self, block_size: int) -> Indices:
        return self.slots(self.rows.repeat(self.counts), self.positions, block_size)

    def padded(self, counts: Indices) -> Self:
        """Adds sequences in row 0 that have so many tokens, which may be none. Every such token has position 0."""
        if not len(counts):
            return self
        by_sequence, by_token = np.zeros_like(counts), np.zeros(counts.sum(), np.int64)

        def longer(values: Indices, padding: Indices, axis: int = 0) -> Indices:
            return np.concatenate((values, padding), axis)

        return replace(
            self,
            rows=longer(self.rows, by_sequence),
            starts=longer(self.starts, by_sequence),
            ends=longer(self.ends, counts),
            states=longer(self.states, np.zeros((len(counts), 2), np.int64)),
            adapters=longer(self.adapters, by_sequence),
            offsets=longer(self.offsets, self.tokens + counts.cumsum()),
            token_ids=longer(self.token_ids, by_token),
            positions=longer(self.positions, by_token),
            rope_positions=longer(self.rope_positions, by_token[None].repeat(len(self.rope_positions), 0), 1),
            visible_ends=None if self.visible_ends is None else longer(self.visible_ends, by_token + 1),
        )

    def token_by_token(self) -> Self:
        """Makes each token a decode of its own. A layer writes all its keys before it reads any, so they still meet."""
        repeated: Any = {name: getattr(self, name).repeat(self.counts, 0) for name in ("rows", "states", "adapters")}
        offsets, positions = np.arange(self.tokens + 1), self.positions
        return replace(
            self, **repeated, starts=positions, ends=positions + 1, offsets=offsets, scored=None, is_decode=True
        )

    def to_bytes(self) -> bytes:
        """Writes the arrays for another rank. Of the block tables, it writes only what is new."""
        arrays = {name: values for name in _SENT if (values := getattr(self, name)) is not None}
        arrays |= {name: getattr(self, name)[tuple(self.new_blocks)] for name in ("blocks", "window_blocks")}
        written = {name: (values.shape, values.astype(np.int64).tobytes()) for name, values in arrays.items()}
        return msgspec.msgpack.encode((written, self.is_decode))

    @classmethod
    def from_bytes(cls, message: bytes, tables: Indices) -> Self:
        """Reads another rank's batch, and brings this rank's two block tables up to date."""
        written, is_decode = msgspec.msgpack.decode(message)
        arrays: Any = {
            name: np.frombuffer(raw, np.int64).reshape(shape).copy() for name, (shape, raw) in written.items()
        }
        for table, name in zip(tables, ("blocks", "window_blocks"), strict=True):
            table[tuple(arrays["new_blocks"])], arrays[name] = arrays[name], table
        return cls(**arrays, is_decode=is_decode)


def pack(starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """Lays ranges end to end. Returns where each begins, then their total length; and all their members."""
    counts, offsets = ends - starts, np.zeros(len(starts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets, np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(counts)
