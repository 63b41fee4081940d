"""Grammar masks, allowed and banned tokens, and logit bias, for all the rows of a batch at once."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from vlm.devices.transfer import upload
from vlm.engine.persistent_batch import RunningSequence
from vlm.models.prepared import Array


class Restrictions:
    """Making it uploads the masks, at a bit for each token. Calling it changes the logits in place."""

    def __init__(self, sequences: Sequence[RunningSequence], device: torch.device) -> None:
        masks: dict[int, Array] = {}
        changes: dict[tuple[int, int], float] = {}
        for row, sequence in enumerate(sequences):
            if sequence.is_restricted:
                if (mask := _mask(sequence)) is not None:
                    masks[row] = mask
                changes |= {(row, token): bias for token, bias in (sequence.sampling.logit_bias or {}).items()}
                changes |= {(row, token): -math.inf for token in _banned(sequence)}
        self._masks = self._changes = None
        if masks:
            bits = np.zeros((len(masks), max(map(len, masks.values()))), np.uint8)
            for own, mask in zip(bits, masks.values(), strict=True):
                own[: len(mask)] = mask
            self._masks = upload(list(masks), device, np.int64), upload(bits, device)
        if changes:
            self._changes = upload(list(changes), device, np.int64), upload(list(changes.values()), device, np.float32)

    def __call__(self, logits: Tensor) -> None:
        if self._masks:
            rows, bits = self._masks
            forbidden = _unset_bits(bits.device).index_select(0, bits.flatten().int()).view(len(bits), -1)
            own, known = logits.index_select(0, rows), min(logits.shape[1], forbidden.shape[1])
            own[:, :known].masked_fill_(forbidden[:, :known], -math.inf)
            own[:, known:] = -math.inf
            logits.index_copy_(0, rows, own)
        if self._changes:
            places, amounts = self._changes
            logits[places[:, 0], places[:, 1]] += amounts


@cache
def _unset_bits(device: torch.device) -> Tensor:
    """Returns [256, 8]. Not every device can shift bytes, but all can look one up."""
    return upload(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little") == 0, device)


def _mask(sequence: RunningSequence) -> Array | None:
    listed = sequence.allowed_bits
    if not sequence.grammar:
        return listed
    bits = np.frombuffer(sequence.grammar.allowed(), np.uint8)
    return bits if listed is None else bits[: len(listed)] & listed[: len(bits)]


def _banned(sequence: RunningSequence) -> list[int]:
    token_ids, generated = sequence.token_ids, sequence.generated
    banned = list(sequence.ending_ids) if generated < sequence.sampling.min_tokens else []
    for *opening, last in sequence.request.bad_token_runs:
        if len(opening) <= generated and token_ids[len(token_ids) - len(opening) :] == opening:
            banned.append(last)
    return banned
