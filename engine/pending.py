"""From a step's hidden states to what each sequence gets: tokens, pooled states, or an error."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm.core.errors import VlmError
from vlm.core.events import Pooled
from vlm.devices.transfer import upload
from vlm.engine.persistent_batch import RunningSequence, TokenTable
from vlm.engine.sampler import NOT_FINITE, failure, sample
from vlm.engine.scores import read_scores, score_table
from vlm.engine.step import Outcome, SampledToken, StepResult
from vlm.models.batch import BatchEntry, Output
from vlm.models.prompts.tokenizer import Tokenizer

_SCORED_ROWS = 64  # prompt positions whose logits exist at once


@dataclass(frozen=True, slots=True)
class _Turn:
    """A sequence whose next token is to be sampled."""

    sequence: RunningSequence
    row: int  # of the logits
    draft_token_ids: tuple[int, ...]  # those not checked yet


class PendingResult:
    """A step that the device may still be working on."""

    _output: Output
    _logits: Tensor
    _sampled: Tensor

    def __init__(self, result: StepResult, started: float, token_table: TokenTable, tokenizer: Tokenizer) -> None:
        self._result, self._started, self._token_table, self._tokenizer = result, started, token_table, tokenizer
        self._whole_prompts: list[tuple[RunningSequence, BatchEntry]] = []
        self._turns: list[_Turn] = []

    def start(self, entries: list[tuple[RunningSequence, BatchEntry]], output: Output) -> None:
        """Starts sampling a token for each sequence that the step brings to its end."""
        self._output = output
        rows: list[int] = []
        for sequence, entry in entries:
            if entry.is_pooled or entry.needs_every_position:
                self._whole_prompts.append((sequence, entry))
            if not entry.is_pooled and entry.span.end >= len(sequence.token_ids):
                self._turns.append(_Turn(sequence, len(rows), tuple(entry.draft_token_ids)))
                rows += range(entry.rows.stop - 1 - len(entry.draft_token_ids), entry.rows.stop)
        if rows:
            self._logits = output.logits(rows)
            self._sampled = self._sample(self._turns)

    @torch.inference_mode()
    def wait(self) -> StepResult:
        """Waits for the device, and returns the step's result.

        Draft tokens are checked from left to right, and the first mismatch discards the rest. Each token is sampled
        just as it would be in a step of its own.
        """
        result, turns = self._result, self._turns
        for sequence, entry in self._whole_prompts:
            if whole := self._pool(sequence, entry) if entry.is_pooled else self._score_prompt(sequence, entry):
                result.outcomes[sequence.id] = [whole]
        sampled = self._sampled.cpu() if turns else None
        result.seconds = time.monotonic() - self._started
        while sampled is not None:
            accepted: list[_Turn] = []
            for turn, outcome in zip(turns, self._read(turns, sampled), strict=True):
                result.outcomes.setdefault(turn.sequence.id, []).append(outcome)
                if isinstance(outcome, SampledToken):
                    turn.sequence.append(outcome.token_id)
                    if turn.draft_token_ids[:1] == (outcome.token_id,):
                        accepted.append(_Turn(turn.sequence, turn.row + 1, turn.draft_token_ids[1:]))
            turns, sampled = accepted, self._sample(accepted).cpu() if accepted else None
        return result

    def _sample(self, turns: list[_Turn]) -> Tensor:
        """Returns the tokens, then any table of log-probabilities, as one tensor: one copy brings all back."""
        first, last, sequences = turns[0].row, turns[-1].row, [turn.sequence for turn in turns]
        if last - first + 1 == len(turns):
            logits = self._logits[first : last + 1]
        else:
            logits = self._logits.index_select(0, upload([turn.row for turn in turns], self._logits.device))
        if not (tops := _wanted_logprobs(turns)):
            return sample(logits, sequences, self._token_table)
        rows = upload(list(tops), logits.device)
        raw = logits.index_select(0, rows).log_softmax(-1)  # the model's own, from before any penalty or temperature
        tokens = sample(logits, sequences, self._token_table)
        table = score_table(raw, tokens.index_select(0, rows).clamp(min=0), list(tops.values()))
        return torch.cat((tokens.float(), table.flatten()))

    def _read(self, turns: list[_Turn], sampled: Tensor) -> list[Outcome]:
        scores: dict[int, Tensor] = {}
        if tops := _wanted_logprobs(turns):
            sampled, table = sampled.tensor_split([len(turns)])
            scores = dict(zip(tops, table.view(len(tops), -1), strict=True))
        outcomes: list[Outcome] = []
        for index, (turn, token) in enumerate(zip(turns, map(int, sampled.tolist()), strict=True)):
            if token < 0:
                outcomes.append(failure(token, turn.sequence))
            else:
                logprobs = read_scores(scores[index], token, tops[index], self._tokenizer) if index in tops else None
                outcomes.append(SampledToken(token, logprobs))
        return outcomes

    def _pool(self, sequence: RunningSequence, entry: BatchEntry) -> Pooled | VlmError | None:
        assert sequence.request.pooler
        if not sequence.needs_every_position:
            sequence.hidden_states.clear()
        sequence.hidden_states.append(self._output.states(entry.rows).float().cpu())
        if entry.span.end < len(sequence.token_ids):
            return None
        pooled = sequence.request.pooler(torch.cat(sequence.hidden_states))
        return Pooled(pooled.numpy().copy()) if pooled.isfinite().all() else VlmError(NOT_FINITE)

    def _score_prompt(self, sequence: RunningSequence, entry: BatchEntry) -> VlmError | None:
        """Adds the log-probabilities of the prompt tokens that this chunk predicts."""
        span, top = entry.span, sequence.sampling.prompt_logprobs
        assert top is not None
        end = min(span.end, len(sequence.token_ids) - 1)
        for first in range(span.start, end, _SCORED_ROWS):
            targets = sequence.token_ids[first + 1 : min(end, first + _SCORED_ROWS) + 1]
            first_row = entry.first_row + first - span.start
            logits = self._output.logits(range(first_row, first_row + len(targets)))
            if not logits.sum().isfinite():
                return VlmError(NOT_FINITE)
            table = score_table(logits.log_softmax(-1), upload(targets, logits.device), [top]).cpu()
            scored = zip(table, targets, strict=True)
            sequence.prompt_logprobs += [read_scores(row, token, top, self._tokenizer) for row, token in scored]
        self._result.prompt_logprobs[sequence.id] = sequence.prompt_logprobs
        return None


def _wanted_logprobs(turns: list[_Turn]) -> dict[int, int]:
    return {index: top for index, turn in enumerate(turns) if (top := turn.sequence.sampling.logprobs) is not None}
