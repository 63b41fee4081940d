"""Repetition, frequency and presence penalties, for all the rows of a batch at once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vlm.devices.transfer import upload
from vlm.engine.persistent_batch import RunningSequence, TokenTable


class Penalties:
    """Making it uploads the sequences' settings and new tokens. Calling it changes their logits in place."""

    def __init__(self, sequences: Sequence[RunningSequence], token_table: TokenTable) -> None:
        self._read_tokens = token_table.prepare(sequences)
        numbers = np.frombuffer(b"".join([one.penalties for one in sequences]), np.float32).reshape(len(sequences), -1)
        self._counts = numbers[:, 1:3].any()
        self._numbers = upload(numbers, token_table.device)
        self._lengths = upload([len(one.token_ids) for one in sequences], token_table.device, np.int64)

    def __call__(self, logits: Tensor, awaited: Tensor | None) -> None:
        token_ids = self._read_tokens(awaited)
        repetition, frequency, presence, prompt_length = self._numbers.split(1, dim=1)
        positions = torch.arange(token_ids.shape[1], device=logits.device)
        is_real = positions < self._lengths[:, None]
        # Padding repeats a real token. Every copy of a token then writes the same value.
        token_ids = torch.where(is_real, token_ids, token_ids[:, :1])
        values = logits.gather(1, token_ids)
        values = torch.where(values > 0, values / repetition, values * repetition)
        if self._counts:
            is_generated = (is_real & (prompt_length <= positions)).to(logits.dtype)
            counts = torch.zeros_like(logits).scatter_add_(1, token_ids, is_generated).gather(1, token_ids)
            values -= frequency * counts + presence * (counts > 0)
        logits.scatter_(1, token_ids, values)
