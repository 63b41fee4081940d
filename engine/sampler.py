"""Chooses the next tokens, in vLLM's order: masks and bias, penalties, temperature, min_p, top_k, top_p."""

import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vlm.core.errors import InputError, VlmError
from vlm.devices.batch import SAMPLING_FIELDS, Indices
from vlm.devices.graphs import Graphs
from vlm.devices.kernels import Kernels
from vlm.devices.sampling import draw
from vlm.devices.transfer import StagingBuffer, download, is_free_to_read, upload
from vlm.engine.output import Scores
from vlm.engine.penalties import Penalties
from vlm.engine.restrictions import Restrictions
from vlm.engine.scores import ScoreReader
from vlm.engine.sequences import MOST_DRAFTS, SampleRows, Sequence, SequenceTable

# Waits for the device. Returns a token id or a negative code for `failure`, and any scores, by sample row.
Sampled = Callable[[], tuple[Indices, dict[int, Scores]]]
NOT_FINITE = "The model's logits are not finite. In float16 they may have overflowed: try bfloat16 or float32."

_NOT_FINITE, _DEAD_END = -1, -2
_BELOW_ONE, _UNIFORMS_AHEAD = 1 - 2**-24, 256
_DRAWS, _MIN_P, _TOP_P, _PENALISED, _COUNTED, _RESTRICTED, _SCORED = (1 << bit for bit in range(7))


