"""From a step's hidden states to what each sequence gets: tokens, pooled states, or an error."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from vlm.core.errors import VlmError
from vlm.core.events import Pooled
from vlm.devices.top_p import CutOff
from vlm.devices.transfer import download, upload
from vlm.engine.persistent_batch import RunningSequence, TokenTable
from vlm.engine.sampler import NOT_FINITE, Sampler, failure
from vlm.engine.scores import read_scores, score_table
from vlm.engine.step import Outcome, SampledToken, SchedulerOutput, StepResult
from vlm.models.batch import BatchEntry, Output
from vlm.models.prompts.tokenizer import Tokenizer

_SCORED_ROWS = 64  # prompt positions whose logits exist at once


class _Turn(Struct, frozen=True):
    """A sequence whose next token is to be sampled."""

    sequence: RunningSequence
    row: int  # of the logits
    draft_token_ids: Sequence[int]  # those not checked yet


class _Round:
    """Samples one token for each turn. Making it uploads, `start` computes, and `wait` reads the outcomes."""

    tokens: Tensor
    _download: Callable[[], Tensor]

    def __init__(self, turns: list[_Turn], token_table: TokenTable, cut_off: CutOff) -> None:
        self.turns, sequences, device = turns, [turn.sequence for turn in turns], token_table.device
        self._sampler = Sampler(sequences, token_table, cut_off)
        is_dense = turns[-1].row - turns[0].row + 1 == len(turns)
        self._rows = None if is_dense else upload([turn.row for turn in turns], device)
        self._tops = {index: top for index, one in enumerate(sequences) if (top := one.sampling.logprobs) is not None}
        self._scored = upload(list(self._tops), device) if self._tops else None
        watched = [(row, token) for row, index in enumerate(self._tops) for token in sequences[index].request.watched]
        self._watched = upload(watched, device, np.int64) if watched else None

    def start(self, logits: Tensor, awaited: Tensor | None = None) -> None:
        first, last = self.turns[0].row, self.turns[-1].row
        logits = logits[first : last + 1] if self._rows is None else logits.index_select(0, self._rows)
        if self._scored is None:
            sampled = self.tokens = self._sampler(logits, awaited)
        else:
            raw = logits.index_select(0, self._scored).log_softmax(-1)  # from before any penalty or temperature
            self.tokens = self._sampler(logits, awaited)
            table = score_table(raw, self.tokens.index_select(0, self._scored).clamp(min=0), list(self._tops.values()))
            watched = () if self._watched is None else (raw[self._watched[:, 0], self._watched[:, 1]],)
            sampled = torch.cat((self.tokens.float(), table.flatten(), *watched))  # so that one copy brings all back
        self._download = download(sampled)

    def wait(self, tokenizer: Tokenizer) -> list[Outcome]:
        sampled, tops = self._download(), self._tops
        token_ids = sampled[: len(self.turns)].long().tolist()
        outcomes: list[Outcome] = list(map(SampledToken, token_ids))
        if tops:
            end = len(sampled) - (0 if self._watched is None else len(self._watched))
            values = iter(sampled[end:].tolist())
            for (index, top), row in zip(tops.items(), sampled[len(outcomes) : end].view(len(tops), -1), strict=True):
                watched = dict(zip(self.turns[index].sequence.request.watched, values, strict=False))
                if (token_id := token_ids[index]) >= 0:
                    outcomes[index] = SampledToken(token_id, read_scores(row, token_id, top, tokenizer, watched))
        if min(token_ids) < 0:
            for index, code in enumerate(token_ids):
                if code < 0:
                    outcomes[index] = failure(code, self.turns[index].sequence)
        return outcomes


class PendingResult:
    """A step that the device may still be working on."""

    _output: Output
    _logits: Tensor

    def __init__(self, batch: SchedulerOutput, token_table: TokenTable, cut_off: CutOff, tokenizer: Tokenizer) -> None:
        self.batch, self.result, self._started = batch, StepResult(), time.monotonic()
        self._token_table, self._cut_off, self._tokenizer = token_table, cut_off, tokenizer
        self._whole_prompts: list[tuple[RunningSequence, BatchEntry]] = []
        self._rows: list[int] = []
        self._round: _Round | None = None
        self._is_open = False

    def prepare(self, sequences: Sequence[RunningSequence], entries: Sequence[BatchEntry]) -> None:
        """Uploads what it takes to sample a token for each sequence that the step brings to its end."""
        turns, rows = [], self._rows
        for sequence, entry in zip(sequences, entries, strict=True):
            span, drafts = entry.span, entry.draft_token_ids
            if entry.is_pooled or entry.needs_every_position:
                self._whole_prompts.append((sequence, entry))
            if not entry.is_pooled and span.end >= len(sequence.token_ids):
                turns.append(_Turn(sequence, len(rows), drafts))
                end = entry.first_row + span.end - span.start
                rows += range(end - 1 - len(drafts), end)
        if turns:
            self._round = _Round(turns, self._token_table, self._cut_off)

    def start(self, output: Output, awaited: Tensor | None) -> None:
        self._output = output
        if self._round:
            self._logits = output.logits(self._rows)
            self._round.start(self._logits, awaited)

    def leave_open(self) -> bool:
        """Lets the next step start before this one's tokens are read, if nothing on the host needs them first."""
        turns = self._round.turns if self._round else []
        if not turns or self._whole_prompts or any([turn.sequence.reads_last_token for turn in turns]):  # noqa: C419
            return False
        for index, turn in enumerate(turns):
            turn.sequence.token_ids.append(-1 - index)
        self._is_open = True
        return True

    def awaited(self) -> Tensor:
        """Returns the tokens of an open step, on the device. A sequence that failed gets 0, and is soon dropped."""
        assert self._round
        return self._round.tokens.clamp(min=0)

    @torch.inference_mode()
    def wait(self) -> StepResult:
        """Waits for the device, and returns the step's result.

        Draft tokens are checked from left to right, and the first mismatch discards the rest. Each token is sampled
        just as it would be in a step of its own.
        """
        result, sampling = self.result, self._round
        for sequence, entry in self._whole_prompts:
            if whole := self._pool(sequence, entry) if entry.is_pooled else self._score_prompt(sequence, entry):
                result.outcomes[sequence.id] = [whole]
        while sampling:
            accepted, outcomes = [], sampling.wait(self._tokenizer)
            result.seconds = result.seconds or time.monotonic() - self._started
            for turn, outcome in zip(sampling.turns, outcomes, strict=True):
                sequence, drafts = turn.sequence, turn.draft_token_ids
                result.outcomes.setdefault(sequence.id, []).append(outcome)
                if isinstance(outcome, SampledToken):
                    if self._is_open:
                        sequence.token_ids.pop()
                    sequence.append(outcome.token_id)
                    if drafts and drafts[0] == outcome.token_id:
                        accepted.append(_Turn(sequence, turn.row + 1, drafts[1:]))
            if sampling := _Round(accepted, self._token_table, self._cut_off) if accepted else None:
                sampling.start(self._logits)
        result.seconds = result.seconds or time.monotonic() - self._started
        return result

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
        self.result.prompt_logprobs[sequence.id] = sequence.prompt_logprobs
        return None
