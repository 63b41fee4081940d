"""Grammar masks, allowed and banned tokens, and logit bias, for all the rows of a batch at once."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm.devices.batch import Indices
from vlm.devices.graphs import padded_size
from vlm.devices.transfer import upload
from vlm.engine import sequences
from vlm.engine.grammar_state import GrammarState, fill_masks
from vlm.engine.sequences import SampleRows

_Grammars = dict[int, GrammarState]  # by place among a step's samples


class _Bans:
    """The tokens that may not follow each run of one answer's tokens: bad words, and n-grams that it has had."""

    def __init__(self, bad_runs: Sequence[Sequence[int]], ngram_size: int) -> None:
        self._by_length: dict[int, dict[tuple[int, ...], list[int]]] = {}
        self._size, self._seen = ngram_size, 0
        for run in bad_runs:
            self._add(run)

    def after(self, answer: Indices, drafts: int) -> list[int]:
        """The answer's last `drafts` tokens may be wrong, so their n-grams are not kept."""
        size, end = self._size, len(answer)
        while size and self._seen + size <= end - drafts:
            self._add(answer[self._seen : self._seen + size].tolist())
            self._seen += 1
        drafted = (answer[at : at + size] for at in range(self._seen, end - size + 1) if size)
        banned = [int(run[-1]) for run in drafted if np.array_equal(run[:-1], answer[end - size + 1 :])]
        known = ((length, runs) for length, runs in self._by_length.items() if length <= end)
        return banned + [token for length, runs in known for token in runs.get(tuple(answer[end - length :]), ())]

    def _add(self, run: Sequence[int]) -> None:
        self._by_length.setdefault(len(run) - 1, {}).setdefault(tuple(run[:-1]), []).append(run[-1])


