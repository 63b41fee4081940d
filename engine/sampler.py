"""Chooses the next tokens, in vLLM's order: masks and bias, penalties, temperature, min_p, top_k, top_p."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from vlm.core.errors import InputError, VlmError
from vlm.core.sampling import Sampling
from vlm.devices.transfer import is_free_to_read, upload
from vlm.engine.persistent_batch import RunningSequence, TokenTable

_CANDIDATES = 512  # sorting a whole vocabulary can cost more than the model's step, and is seldom needed
_BELOW_ONE = 1 - 2**-24
_NOT_FINITE, _DEAD_END = -1, -2

NOT_FINITE = "The model's logits are not finite. In float16 they may have overflowed: try bfloat16 or float32."


def sample(logits: Tensor, sequences: Sequence[RunningSequence], token_table: TokenTable) -> Tensor:
    """Returns a token id for each row, or a negative code for `failure`. It changes `logits`, and does not wait."""
    if is_free_to_read(logits) and not any(sequence.sampling.temperature for sequence in sequences):
        return _choose_on_host(logits, sequences, token_table)
    finite = logits.sum(-1).isfinite()
    _adjust(logits, sequences, token_table)
    best, tokens = _likeliest(logits)
    if drawn := [index for index, sequence in enumerate(sequences) if sequence.sampling.temperature]:
        rows = _indices(drawn, logits)
        likeliest = tokens.index_select(0, rows)
        tokens.index_copy_(
            0, rows, _draw((logits - best[:, None]).index_select(0, rows), likeliest, [sequences[i] for i in drawn])
        )
    return tokens.masked_fill_(~best.isfinite(), _DEAD_END).masked_fill_(~finite, _NOT_FINITE)


def failure(code: int, sequence: RunningSequence) -> VlmError:
    return VlmError(NOT_FINITE) if code == _NOT_FINITE else _dead_end(sequence)


def _choose_on_host(logits: Tensor, sequences: Sequence[RunningSequence], token_table: TokenTable) -> Tensor:
    """Picks the likeliest tokens with NumPy, whose small operations cost a fraction of torch's."""
    values = logits.numpy()
    with np.errstate(all="ignore"):
        finite = np.isfinite(values.sum(-1))
    _adjust(logits, sequences, token_table)
    tokens = values.argmax(-1)
    tokens[~np.isfinite(values[np.arange(len(values)), tokens])] = _DEAD_END
    tokens[~finite] = _NOT_FINITE
    return torch.from_numpy(tokens)


def _adjust(logits: Tensor, sequences: Sequence[RunningSequence], token_table: TokenTable) -> None:
    penalised = []
    for index, sequence in enumerate(sequences):
        sampling = sequence.sampling
        has_bans = sampling.min_tokens or sequence.request.bad_token_runs
        if has_bans or sequence.grammar or sampling.allowed_token_ids or sampling.logit_bias:
            _restrict(logits[index], sequence)
        if sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty:
            penalised.append(index)
    if len(penalised) == len(sequences):
        _penalise(logits, sequences, token_table)
    elif penalised:
        rows = _indices(penalised, logits)
        _penalise(own := logits.index_select(0, rows), [sequences[index] for index in penalised], token_table)
        logits.index_copy_(0, rows, own)


def _likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    if not is_free_to_read(logits):
        return logits.max(-1)
    tokens = torch.from_numpy(logits.numpy().argmax(-1))  # many times faster than torch
    return logits.gather(1, tokens[:, None])[:, 0], tokens


def _dead_end(sequence: RunningSequence) -> InputError:
    if sequence.grammar and (problem := sequence.grammar.problem()):
        return InputError(
            f"The {sequence.sampling.constraint} could not be followed: {problem}", sequence.sampling.constraint
        )
    return InputError("The request rules out every token.")


def _restrict(row: Tensor, sequence: RunningSequence) -> None:
    sampling = sequence.sampling
    if sampling.allowed_token_ids:
        allowed = _indices(sampling.allowed_token_ids, row)
        kept = row[allowed]
        row.fill_(-math.inf)[allowed] = kept
    if sequence.grammar:
        row.masked_fill_(upload(sequence.grammar.forbidden(len(row)), row.device), -math.inf)
    if sampling.logit_bias:
        row[_indices(list(sampling.logit_bias), row)] += _numbers(sampling.logit_bias.values(), row)
    banned = list(sequence.ending_ids) if sequence.generated < sampling.min_tokens else []
    for *opening, last in sequence.request.bad_token_runs:
        if (
            len(opening) <= sequence.generated
            and sequence.token_ids[len(sequence.token_ids) - len(opening) :] == opening
        ):
            banned.append(last)
    if banned:
        row.index_fill_(0, _indices(banned, row), -math.inf)


