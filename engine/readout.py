"""From a step's hidden states to what each sequence gets: a token, pooled states, or an error."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vlm.core.errors import VlmError
from vlm.core.events import Pooled, TokenLogprobs
from vlm.core.plan import Span
from vlm.devices.transfer import upload
from vlm.engine.answer import Answer
from vlm.engine.sampler import NOT_FINITE, failure, sample
from vlm.engine.scores import read_scores, score_table
from vlm.models.batch import Output
from vlm.models.tokenizer import Tokenizer

_SCORED_ROWS = 64  # prompt positions whose logits exist at once

Choice = tuple[int, TokenLogprobs | None] | Pooled | VlmError


def read_out(spans: dict[Answer, Span], output: Output, tokenizer: Tokenizer) -> Iterator[dict[Answer, Choice]]:
    """For every sequence that this step brings to its end, or that fails.

    Each further round has the next token of those whose guess the caller has confirmed. So every token is chosen just
    as it would be in a step of its own.
    """
    choices: dict[Answer, Choice] = {}
    rows: list[int] = []
    places: dict[Answer, int] = {}  # of each one's next row among the logits
    end = 0
    for answer, span in spans.items():
        start, end = end, end + len(span)
        if answer.request.pooler:
            if pooled := _pool(answer, span, output.states(slice(start, end))):
                choices[answer] = pooled
        elif answer.needs_every_position and not _score_prompt(answer, span, start, output, tokenizer):
            choices[answer] = VlmError(NOT_FINITE)
        elif span.end >= len(answer):
            places[answer] = len(rows)
            rows += range(end - 1 - len(answer.guesses), end)
    if not rows:
        yield choices
        return
    logits = output.logits(rows)
    while places:
        yield choices | _choose(_pick(logits, list(places.values())), list(places), tokenizer)
        choices, places = {}, {answer: place + 1 for answer, place in places.items() if answer.awaits_choice}


def _pick(logits: Tensor, rows: list[int]) -> Tensor:
    is_run = rows[-1] - rows[0] + 1 == len(rows)
    return logits[rows[0] : rows[-1] + 1] if is_run else logits.index_select(0, upload(rows, logits.device))


def _choose(logits: Tensor, answers: list[Answer], tokenizer: Tokenizer) -> dict[Answer, Choice]:
    """Everything comes back from the device in one copy, the only point at which a step waits for it."""
    tops = {row: top for row, answer in enumerate(answers) if (top := answer.sampling.logprobs) is not None}
    scores: dict[int, Tensor] = {}
    if tops:
        rows = upload(list(tops), logits.device)
        raw = logits.index_select(0, rows).log_softmax(-1)  # the model's own, from before any penalty or temperature
        tokens = sample(logits, answers)
        table = score_table(raw, tokens.index_select(0, rows).clamp(min=0), list(tops.values()))
        tokens, table = torch.cat((tokens.float(), table.flatten())).cpu().tensor_split([len(answers)])
        scores = dict(zip(tops, table.view(len(tops), -1), strict=True))
    else:
        tokens = sample(logits, answers)
    choices: dict[Answer, Choice] = {}
    for row, (answer, token) in enumerate(zip(answers, map(int, tokens.tolist()), strict=True)):
        if token < 0:
            choices[answer] = failure(token, answer)
        else:
            choices[answer] = (token, read_scores(scores[row], token, tops[row], tokenizer) if row in tops else None)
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


def _score_prompt(answer: Answer, span: Span, first_row: int, output: Output, tokenizer: Tokenizer) -> bool:
    """Adds the log-probabilities of the prompt tokens that these positions predict. False if they are not finite."""
    scores, top = answer.prompt_logprobs, answer.sampling.prompt_logprobs
    assert scores is not None and top is not None
    end = min(span.end, answer.prompt_length - 1)
    while (first := len(scores) - 1) < end:  # a preempted prompt has some already
        logits = output.logits([first_row + at - span.start for at in range(first, min(end, first + _SCORED_ROWS))])
        if not logits.sum().isfinite():
            return False
        targets = answer.token_ids[first + 1 : first + 1 + len(logits)]
        table = score_table(logits.log_softmax(-1), upload(targets, logits.device), [top]).cpu()
        scores += [read_scores(row, token, top, tokenizer) for row, token in zip(table, targets, strict=True)]
    return True
