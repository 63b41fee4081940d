"""Repetition, frequency and presence penalties, for all the rows of a batch at once."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vlm.devices.batch import Indices
from vlm.devices.transfer import upload
from vlm.engine.sequences import SampleRows, SequenceTable

_NARROWEST = 256


class Penalties:
    """Keeps the penalised rows' tokens on the device. A step uploads only the last before each sample."""

    def __init__(self, table: SequenceTable, device: torch.device) -> None:
        self._table, self._device, size = table, device, len(table.ids)
        self._is_penalised = np.zeros(size, np.bool_)
        self._settings = np.ones((size, 4), np.float32)  # the three penalties, and the prompt's length
        self._tokens = torch.zeros(size, 0, dtype=torch.int32, device=device)

    def meet(self, rows: Indices, is_penalised: Indices) -> None:
        """Reads the settings of new rows, and uploads their tokens so far."""
        table, self._is_penalised[rows] = self._table, is_penalised
        each = (table.sequences[row].request.sampling for row in rows)
        penalties = [(one.repetition_penalty, one.frequency_penalty, one.presence_penalty) for one in each]
        self._settings[rows] = np.column_stack((penalties, table.prompt_lengths[rows]))
        if len(rows := rows[is_penalised]):
            self._width(longest := int(table.lengths[rows].max()))
            tokens = upload(table.tokens[rows, :longest], self._device)
            self._tokens[:, :longest].index_copy_(0, upload(rows, self._device), tokens)

    def prepare(self, samples: SampleRows) -> tuple[Callable[[Tensor, bool], None], tuple[int, int]]:
        """Returns what changes these rows' logits in place, and the sizes that it depends on."""
        rows = samples.rows
        lasts = (samples.lengths - 1) * self._is_penalised[rows]
        width, tokens = self._width(int(lasts.max()) + 1), self._tokens
        last_places, last_tokens = upload(lasts, self._device), upload(self._table.tokens[rows, lasts], self._device)
        on_device, settings = upload(rows, self._device), upload(self._settings[rows], self._device)

        def penalise(logits: Tensor, is_counted: bool) -> None:
            tokens[on_device, last_places] = last_tokens
            token_ids = tokens[:, :width].index_select(0, on_device).long()
            repetition, frequency, presence, prompt_length = settings.split(1, dim=1)
            positions = torch.arange(width, device=logits.device)
            is_real = positions <= last_places[:, None]
            # Padding repeats a real token. Every copy of a token then writes the same value.
            token_ids = torch.where(is_real, token_ids, token_ids[:, :1])
            values = logits.gather(1, token_ids)
            values = torch.where(values > 0, values / repetition, values * repetition)
            if is_counted:
                is_generated = (is_real & (prompt_length <= positions)).to(logits.dtype)
                counts = torch.zeros_like(logits).scatter_add_(1, token_ids, is_generated).gather(1, token_ids)
                values -= frequency * counts + presence * (counts > 0)
            logits.scatter_(1, token_ids, values)

        return penalise, (width, tokens.shape[1])

    def _width(self, length: int) -> int:
        """Rounds a length up to one of a few, and makes room for it."""
        width, old = max(_NARROWEST, 1 << (length - 1).bit_length()), self._tokens
        if width > old.shape[1]:
            self._tokens = torch.cat((old, old.new_zeros(len(old), width - old.shape[1])), dim=1)
        return width