def _penalise(logits: Tensor, sequences: Sequence[RunningSequence], token_table: TokenTable) -> None:
    """Applies the penalties of all these rows at once."""
    settings, token_ids = [sequence.sampling for sequence in sequences], token_table.tokens(sequences)
    bounds = [(len(sequence.request.prompt.token_ids), len(sequence.token_ids)) for sequence in sequences]
    prompt_length, length = upload(bounds, logits.device, np.int64).split(1, dim=1)
    positions = torch.arange(token_ids.shape[1], device=logits.device)
    # Padding repeats a real token. Every copy of a token then writes the same value.
    token_ids = torch.where(positions < length, token_ids, token_ids[:, :1])
    values, penalty = logits.gather(1, token_ids), _column([s.repetition_penalty for s in settings], logits)
    values = torch.where(values > 0, values / penalty, values * penalty)
    if any(s.frequency_penalty or s.presence_penalty for s in settings):
        is_generated = ((prompt_length <= positions) & (positions < length)).to(logits.dtype)
        counts = torch.zeros_like(logits).scatter_add_(1, token_ids, is_generated).gather(1, token_ids)
        frequency = _column([s.frequency_penalty for s in settings], logits)
        values -= frequency * counts + _column([s.presence_penalty for s in settings], logits) * (counts > 0)
    logits.scatter_(1, token_ids, values)


def _indices(token_ids: Sequence[int], like: Tensor) -> Tensor:
    return upload(token_ids, like.device, np.int64)


def _numbers(values: Iterable[float], like: Tensor) -> Tensor:
    return upload(list(values), like.device, np.float32)


def _draw(logits: Tensor, likeliest: Tensor, sequences: Sequence[RunningSequence]) -> Tensor:
    """Draws a token for each row. The best logit of each must be 0."""
    settings = [sequence.sampling for sequence in sequences]
    weights = (logits / _column([s.temperature for s in settings], logits)).exp_()
    if any(s.min_p for s in settings):
        weights.masked_fill_(weights < _column([s.min_p for s in settings], logits), 0)
    if any(s.top_k > 0 or s.top_p < 1 for s in settings):
        # Finding out whether the candidates were enough for top_p would mean waiting for the device.
        may_retry = is_free_to_read(weights) or all(s.top_p == 1 or s.top_k > 0 for s in settings)
        weights.masked_fill_(
            weights < _smallest_kept(weights, settings, _CANDIDATES if may_retry else weights.shape[1]), 0
        )
    # Walking the vocabulary in its own order makes the token a function of this row and one uniform number.
    cumulative = weights.cumsum(-1)
    targets = (
        _column([min(sequence.random.random(), _BELOW_ONE) for sequence in sequences], logits) * cumulative[:, -1:]
    )
    drawn = torch.searchsorted(cumulative, targets, right=True).clamp_(max=weights.shape[1] - 1)
    # A parallel sum can round upwards across a token of weight 0.
    return torch.where(weights.gather(1, drawn)[:, 0] > 0, drawn[:, 0], likeliest)


def _smallest_kept(weights: Tensor, settings: Sequence[Sampling], candidates: int) -> Tensor:
    """Returns each row's cut-off under top_k and top_p. Ties with it stay."""
    size = weights.shape[1]
    top_ks = [s.top_k if 0 < s.top_k < size else 0 for s in settings]
    candidates = min(size, max(candidates, *top_ks))
    best = weights.topk(candidates).values
    top_k = _indices(top_ks, weights)[:, None]
    by_top_k = torch.where(top_k > 0, best.gather(1, (top_k - 1).clamp(min=0)), 0)
    top_p = _column([s.top_p for s in settings], weights)
    wanted = top_p * weights.masked_fill(weights < by_top_k, 0).cumsum(-1)[:, -1:]
    reached = best.cumsum(-1) >= wanted
    if candidates < size and is_free_to_read(weights) and bool((~reached[:, -1:] & (top_p < 1)).any()):
        return _smallest_kept(weights, settings, size)
    by_top_p = best.gather(1, (~reached).sum(-1, keepdim=True).clamp(max=candidates - 1))
    return torch.maximum(by_top_k, torch.where(top_p < 1, by_top_p, 0))


def _column(values: list[float], like: Tensor) -> Tensor:
    return _numbers(values, like)[:, None]