class Sampler:
    """Samples for the rows of a table. It reads a row's settings once, when it first meets its sequence.

    A step runs what any of its rows needs on all of them, which the others' settings leave as they are.
    """

    def __init__(self, table: SequenceTable, kernels: Kernels, mask_bytes: int) -> None:
        self.table, self._device, self._cut_off, size = table, kernels.device, kernels.top_p, len(table.ids)
        # By row, and then those that follow draft tokens.
        self.last_tokens = torch.zeros(size + MOST_DRAFTS, dtype=torch.int64, device=self._device)
        self._staging, recorder = StagingBuffer(self._device), kernels.sampler_graphs
        self._graphs = Graphs(recorder, self._staging, "Sampling runs") if recorder else None
        self._restrictions = Restrictions(table, self._device, mask_bytes)
        self._penalties = Penalties(table, self._device)
        self._ids, self._needs, self._top_ks, self._drawn_up_to = np.zeros((4, size), np.int64)
        self._settings = np.zeros((size, SAMPLING_FIELDS), np.float32)
        # Each row has its own stream of numbers, one a token, so that other requests cannot change what it draws.
        self._streams: dict[int, random.Random] = {}
        self._uniforms = np.zeros((size, 2, _UNIFORMS_AHEAD), np.float32)  # a step that fails goes back by one

    def settings(self, samples: SampleRows) -> Indices:
        """Returns each sample's slot in `last_tokens`, a uniform number, the temperature, min_p, top_k and top_p.

        None depends on the last step's tokens, so they can go to the device with a step that starts before those.
        """
        settings: Indices = self._settings[rows := self._met(samples.rows)]
        settings[:, 0] = self._slots(samples)
        if settings[:, 2].any():
            settings[:, 1] = self._uniforms_at(rows, samples.lengths - self.table.prompt_lengths[rows])
        return settings

    def takes_only_best(self, rows: Indices) -> bool:
        """Says whether nothing matters to these rows but which logit is the largest."""
        return not self._needs[self._met(rows)].any()

    def __call__(self, logits: Tensor, samples: SampleRows, recorded: Tensor | None = None) -> Sampled:
        """Starts to sample a token for each row of `logits`, which it changes.

        `recorded` has their settings, if a recorded step has left those and the logits where a graph may find them.
        """
        given, rows, slots = self.settings(samples) if recorded is None else None, samples.rows, self._slots(samples)
        needs, top_k = int(np.bitwise_or.reduce(self._needs[rows])), int(self._top_ks[rows].max())
        with self._staging:
            settings = upload(given, self._device) if recorded is None else recorded
            restrict, restrictions = self._restrictions.prepare(samples) if needs & _RESTRICTED else (None, None)
            penalise, widths = self._penalties.prepare(samples) if needs & _PENALISED else (None, None)
            is_scored = self._needs[rows] & _SCORED
            reader = ScoreReader(self.table, rows, slots, is_scored, self._device) if needs & _SCORED else None

        def work() -> None:
            is_finite = _is_finite(logits)
            if restrict:
                restrict(logits)
            if penalise:
                penalise(logits, bool(needs & _COUNTED))
            best, tokens = _likeliest(logits)
            if needs & _DRAWS:
                uniforms, filters, cut_off = settings[:, 1], settings[:, 2:], self._cut_off if needs & _TOP_P else None
                tokens = draw(
                    logits.sub_(best[:, None]), tokens, filters, uniforms, bool(needs & _MIN_P), top_k, cut_off
                )
            tokens.masked_fill_(best == -torch.inf, _DEAD_END).masked_fill_(~is_finite, _NOT_FINITE)
            self.last_tokens.index_copy_(0, settings[:, 0].long(), tokens)

        if reader:
            return reader.around(work, logits, self.last_tokens)
        if self._graphs and recorded is not None:
            self._graphs.run((len(rows), needs, top_k, restrictions, widths), work)
        else:
            work()
        return partial(_tokens, download(self.last_tokens), slots)

    def _slots(self, samples: SampleRows) -> Indices:
        follows_draft = samples.depths > 0
        return np.where(follows_draft, len(self._ids) - 1 + follows_draft.cumsum(), samples.rows)

    def _met(self, rows: Indices) -> Indices:
        if len(new := rows[self._ids[rows] != self.table.ids[rows]]):
            self._meet(np.unique(new))
        return rows

    def _meet(self, rows: Indices) -> None:
        for row in rows.tolist():
            sequence = self.table.sequences[row]
            sampling, seed = sequence.request.sampling, sequence.request.seed
            is_counted = sampling.frequency_penalty or sampling.presence_penalty
            needs = {
                _DRAWS: sampling.temperature,
                _MIN_P: sampling.min_p,
                _TOP_P: sampling.top_p < 1,
                _PENALISED: is_counted or sampling.repetition_penalty != 1,
                _COUNTED: is_counted,
                _RESTRICTED: self._restrictions.meet(sequence),
                _SCORED: sampling.logprobs is not None,
            }
            self._needs[row] = sum(need for need, is_on in needs.items() if is_on)
            self._top_ks[row], self._drawn_up_to[row] = min(sampling.top_k, 2**24), 0 if sampling.temperature else 2**62
            self._settings[row] = 0, 0, sampling.temperature, sampling.min_p, self._top_ks[row], sampling.top_p
            if sampling.temperature:
                self._streams[row] = random.Random(None if seed is None else f"{seed}/{sequence.index}")
        self._penalties.meet(rows, self._needs[rows] & _PENALISED > 0)
        self._ids[rows] = self.table.ids[rows]  # last, since an upload may fail

    def _uniforms_at(self, rows: Indices, generated: Indices) -> Indices:
        while len(empty := rows[(generated >= self._drawn_up_to[rows]) & (rows > 0)]):
            empty = np.unique(empty)
            raw = b"".join([self._streams[row].randbytes(8 * _UNIFORMS_AHEAD) for row in empty.tolist()])
            # The very numbers that Random.random() would make of these words.
            high, low = np.frombuffer(raw, "<u4").reshape(len(empty), -1, 2).transpose(2, 0, 1)
            uniforms = np.minimum(((high >> 5) * 2.0**26 + (low >> 6)) / 2**53, _BELOW_ONE)
            self._uniforms[empty, self._drawn_up_to[empty] // _UNIFORMS_AHEAD % 2] = uniforms
            self._drawn_up_to[empty] += _UNIFORMS_AHEAD
        return self._uniforms[rows, generated // _UNIFORMS_AHEAD % 2, generated % _UNIFORMS_AHEAD]  # type: ignore[no-any-return]


def failure(code: int, sequence: Sequence) -> VlmError:
    if code == _NOT_FINITE:
        return VlmError(NOT_FINITE)
    if sequence.grammar and (problem := sequence.grammar.problem()):
        constraint = sequence.request.sampling.constraint
        return InputError(f"The {constraint} could not be followed: {problem}", constraint)
    return InputError("The request rules out every token.")


def _tokens(wait: Callable[[], Tensor], slots: Indices) -> tuple[Indices, dict[int, Scores]]:
    return wait().numpy()[slots], {}


def _is_finite(logits: Tensor) -> Tensor:
    if not is_free_to_read(logits):
        return logits.sum(-1).isfinite()
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.isfinite(logits.numpy().sum(-1)))  # NumPy's small operations cost far less


def _likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    if not is_free_to_read(logits):
        return logits.max(-1)
    tokens = (values := logits.numpy()).argmax(-1)  # many times faster than torch
    return torch.from_numpy(values[np.arange(len(values)), tokens]), torch.from_numpy(tokens)
