"""Chooses the next tokens, in vLLM's order: masks and bias, penalties, temperature, min_p, top_k, top_p."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vlm.core.errors import InputError, VlmError
from vlm.core.events import Logprob, TokenLogprobs
from vlm.core.sampling import Sampling
from vlm.engine.answer import Answer
from vlm.models.tokenizer import Tokenizer

_CANDIDATES = 512  # sorting a whole vocabulary can cost more than the model's step, and is seldom needed
_BELOW_ONE = 1 - 2**-24

NOT_FINITE = "The model's logits are not finite. In float16 they may have overflowed: try bfloat16 or float32."


def sample(logits: Tensor, answers: Sequence[Answer]) -> list[int | VlmError]:
    """A token for each row, or why that row has none. Changes `logits`."""
    finite = logits.sum(-1).isfinite().tolist()
    for row, answer in zip(logits, answers, strict=True):
        _restrict(row, answer)
        _penalise(row, answer)
    best, tokens = logits.max(-1)
    possible = best.isfinite().tolist()
    drawn = [i for i, answer in enumerate(answers) if answer.sampling.temperature and finite[i] and possible[i]]
    if drawn:
        rows = torch.tensor(drawn, device=logits.device)
        tokens[rows] = _draw(logits[rows] - best[rows, None], [answers[i] for i in drawn])
    return [
        VlmError(NOT_FINITE) if not finite[i] else token if possible[i] else _dead_end(answers[i])
        for i, token in enumerate(tokens.tolist())
    ]


def _dead_end(answer: Answer) -> InputError:
    if answer.grammar and (problem := answer.grammar.problem()):
        return InputError(
            f"The {answer.sampling.constraint} could not be followed: {problem}", answer.sampling.constraint
        )
    return InputError("The request rules out every token.")


def _restrict(row: Tensor, answer: Answer) -> None:
    sampling = answer.sampling
    if sampling.allowed_token_ids:
        allowed = _indices(sampling.allowed_token_ids, row)
        kept = row[allowed]
        row.fill_(-math.inf)[allowed] = kept
    if answer.grammar:
        row.masked_fill_(torch.from_numpy(answer.grammar.forbidden(len(row))).to(row.device), -math.inf)
    if sampling.logit_bias:
        row[_indices(list(sampling.logit_bias), row)] += row.new_tensor(list(sampling.logit_bias.values()))
    banned = list(answer.stop_ids) if answer.generated < sampling.min_tokens else []
    for *opening, last in answer.request.bad_token_runs:
        if len(opening) <= answer.generated and answer.token_ids[len(answer) - len(opening) :] == opening:
            banned.append(last)
    if banned:
        row[_indices(banned, row)] = -math.inf


def _penalise(row: Tensor, answer: Answer) -> None:
    sampling = answer.sampling
    if (penalty := sampling.repetition_penalty) != 1:
        seen = _indices(list(set(answer.token_ids)), row)
        values = row[seen]
        row[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if answer.counts and (sampling.frequency_penalty or sampling.presence_penalty):
        counts = row.new_tensor(list(answer.counts.values()))
        row[_indices(list(answer.counts), row)] -= sampling.frequency_penalty * counts + sampling.presence_penalty


def _indices(token_ids: Sequence[int], like: Tensor) -> Tensor:
    return torch.tensor(token_ids, dtype=torch.int64, device=like.device)


def _draw(logits: Tensor, answers: Sequence[Answer]) -> Tensor:
    """The best logit of each row is 0."""
    settings = [answer.sampling for answer in answers]
    weights = (logits / _column([s.temperature for s in settings], logits)).exp_()
    if any(s.min_p for s in settings):
        weights.masked_fill_(weights < _column([s.min_p for s in settings], logits), 0)
    if any(s.top_k > 0 or s.top_p < 1 for s in settings):
        weights.masked_fill_(weights < _smallest_kept(weights, settings, _CANDIDATES), 0)
    # Walking the vocabulary in its own order makes the token a function of this row and one uniform number.
    cumulative = weights.cumsum(-1)
    targets = _column([min(answer.random.random(), _BELOW_ONE) for answer in answers], logits) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets, right=True)[:, 0]


def _smallest_kept(weights: Tensor, settings: Sequence[Sampling], candidates: int) -> Tensor:
    """Each row's cut-off under top_k and top_p. Ties with it stay."""
    size = weights.shape[1]
    top_ks = [s.top_k if 0 < s.top_k < size else 0 for s in settings]
    candidates = min(size, max(candidates, *top_ks))
    best = weights.topk(candidates).values
    top_k = torch.tensor(top_ks, device=weights.device)[:, None]
    by_top_k = torch.where(top_k > 0, best.gather(1, (top_k - 1).clamp(min=0)), 0)
    top_p = _column([s.top_p for s in settings], weights)
    wanted = top_p * weights.masked_fill(weights < by_top_k, 0).cumsum(-1)[:, -1:]
    reached = best.cumsum(-1) >= wanted
    if candidates < size and bool((~reached[:, -1:] & (top_p < 1)).any()):
        return _smallest_kept(weights, settings, size)
    by_top_p = best.gather(1, (~reached).sum(-1, keepdim=True).clamp(max=candidates - 1))
    return torch.maximum(by_top_k, torch.where(top_p < 1, by_top_p, 0))


def _column(values: list[float], like: Tensor) -> Tensor:
    return like.new_tensor(values)[:, None]


def token_logprobs(logprobs: Tensor, token_id: int, top: int, tokenizer: Tokenizer) -> TokenLogprobs:
    """The token's own entry, then those of the `top` likeliest."""

    def entry(candidate: int, logprob: float, rank: int) -> Logprob:
        raw = tokenizer.token_bytes(candidate)
        return Logprob(logprob, rank, raw.decode(errors="replace"), raw)

    own = logprobs[token_id]
    entries = {token_id: entry(token_id, float(own), int((logprobs > own).sum()) + 1)}
    values, token_ids = logprobs.topk(len(logprobs) if top < 0 else min(top, len(logprobs)))
    for rank, (value, candidate) in enumerate(zip(values.tolist(), token_ids.tolist(), strict=True), start=1):
        entries[candidate] = entry(candidate, value, rank)
    return entries
