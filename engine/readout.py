"""From a step's hidden states to what each sequence gets: a token, pooled states, or an error."""

import torch
from torch import Tensor

from vlm.core.errors import VlmError
from vlm.core.events import Pooled, TokenLogprobs
from vlm.core.plan import Span
from vlm.engine.answer import Answer
from vlm.engine.sampler import NOT_FINITE, sample, token_logprobs
from vlm.models.decoder import Decoder
from vlm.models.tokenizer import Tokenizer

_SCORED_ROWS = 64  # prompt positions whose logits exist at once

Choice = tuple[int, TokenLogprobs | None] | Pooled | VlmError


def read_out(spans: dict[Answer, Span], hidden: Tensor, decoder: Decoder, tokenizer: Tokenizer) -> dict[Answer, Choice]:
    """For every sequence that this step brings to its end, or that fails."""
    choices: dict[Answer, Choice] = {}
    last_rows: dict[Answer, int] = {}
    end = 0
    for answer, span in spans.items():
        start, end = end, end + len(span)
        if answer.request.pooler:
            if pooled := _pool(answer, span, decoder.final_states(hidden[start:end])):
                choices[answer] = pooled
        elif answer.needs_every_position and not _score_prompt(answer, span, hidden[start:end], decoder, tokenizer):
            choices[answer] = VlmError(NOT_FINITE)
        elif span.end == len(answer):
            last_rows[answer] = end - 1
    if not last_rows:
        return choices
    answers = list(last_rows)
    logits = decoder.logits(hidden if len(answers) == end else hidden[list(last_rows.values())])
    # Reported log-probabilities are the model's own, from before any penalty or temperature.
    raw = {a: logits[row].log_softmax(-1) for row, a in enumerate(answers) if a.sampling.logprobs is not None}
    for answer, token in zip(answers, sample(logits, answers), strict=True):
        if isinstance(token, VlmError):
            choices[answer] = token
        else:
            top = answer.sampling.logprobs
            choices[answer] = (token, None if top is None else token_logprobs(raw[answer], token, top, tokenizer))
    return choices


def _pool(answer: Answer, span: Span, states: Tensor) -> Pooled | VlmError | None:
    assert answer.request.pooler
    if span.start == 0 or not answer.needs_every_position:  # a preempted prompt starts again
        answer.states.clear()
    answer.states.append(states.float().cpu())
    if span.end < len(answer):
        return None
    pooled = answer.request.pooler(torch.cat(answer.states))
    return Pooled(pooled.numpy().copy()) if pooled.isfinite().all() else VlmError(NOT_FINITE)


def _score_prompt(answer: Answer, span: Span, hidden: Tensor, decoder: Decoder, tokenizer: Tokenizer) -> bool:
    """Adds the log-probabilities of the prompt tokens that these positions predict. False if they are not finite."""
    scores, top = answer.prompt_logprobs, answer.sampling.prompt_logprobs
    assert scores is not None and top is not None
    end = min(span.end, answer.prompt_length - 1)
    while (first := len(scores) - 1) < end:  # a preempted prompt has some already
        logits = decoder.logits(hidden[first - span.start : min(end, first + _SCORED_ROWS) - span.start])
        if not logits.sum().isfinite():
            return False
        for row in logits.log_softmax(-1):
            scores.append(token_logprobs(row, answer.token_ids[len(scores)], top, tokenizer))
    return True
