"""The runner's state for each running sequence. It lasts from step to step, and changes only by difference."""

import math
import random
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm.core.events import TokenLogprobs
from vlm.devices.transfer import upload
from vlm.engine.guide import Guide
from vlm.engine.step import NewSequence, SchedulerOutput
from vlm.models.batch import resolved
from vlm.models.prepared import Array
from vlm.models.prompts.tokenizer import Tokenizer


def token_bits(token_ids: Sequence[int]) -> Array:
    """Returns a mask with a bit for each token, lowest first."""
    return np.packbits(np.bincount(token_ids) > 0, bitorder="little")


class RunningSequence:
    """What the model and the sampler need of one sequence: its tokens, block table, random numbers and grammar."""

    def __init__(self, new: NewSequence, tokenizer: Tokenizer) -> None:
        self.id, self.request, self.sampling, self.ending_ids = (
            new.id,
            new.request,
            new.request.sampling,
            new.ending_ids,
        )
        self.token_ids = list(new.request.prompt.token_ids)
        self.blocks, self.window_blocks = array("i"), array("i")  # a step joins these without reading each number
        self.model_state: dict[str, Any] = {}  # what the model keeps for it outside the blocks
        # Its own stream of numbers, one a token, so that other requests cannot change what it draws.
        self.random = random.Random(new.seed)
        self.guide = Guide.of(new.request, tokenizer)
        self._read_settings()
        for token_id in new.generated:
            self.random.random()
            self.append(token_id)
        self.needs_every_position = new.needs_every_position
        self.prompt_logprobs: list[TokenLogprobs | None] = [None]
        self.hidden_states: list[Tensor] = []  # for pooling, in chunks

    def _read_settings(self) -> None:
        """Works out once what the sampler would otherwise ask at every step."""
        own, bad_runs = self.sampling, self.request.bad_token_runs
        # On the host, to choose the next.
        self.reads_last_token = bool(self.guide or bad_runs or own.no_repeat_ngram_size)
        has_rules = own.allowed_token_ids or own.logit_bias or own.min_tokens or self.request.forced
        self.is_restricted = bool(self.reads_last_token or has_rules)
        biases = own.logit_bias | {run[0]: -math.inf for run in bad_runs if len(run) == 1}
        self.biases = np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32)
        # The tokens that may not follow each run of the answer's tokens, by the run's length.
        self.banned_after: dict[int, dict[tuple[int, ...], list[int]]] = {}
        for run in bad_runs:
            if len(run) > 1:
                self._ban(run)
        self.is_penalised = bool(own.repetition_penalty != 1 or own.frequency_penalty or own.presence_penalty)
        penalties = (own.repetition_penalty, own.frequency_penalty, own.presence_penalty)
        self.penalties = array("f", (*penalties, len(self.request.prompt.token_ids)))
        self.filters = array("f", (own.temperature, own.min_p, min(own.top_k, 2**24), own.top_p))
        self.allowed_bits = token_bits(own.allowed_token_ids) if own.allowed_token_ids else None

    def _ban(self, run: Sequence[int]) -> None:
        self.banned_after.setdefault(len(run) - 1, {}).setdefault(tuple(run[:-1]), []).append(run[-1])

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt.token_ids)

    def append(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        self.needs_every_position = False
        if self.guide:
            self.guide.advance(token_id)
        if 0 < (size := self.sampling.no_repeat_ngram_size) <= self.generated:
            self._ban(self.token_ids[-size:])


class TokenTable:
    """The tokens of the sequences that have a penalty, on the device. Each step uploads only the new ones."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._table = torch.zeros(0, 0, dtype=torch.int64, device=device)
        self._rows: dict[int, tuple[int, int]] = {}  # by sequence: its row, and how much of it is filled
        self._free: list[int] = []

    def release(self, sequence_id: int) -> None:
        if sequence_id in self._rows:
            self._free.append(self._rows.pop(sequence_id)[0])

    def prepare(self, sequences: Sequence[RunningSequence]) -> Callable[[Tensor | None], Tensor]:
        """Uploads the new tokens. The result takes any awaited ones, and returns [sequences, longest length].

        Whatever follows a sequence's end means nothing.
        """
        rows: list[int] = []
        additions: list[int] = []  # row, column and token, in turn
        for sequence in sequences:
            row, filled = self._rows.get(sequence.id) or (self._free.pop() if self._free else len(self._rows), 0)
            length = len(sequence.token_ids)
            if length == filled + 1:  # most of a large batch
                additions += (row, filled, sequence.token_ids[-1])
            else:
                additions += [n for at in range(filled, length) for n in (row, at, sequence.token_ids[at])]
            self._rows[sequence.id] = (row, length)
            rows.append(row)
        longest = max(additions[1::3]) + 1
        self._grow(max(rows) + 1, longest)
        new, wanted = upload(additions, self.device, np.int64), upload(rows, self.device, np.int64)

        def tokens(awaited: Tensor | None) -> Tensor:
            row_of, column_of, token_of = new.view(-1, 3).unbind(1)
            self._table[row_of, column_of] = resolved(token_of, awaited)
            return self._table[:, :longest].index_select(0, wanted)

        return tokens

    def _grow(self, height: int, width: int) -> None:
        old_height, old_width = self._table.shape
        if height > old_height or width > old_width:
            shape = (1 << (size - 1).bit_length() for size in (max(height, old_height), max(width, old_width)))
            old, self._table = self._table, self._table.new_zeros(*shape)
            self._table[:old_height, :old_width] = old


class PersistentBatch:
    """The running sequences, by id."""

    def __init__(self, device: torch.device, tokenizer: Tokenizer) -> None:
        self._sequences: dict[int, RunningSequence] = {}
        self._tokenizer = tokenizer
        self.token_table = TokenTable(device)

    def __getitem__(self, sequence_id: int) -> RunningSequence:
        return self._sequences[sequence_id]

    def apply(self, batch: SchedulerOutput) -> None:
        """Drops the sequences that left, adds those that joined, and extends the block tables."""
        for sequence_id in batch.released:
            self._sequences.pop(sequence_id, None)
            self.token_table.release(sequence_id)
        for new in batch.new:
            self._sequences[new.id] = RunningSequence(new, self._tokenizer)
        for scheduled in batch.scheduled:
            if scheduled.new_blocks or scheduled.new_window_blocks:
                sequence = self._sequences[scheduled.sequence_id]
                sequence.blocks.extend(scheduled.new_blocks)
                sequence.window_blocks.extend(scheduled.new_window_blocks)
