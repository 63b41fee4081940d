"""The runner's state for each running sequence. It lasts from step to step, and changes only by difference."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm.core.events import TokenLogprobs
from vlm.devices.transfer import upload
from vlm.engine.step import NewSequence, SchedulerOutput


class RunningSequence:
    """What the model and the sampler need of one sequence: its tokens, block table, random numbers and grammar."""

    def __init__(self, new: NewSequence) -> None:
        self.id, self.request, self.sampling, self.ending_ids = (
            new.id,
            new.request,
            new.request.sampling,
            new.ending_ids,
        )
        self.token_ids = list(new.request.prompt.token_ids)
        self.blocks: list[int] = []
        self.window_blocks: list[int] = []
        self.model_state: dict[str, Any] = {}  # what the model keeps for it outside the blocks
        # Its own stream of numbers, one a token, so that other requests cannot change what it draws.
        self.random = random.Random(new.seed)
        self.grammar = new.request.grammar.copy() if new.request.grammar else None
        for token_id in new.generated:
            self.random.random()
            self.append(token_id)
        self.needs_every_position = new.needs_every_position
        self.prompt_logprobs: list[TokenLogprobs | None] = [None]
        self.hidden_states: list[Tensor] = []  # for pooling, in chunks

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt.token_ids)

    def append(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        self.needs_every_position = False
        if self.grammar:
            self.grammar.advance(token_id)


class TokenTable:
    """The tokens of the sequences that have a penalty, on the device. Each step uploads only the new ones."""

    def __init__(self, device: torch.device) -> None:
        self._table = torch.zeros(0, 0, dtype=torch.int64, device=device)
        self._rows: dict[int, tuple[int, int]] = {}  # by sequence: its row, and how much of it is filled
        self._free: list[int] = []

    def release(self, sequence_id: int) -> None:
        if sequence_id in self._rows:
            self._free.append(self._rows.pop(sequence_id)[0])

    def tokens(self, sequences: Sequence[RunningSequence]) -> Tensor:
        """Returns [sequences, longest length]. Whatever follows a sequence's end means nothing."""
        rows: list[int] = []
        additions: list[tuple[int, int, int]] = []
        for sequence in sequences:
            row, filled = self._rows.get(sequence.id) or (self._free.pop() if self._free else len(self._rows), 0)
            additions += ((row, at, token) for at, token in enumerate(sequence.token_ids[filled:], start=filled))
            self._rows[sequence.id] = (row, len(sequence.token_ids))
            rows.append(row)
        longest, device = max(len(sequence.token_ids) for sequence in sequences), self._table.device
        self._grow(max(rows) + 1, longest)
        row_of, column_of, token_of = upload(additions, device, np.int64).view(-1, 3).unbind(1)
        self._table[row_of, column_of] = token_of
        return self._table[:, :longest].index_select(0, upload(rows, device, np.int64))

    def _grow(self, height: int, width: int) -> None:
        old_height, old_width = self._table.shape
        if height > old_height or width > old_width:
            shape = (1 << (size - 1).bit_length() for size in (max(height, old_height), max(width, old_width)))
            old, self._table = self._table, self._table.new_zeros(*shape)
            self._table[:old_height, :old_width] = old


class PersistentBatch:
    """The running sequences, by id."""

    def __init__(self, device: torch.device) -> None:
        self._sequences: dict[int, RunningSequence] = {}
        self.token_table = TokenTable(device)

    def __getitem__(self, sequence_id: int) -> RunningSequence:
        return self._sequences[sequence_id]

    def apply(self, batch: SchedulerOutput) -> None:
        """Drops the sequences that left, adds those that joined, and extends the block tables."""
        for sequence_id in batch.released:
            self._sequences.pop(sequence_id, None)
            self.token_table.release(sequence_id)
        for new in batch.new:
            self._sequences[new.id] = RunningSequence(new)
        for scheduled in batch.scheduled:
            sequence = self._sequences[scheduled.sequence_id]
            sequence.blocks += scheduled.new_blocks
            sequence.window_blocks += scheduled.new_window_blocks
