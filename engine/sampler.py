"""Chooses the next tokens, in vLLM's order: masks and bias, penalties, temperature, min_p, top_k, top_p."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vlm.core.errors import InputError, VlmError
from vlm.devices.top_p import CutOff
from vlm.devices.transfer import is_free_to_read, upload
from vlm.engine.penalties import Penalties
from vlm.engine.persistent_batch import RunningSequence, TokenTable
from vlm.engine.restrictions import Restrictions

_BELOW_ONE = 1 - 2**-24
_NOT_FINITE, _DEAD_END = -1, -2

NOT_FINITE = "The model's logits are not finite. In float16 they may have overflowed: try bfloat16 or float32."


class Sampler:
    """One batch's sampling. Making it uploads all that it needs, and calling it neither uploads nor waits."""

    def __init__(self, sequences: Sequence[RunningSequence], token_table: TokenTable, cut_off: CutOff) -> None:
        self.sequences, device = sequences, token_table.device
        self._restrictions = Restrictions(sequences, device)

        def some(rows: list[int]) -> tuple[Tensor | None, Sequence[RunningSequence]]:
            if len(rows) in (0, len(sequences)):
                return None, sequences if rows else ()
            return upload(rows, device, np.int64), [sequences[row] for row in rows]

        self._penalised_rows, penalised = some([row for row, one in enumerate(sequences) if one.is_penalised])
        self._penalties = Penalties(penalised, token_table) if penalised else None
        self._drawn_rows, drawn = some([row for row, one in enumerate(sequences) if one.sampling.temperature])
        self._draw = Draw(drawn, device, cut_off) if drawn else None

    def __call__(self, logits: Tensor, awaited: Tensor | None = None) -> Tensor:
        """Returns a token id for each row, or a negative code for `failure`. It changes `logits`."""
        if is_free_to_read(logits) and not self._draw:
            return self._choose_on_host(logits, awaited)
        finite = logits.sum(-1).isfinite()
        self._adjust(logits, awaited)
        best, tokens = _likeliest(logits)
        if self._draw and (rows := self._drawn_rows) is not None:
            drawn = self._draw((logits - best[:, None]).index_select(0, rows), tokens.index_select(0, rows))
            tokens.index_copy_(0, rows, drawn)
        elif self._draw:
            tokens = self._draw(logits - best[:, None], tokens)
        return tokens.masked_fill_(~best.isfinite(), _DEAD_END).masked_fill_(~finite, _NOT_FINITE)

    def _choose_on_host(self, logits: Tensor, awaited: Tensor | None) -> Tensor:
        """Picks the likeliest tokens with NumPy, whose small operations cost a fraction of torch's."""
        values = logits.numpy()
        with np.errstate(all="ignore"):
            finite = np.isfinite(values.sum(-1))
        self._adjust(logits, awaited)
        tokens = values.argmax(-1)
        tokens[~np.isfinite(values[np.arange(len(values)), tokens])] = _DEAD_END
        tokens[~finite] = _NOT_FINITE
        return torch.from_numpy(tokens)

    def _adjust(self, logits: Tensor, awaited: Tensor | None) -> None:
        self._restrictions(logits)
        if self._penalties and (rows := self._penalised_rows) is not None:
            self._penalties(own := logits.index_select(0, rows), awaited)
            logits.index_copy_(0, rows, own)
        elif self._penalties:
            self._penalties(logits, awaited)


class Draw:
    """Draws a token for each row, with the next number of that row's own random stream."""

    def __init__(self, sequences: Sequence[RunningSequence], device: torch.device, cut_off: CutOff) -> None:
        numbers = np.frombuffer(b"".join([one.filters for one in sequences]), np.float32).reshape(len(sequences), -1)
        uniforms = np.minimum([one.random.random() for one in sequences], _BELOW_ONE)
        _, min_p, top_k, top_p = numbers.T
        self._has_min_p, self._most_top_k, self._has_top_p = min_p.any(), int(top_k.max()), (top_p < 1).any()
        self._numbers, self._cut_off = upload(np.column_stack((numbers, uniforms)), device, np.float32), cut_off

    def __call__(self, logits: Tensor, likeliest: Tensor) -> Tensor:
        """The best logit of each row must be 0. It changes `logits`."""
        (temperature, min_p, top_k, top_p, uniform), size = self._numbers.split(1, dim=1), logits.shape[1]
        weights = logits.div_(temperature).exp_()
        # Ties with a cut-off stay.
        if self._has_min_p:
            weights.masked_fill_(weights < min_p, 0)
        if self._most_top_k > 0:
            best = weights.topk(most := min(size, self._most_top_k)).values
            last = best.gather(1, (top_k.clamp(1, most) - 1).long())
            weights.masked_fill_(weights < torch.where(top_k > 0, last, 0), 0)
        if self._has_top_p:
            weights.masked_fill_(weights < torch.where(top_p < 1, self._cut_off(weights, top_p), 0), 0)
        # Walking the vocabulary in its own order makes the token a function of this row and one uniform number.
        cumulative = weights.cumsum(-1)
        drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp_(max=size - 1)
        # A parallel sum can round upwards across a token of weight 0.
        return torch.where(weights.gather(1, drawn)[:, 0] > 0, drawn[:, 0], likeliest)


def failure(code: int, sequence: RunningSequence) -> VlmError:
    if code == _NOT_FINITE:
        return VlmError(NOT_FINITE)
    if sequence.guide and sequence.guide.grammar and (problem := sequence.guide.grammar.problem()):
        constraint = sequence.sampling.constraint
        return InputError(f"The {constraint} could not be followed: {problem}", constraint)
    return InputError("The request rules out every token.")


def _likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    if not is_free_to_read(logits):
        return logits.max(-1)
    tokens = torch.from_numpy(logits.numpy().argmax(-1))  # many times faster than torch
    return logits.gather(1, tokens[:, None])[:, 0], tokens
