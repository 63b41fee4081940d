"""A sequence together with its sampling state, its text and its stop rules."""

import random
from collections import Counter
from collections.abc import Iterable

from torch import Tensor

from vlm.core.events import FinishReason, Listener, Token, TokenLogprobs
from vlm.core.requests import CALLER_SEPARATOR
from vlm.engine.detokenizer import Detokenizer, StopStrings
from vlm.engine.guesses import Guesser
from vlm.engine.sequence import Sequence
from vlm.models.processor import PreparedRequest, Processor

_LOOP_TOKENS, _LOOP_TURNS, _LONGEST_TURN = 256, 5, 128  # long enough that rules and empty table cells pass


class Answer(Sequence):
    def __init__(
        self, request: PreparedRequest, index: int, listener: Listener, processor: Processor, engine_seed: int | None
    ) -> None:
        sampling = request.sampling
        scores_prompt = index == 0 and sampling.prompt_logprobs is not None
        super().__init__(request.prompt, scores_prompt or bool(request.pooler and request.pooler.method != "last"))
        self.request, self.index, self.listener, self.sampling = request, index, listener, sampling
        # Its own stream of numbers, one a token, so that other requests cannot change what it draws.
        name = request.id.rpartition(CALLER_SEPARATOR)[2]
        seed = sampling.seed if sampling.seed is not None or engine_seed is None else f"{engine_seed}/{name}"
        self.random = random.Random(None if seed is None else f"{seed}/{index}")
        self.counts: Counter[int] = Counter()  # of generated tokens
        self.stop_ids = frozenset([*sampling.stop_token_ids, *(() if sampling.ignore_eos else processor.eos_token_ids)])
        self.prompt_logprobs: list[TokenLogprobs | None] | None = [None] if scores_prompt else None
        self.grammar = request.grammar.copy() if request.grammar else None
        # A grammar ends at an end token even under ignore_eos.
        self.ending_ids = self.stop_ids.union(processor.eos_token_ids if self.grammar else ())
        self.states: list[Tensor] = []  # for pooling, in chunks
        self.guesser: Guesser | None = None
        self.guesses: list[int] = []  # what this step computes past the last token
        self.first_scheduled: float | None = None
        self._usual_eos = () if sampling.ignore_eos else processor.eos_token_ids[:1]
        self._max_length = min(self.prompt_length + sampling.max_tokens, processor.context)
        tokenizer = processor.tokenizer
        skipped = tokenizer.special_ids if sampling.skip_special_tokens else ()
        self._detokenizer = Detokenizer(tokenizer.decode, request.prompt.token_ids, skipped)
        self._stop_strings = StopStrings(sampling.stop, sampling.include_stop_str_in_output)

    @property
    def room(self) -> int:
        return self._max_length - len(self)

    def resume(self, token_ids: Iterable[int]) -> bool:
        """Takes over what another replica generated, as if it had drawn it. False if that was the whole answer."""
        for token_id in token_ids:
            self.needs_every_position = False
            self.random.random()
            if self.append(token_id, None).finish_reason:
                return False
        return True

    def append(self, token_id: int, logprobs: TokenLogprobs | None) -> Token:
        self.token_ids.append(token_id)
        self.counts[token_id] += 1
        if self.guesser:
            self.guesser.learn(token_id)
        finish: FinishReason | None = None
        reason: str | int | None = None
        is_stop_id = token_id in self.stop_ids
        if is_stop_id:
            finish, reason = "stop", None if token_id in self._usual_eos else token_id
        elif self.grammar and self.grammar.advance(token_id):
            finish = "stop"  # nothing but an end token could follow
        elif len(self) >= self._max_length:
            finish = "length"
        elif self.sampling.loop_guard and self._is_looping():
            finish = "repetition"
        text = ""
        if self.sampling.detokenize:
            if not is_stop_id or self.sampling.include_stop_str_in_output:
                text = self._detokenizer.add(token_id)
            if finish:
                text += self._detokenizer.flush()
            text, stop = self._stop_strings.add(text, may_stop=self.generated > self.sampling.min_tokens)
            if stop:
                finish, reason = "stop", stop
            elif finish:
                text += self._stop_strings.flush()
        return Token(self.index, token_id, text, logprobs, finish, reason)

    def _is_looping(self) -> bool:
        if self.generated % 16 or self.generated <= self.sampling.min_tokens:
            return False
        ids = self.token_ids
        stretches = ((turn, max(_LOOP_TOKENS, _LOOP_TURNS * turn)) for turn in range(1, _LONGEST_TURN + 1))
        return any(
            n <= self.generated and ids[-1] == ids[-1 - turn] and ids[-n:-turn] == ids[turn - n :]
            for turn, n in stretches
        )
