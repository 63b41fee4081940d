"""The scheduler's state for one sequence."""

import hashlib
from array import array
from collections.abc import Hashable, Sequence

from vlm.core.events import Token
from vlm.engine.proposers import GrammarProposer, NgramProposer, PredictionProposer, Proposer
from vlm.engine.step import NewSequence, SampledToken
from vlm.engine.stopping import StopChecker
from vlm.models.prepared import PlacedInput, PreparedPrompt
from vlm.models.prompts.processor import PreparedRequest


def extend_hashes(hashes: list[bytes], prompt: PreparedPrompt, token_ids: Sequence[int], size: int) -> list[bytes]:
    """Hashes each further full block. It covers the block before, the tokens, their media, the adapter and salt."""
    for start in range(len(hashes) * size, len(token_ids) - size + 1, size):
        digest = hashlib.sha256(hashes[-1] if hashes else prompt.adapter.to_bytes(8) + prompt.salt)
        digest.update(array("q", token_ids[start : start + size]))
        for placed in prompt.inputs_in(start, start + size):
            digest.update(placed.input.key + placed.start.to_bytes(8))
            if prompt.rope_positions is not None:  # a video's follow its speed
                digest.update(prompt.rope_positions[:, placed.start].tobytes())
        hashes.append(digest.digest())
    return hashes


class SequenceState:
    """One of a request's `n` answers: its tokens, how many of them are computed, and its blocks."""

    def __init__(
        self, id: int, request: PreparedRequest, index: int, stop_checker: StopChecker, spans: Sequence[range] = ()
    ) -> None:
        self.id, self.request, self.index, self.prompt = id, request, index, request.prompt
        self.stop_checker = stop_checker
        self._bidirectional_spans = spans
        self.token_ids = list(request.prompt.token_ids)
        self.reset()
        self.cached_tokens: int | None = None  # as of its first admission
        self.first_scheduled: float | None = None
        self.proposers: list[Proposer] = []
        self._hashes: list[bytes] = []

    def reset(self) -> None:
        """Forgets what was computed, and where."""
        # Prefill, chunks, prefix hits and decode all just move this counter.
        self.computed = 0
        self.awaited = 0  # 1 while the device has a next token that the host has not read. It counts in the length
        self.blocks: list[int] = []
        self.window_blocks: list[int] = []
        self.window_start = 0  # the windowed blocks before this one are released
        self.blocks_sent = self.window_blocks_sent = 0  # to the runner
        self.state = self.restored_state = 0  # its own recurrent state, and a shared one that the next step reads
        self.checkpoints: list[int] = []  # the positions ahead at which its state is to be kept

    def span_around(self, position: int) -> range | None:
        """Returns the bidirectional span that a cut at this position would split."""
        return next((span for span in self._bidirectional_spans if span.start < position < span.stop), None)

    def __len__(self) -> int:
        return len(self.token_ids) + self.awaited

    @property
    def generated(self) -> int:
        return len(self.token_ids) + self.awaited - len(self.prompt.token_ids)

    @property
    def is_decoding(self) -> bool:
        return len(self.prompt.token_ids) <= self.computed == len(self.token_ids) + self.awaited - 1

    @property
    def needs_every_position(self) -> bool:
        """Says whether the whole prompt must be computed, because its scores or its states are wanted."""
        if pooler := self.request.pooler:
            return pooler.method != "last"
        return self.index == self.generated == 0 and self.request.sampling.prompt_logprobs is not None

    def start_proposing(self) -> None:
        guide, prediction = self.stop_checker.guide, self.request.sampling.prediction
        self.proposers = [NgramProposer(self.token_ids), *([GrammarProposer(guide)] if guide else ())]
        if prediction:
            answer = self.token_ids[len(self.prompt.token_ids) :]
            self.proposers.append(PredictionProposer(prediction, self.stop_checker.tokenizer, answer))

    def append(self, sampled: SampledToken) -> Token:
        """Adds a token, and returns its event, which says whether the sequence is finished."""
        self.token_ids.append(sampled.token_id)
        for proposer in self.proposers:
            proposer.observe(sampled.token_id)
        text, finish_reason, stop_reason = self.stop_checker.add(self.token_ids)
        return Token(self.index, sampled.token_id, text, sampled.logprobs, finish_reason, stop_reason)

    def block_hashes(self, block_size: int) -> list[bytes]:
        return extend_hashes(self._hashes, self.prompt, self.token_ids, block_size)

    def encoder_key(self, placed: PlacedInput, is_shared: bool) -> Hashable:
        """Returns the name of an input's features. Unshared, they still last from one chunk to the next."""
        return placed.input.key if is_shared else (self.id, placed.start)

    def introduction(self) -> NewSequence:
        """Describes the sequence to the runner."""
        seed = self.request.seed
        return NewSequence(
            self.id,
            self.request,
            tuple(self.token_ids[len(self.prompt.token_ids) :]),
            None if seed is None else f"{seed}/{self.index}",
            self.stop_checker.ending_ids,
            self.needs_every_position,
        )