class Restrictions:
    """Keeps each row's rules, and turns them into a step's masks, at a bit for each token, and changes of logits."""

    def __init__(self, table: sequences.SequenceTable, device: torch.device, mask_bytes: int) -> None:
        self._table, self._device, self._mask_bytes, size = table, device, mask_bytes, len(table.ids)
        self._is_masked, self._has_list, self._has_bias, self._has_bans, self._excepts = np.zeros((5, size), np.bool_)
        self._min_lengths = np.zeros(size, np.int64)
        self._allowed: dict[int, Indices] = {}
        self._biases: dict[int, Indices] = {}
        self._bans: dict[int, _Bans] = {}

    def meet(self, sequence: sequences.Sequence) -> bool:
        """Reads a new row's rules, and says whether it has any."""
        row, request, sampling = sequence.row, sequence.request, sequence.request.sampling
        has_bans = bool(request.bad_token_runs or sampling.no_repeat_ngram_size)
        self._has_list[row] = bool(sampling.allowed_token_ids or request.forced)
        self._is_masked[row] = self._has_list[row] or sequence.grammar is not None
        self._has_bias[row] = bool(sampling.logit_bias)
        self._has_bans[row] = has_bans or (request.grammar and (request.thinks_first or sampling.min_tokens))
        self._excepts[row] = not (sampling.allowed_token_ids or sampling.logit_bias or has_bans)
        self._min_lengths[row] = len(request.prompt.token_ids) + sampling.min_tokens
        if sampling.allowed_token_ids:
            self._allowed[row] = self._bits(sampling.allowed_token_ids)
        self._biases[row] = np.array(list(sampling.logit_bias.items())).reshape(-1, 2)
        self._bans[row] = _Bans(request.bad_token_runs, sampling.no_repeat_ngram_size)
        return bool(self._is_masked[row] or self._has_bias[row] or has_bans or sampling.min_tokens)

    def prepare(self, samples: SampleRows) -> tuple[Callable[[Tensor], None], Hashable]:
        """Uploads what these rows need. Returns what changes their logits in place, and which parts that has."""
        rows, grammars = samples.rows, self._grammars(samples)
        masks, exceptions = self._masks(samples, grammars)
        is_early = samples.lengths < self._min_lengths[rows]
        parts = [self._bias(rows)] if self._has_bias[rows].any() else []
        parts += [self._banned(samples, grammars, is_early)] if (is_early | self._has_bans[rows]).any() else []
        changes = [self._changes(*part) for part in parts if len(part[0])]

        def restrict(logits: Tensor) -> None:
            if masks:
                _apply_masks(logits, *masks, exceptions)
            for places, tokens, amounts in changes:
                logits[places, tokens] += amounts

        return restrict, (bool(masks), exceptions is None, len(changes))

    def _grammars(self, samples: SampleRows) -> _Grammars:
        table, grammars = self._table, _Grammars()
        places = (table.has_grammar[samples.rows]).nonzero()[0]
        for place, row, depth, length in zip(places.tolist(), *(x[places].tolist() for x in samples), strict=True):
            if depth:
                grammars[place] = grammars[place - 1].after(int(table.tokens[row, length - 1]))
            else:
                grammars[place] = table.sequences[row].grammar
        return grammars

    def _masks(self, samples: SampleRows, grammars: _Grammars) -> tuple[tuple[Tensor, Tensor] | None, Tensor | None]:
        """Returns the masked rows' places and masks, and for each the tokens that pass if the model likes one best."""
        if not (count := len(places := self._is_masked[samples.rows].nonzero()[0])):
            return None, None
        table, rows, states = self._table, samples.rows[places], list(map(grammars.get, places.tolist()))
        bits = np.empty((padded_size(count), self._mask_bytes), np.uint8)
        excepted = fill_masks(states, bits)
        for index in self._has_list[rows].nonzero()[0].tolist():
            request = table.sequences[row := rows[index]].request
            generated = samples.lengths[places[index]] - table.prompt_lengths[row]
            if generated < len(request.forced):
                bits[index] = self._bits([request.forced[generated]])
            elif request.sampling.allowed_token_ids and not ((state := states[index]) and state.is_closing):
                bits[index] &= self._allowed[row]
        bits[count:], exceptions = bits[count - 1], None
        if excepted := {index: tokens for index, tokens in excepted.items() if self._excepts[rows[index]]}:
            padded = np.full((len(bits), padded_size(max(map(len, excepted.values())))), -1)
            for index, tokens in excepted.items():
                padded[index, : len(tokens)] = tokens
            padded[count:] = padded[count - 1]
            exceptions = upload(padded, self._device)
        return (self._padded(places), upload(bits, self._device)), exceptions

    def _bias(self, rows: Indices) -> tuple[Indices, Indices, Indices]:
        places = self._has_bias[rows].nonzero()[0]
        each = [self._biases[row] for row in rows[places].tolist()]
        tokens, amounts = np.concatenate(each).T
        return places.repeat(list(map(len, each))), tokens, amounts

    def _banned(self, samples: SampleRows, grammars: _Grammars, is_early: Indices) -> tuple[Indices, Indices, Indices]:
        table, (rows, depths, lengths) = self._table, samples
        places, columns = ((table.stop_ids[rows] >= 0) & is_early[:, None]).nonzero()
        found = [(places, table.stop_ids[rows[places], columns])]
        for place in self._has_bans[rows].nonzero()[0].tolist():
            sequence = table.sequences[row := rows[place]]
            tokens = self._bans[row].after(table.tokens[row, table.prompt_lengths[row] : lengths[place]], depths[place])
            if sequence.request.grammar and (is_early[place] or grammars[place].owes_answer):
                tokens += [*sequence.request.stop_ids, *sequence.request.eos_token_ids]  # it ends there in any case
            found.append((np.full(len(tokens), place), np.array(tokens, np.int64)))
        places, banned = np.concatenate(found, axis=1)
        return places, banned, np.full(len(places), -np.inf)

    def _changes(self, places: Indices, tokens: Indices, amounts: Indices) -> tuple[Tensor, Tensor, Tensor]:
        return self._padded(places), self._padded(tokens), self._padded(amounts, np.float32)

    def _padded(self, values: Indices, dtype: Any = np.int64) -> Tensor:
        """Uploads values in one of a few lengths. Padding repeats the last, so that it writes what that one does."""
        return upload(values.take(np.arange(padded_size(len(values))), mode="clip"), self._device, dtype)

    def _bits(self, token_ids: Sequence[int]) -> Indices:
        return np.packbits(np.bincount(token_ids, minlength=8 * self._mask_bytes) > 0, bitorder="little")


def _apply_masks(logits: Tensor, places: Tensor, bits: Tensor, exceptions: Tensor | None) -> None:
    masked = logits.index_select(0, places)
    forbidden = _unset_bits(bits.device).index_select(0, bits.flatten().int()).view(len(bits), -1)[:, : logits.shape[1]]
    if exceptions is not None:
        best = masked.argmax(1, keepdim=True)
        is_taken = (exceptions == best).any(1, keepdim=True) & forbidden.gather(1, best)
        forbidden = torch.where(is_taken, torch.arange(logits.shape[1], device=best.device) != best, forbidden)
    logits.index_copy_(0, places, masked.masked_fill_(forbidden, -torch.inf))


@cache
def _unset_bits(device: torch.device) -> Tensor:
    """Returns [256, 8]. Not every device can shift bytes, but all can look one up."""
    return upload(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little") == 0, device)
