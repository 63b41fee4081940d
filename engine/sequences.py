"""A sequence is one of a request's answers. While it runs, all that a step reads of it is one row of arrays."""

import hashlib
from collections.abc import Hashable
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

import numpy as np

from vlm.devices.batch import Indices
from vlm.devices.layers import PoolShape
from vlm.engine.grammar_state import GrammarState
from vlm.engine.output import Scores
from vlm.engine.request import PreparedRequest
from vlm.models.prepared import PlacedInput, PreparedPrompt

MOST_DRAFTS = 128  # in a step


def extend_hashes(hashes: list[bytes], prompt: PreparedPrompt, token_ids: Indices, size: int) -> list[bytes]:
    """Hashes each further full block. It covers the block before, the tokens, their media, the adapter and salt."""
    for start in range(len(hashes) * size, len(token_ids) - size + 1, size):
        digest = hashlib.sha256(hashes[-1] if hashes else prompt.adapter.to_bytes(8) + prompt.salt)
        digest.update(token_ids[start : start + size].data)
        for placed in prompt.inputs_in(start, start + size) if start < len(prompt.token_ids) else ():
            digest.update(placed.input.key + placed.start.to_bytes(8))
            if prompt.rope_positions is not None:  # a video's follow its speed
                digest.update(prompt.rope_positions[:, placed.start].tobytes())
        hashes.append(digest.digest())
    return hashes


class Sequence:
    """What lasts of a sequence while it waits, and what only its prompt and its rarer settings need."""

    def __init__(self, id: int, request: PreparedRequest, grammar: GrammarState | None, spans: Items[range]) -> None:
        self.id, self.request, self.prompt, self.grammar = id, request, request.prompt, grammar
        self.index, generated = request.sequences[id]
        self.token_ids = np.array([*request.prompt.token_ids, *generated], np.int32)  # as of its last admission
        self.is_pooled, self._bidirectional_spans = request.pooler is not None, spans
        self.hashes: list[bytes] = []
        self.cached_tokens: int | None = None  # as of its first admission
        self.first_scheduled = 0.0
        self.reset()

    def reset(self) -> None:
        """Forgets what was computed."""
        self.row = self.published_blocks = 0
        self.checkpoints: list[int] = []  # the positions ahead at which its recurrent state is to be kept
        self.model_state: dict[str, Any] = {}
        self.prompt_scores: list[Scores] = []
        self.hidden_states: list[Any] = []  # for pooling, in chunks

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def needs_every_position(self) -> bool:
        """Says whether the whole prompt must be computed, because its scores or its states are wanted."""
        if pooler := self.request.pooler:
            return pooler.method != "last"
        is_first = self.index == 0 and len(self) == len(self.prompt.token_ids)
        return is_first and self.request.sampling.prompt_logprobs is not None

    def span_around(self, position: int) -> range | None:
        """Returns the bidirectional span that a cut at this position would split."""
        return next((span for span in self._bidirectional_spans if span.start < position < span.stop), None)

    def block_hashes(self, block_size: int) -> list[bytes]:
        return extend_hashes(self.hashes, self.prompt, self.token_ids, block_size)

    def encoder_key(self, placed: PlacedInput, is_shared: bool) -> Hashable:
        """Returns the name of an input's features. Unshared, they still last from one chunk to the next."""
        return placed.input.key if is_shared else (self.id, placed.start)


class SampleRows(NamedTuple):
    """The tokens to sample in a step: one for each sequence, and one more after each of its draft tokens."""

    rows: Indices  # in the table, with 0 for padding
    depths: Indices  # how many draft tokens come before each
    lengths: Indices  # how many tokens in all


class SequenceTable:
    """The running sequences, as arrays with a row for each. Row 0 is for padding. Only the scheduler writes them.

    Prefill, chunks, prefix hits and decode all just move `computed`. It moves when a step is scheduled, so a row whose
    `computed` has reached its length awaits its next token.
    """

    def __init__(self, pool: PoolShape) -> None:
        size, self._context = pool.table_shape[0], pool.context
        self.sequences: list[Any] = [None] * size
        self.running = np.zeros(0, np.int64)  # the rows in use, oldest first
        self._free = list(range(size - 1, 0, -1))
        self.ids, self.adapters, self.rope_shifts, self.window_starts = np.zeros((4, size), np.int64)
        self.computed, self.lengths, self.prompt_lengths, self.max_lengths = np.zeros((4, size), np.int64)
        self.tokens = np.zeros((size, pool.context + 1), np.int32)  # any draft tokens follow the length
        self.stop_ids = np.full((size, 1), -1)  # padded with -1
        self.has_grammar = np.zeros(size, np.bool_)
        # For the full layers' pool, then the windowed layers': the block table, and how much of each row is filled.
        self.blocks, self.held = np.zeros((2, *pool.table_shape), np.int64), np.zeros((2, size), np.int64)
        self.states = np.zeros((size, 2), np.int64)  # the recurrent state that the next step reads, and the row's own
        self.behind = np.zeros(size, np.int64)  # the computed tokens that this state lacks, after a wrong draft

    def add(self, sequence: Sequence, computed: int) -> int:
        """Gives a sequence a row, and returns it."""
        row = sequence.row = self._free.pop()
        request, prompt, self.sequences[row] = sequence.request, sequence.prompt, sequence
        self.running = np.append(self.running, row)
        self.ids[row], self.adapters[row], self.rope_shifts[row] = sequence.id, prompt.adapter, prompt.answer_shift
        self.computed[row], self.lengths[row], self.prompt_lengths[row] = computed, len(sequence), len(prompt.token_ids)
        self.max_lengths[row] = min(len(prompt.token_ids) + request.sampling.max_tokens, self._context)
        self.behind[row] = 0
        self.tokens[row, : len(sequence)], self.has_grammar[row] = sequence.token_ids, sequence.grammar is not None
        if (more := len(stop_ids := list(request.stop_ids)) - self.stop_ids.shape[1]) > 0:
            self.stop_ids = np.pad(self.stop_ids, ((0, 0), (0, more)), constant_values=-1)
        self.stop_ids[row] = stop_ids + [-1] * -more
        return row

    def remove(self, sequence: Sequence) -> None:
        row = sequence.row
        sequence.token_ids = self.tokens[row, : self.lengths[row]].copy()
        sequence.reset()
        self.ids[row], self.sequences[row], self.running = 0, None, self.running[self.running != row]
        self._free.append(row)
