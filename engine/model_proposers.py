"""Proposes what a draft model would write next in a sequence. The model sees only text, and runs only if that pays."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm.core.errors import summary
from vlm.devices.batch import Indices
from vlm.devices.transfer import upload
from vlm.engine.draft_model import CHUNK, DraftModel, Rate, Slot
from vlm.engine.sequences import Sequence

logger = logging.getLogger(__name__)

# Takes a token's chance and the seconds that drafting it would take, and says whether that beats the step without it.
Pays = Callable[[float, float], bool]
Guess = tuple[int, Rate]
_PROBED_TOKENS = 16
_EXPECTED_TOKENS = 64  # that an answer still has, unless it is longer than that already
_IDLE_STATES = 64  # that are kept for a head which is not running


class _CatchUp(NamedTuple):
    """What the draft model must compute before it can guess: the text from `start` on."""

    slot: Slot
    text: Indices
    start: int
    states: Tensor | None = None


class ModelProposer:
    """Drafts with a smaller model, from the text of the prompt and of the answer."""

    def __init__(self, draft: DraftModel, sequence: Sequence, pays: Pays) -> None:
        self._draft, self._id, self._pays = draft, sequence.id, pays
        token_ids = np.array(sequence.prompt.token_ids)
        for placed in sequence.prompt.encoder_inputs:
            token_ids[placed.start : placed.end] = draft.vocab_size
        self._token_ids: list[int] = token_ids.tolist()  # of which it sees those within its vocabulary
        self._generated, self._most_tokens, self._expected = 0, sequence.request.sampling.max_tokens, list[Guess]()

    @property
    def chance(self) -> float:
        """That of a first draft token, before the model has run."""
        return self._draft.rate.value

    def observe(self, token_id: int) -> None:
        self._generated += 1
        self._token_ids.append(token_id)
        if self._expected and not self._learn(self._expected.pop(0), token_id):
            self._expected = []

    def propose(self) -> Iterator[tuple[int, float]]:
        self._expected = []
        try:
            if not self._draft.has_failed and self._is_worth_a_look() and (work := self._catch_up()):
                yield from self._tokens(work)
        except Exception as error:  # the answers do not depend on it
            self._draft.has_failed = True
            logger.warning("The draft model failed, and is no longer used: %s.", summary(error))

    def _is_worth_a_look(self) -> bool:
        return self._pays(self.chance, self._draft.cost.seconds(1)) or not self._generated % _PROBED_TOKENS

    def _catch_up(self) -> _CatchUp | None:
        draft, token_ids = self._draft, np.array(self._token_ids)
        text = token_ids[token_ids < draft.vocab_size]
        found = draft.slot_for(self._id, text) if 0 < len(text) < draft.context - draft.most_tokens else None
        return found and _CatchUp(found[0], text, found[1])

    def _run(self, work: _CatchUp, scored: int) -> Tensor:
        return self._draft.catch_up(work.slot, self._id, work.text, work.start, scored, work.states)

    def _tokens(self, work: _CatchUp) -> Iterator[tuple[int, float]]:
        draft, each = self._draft, self._draft.cost.seconds(1)
        behind = draft.cost.seconds(len(work.text) - work.start) - each  # which the rest of the answer must pay for
        left = min(self._most_tokens - self._generated, max(_EXPECTED_TOKENS, self._generated))
        if not self._pays(self.chance, each + behind / left):
            if self._generated >= _PROBED_TOKENS and draft.can_afford_probe(each + behind):
                # One pass over the end of the answer shows what drafting would have gained.
                guesses = draft.guesses(self._run(work, _PROBED_TOKENS))[:-1]
                for guess, token_id in zip(guesses, work.text[len(work.text) - len(guesses) :].tolist(), strict=True):
                    self._learn(guess, token_id)
            return
        logits, chance = self._run(work, 1), 1.0
        for drafted in range(draft.most_tokens):
            self._expected.append(guess := self._guess(logits))
            yield guess[0], (chance := chance * guess[1].value)
            if drafted + 1 == draft.most_tokens or not self._pays(chance * self.chance, each):
                return
            logits = draft.go_on(work.slot, guess[0], drafted)

    def _guess(self, logits: Tensor) -> Guess:
        return self._draft.guesses(logits)[0]

    def _learn(self, guess: Guess, token_id: int) -> bool:
        for rate in (self._draft.rate, guess[1]):
            rate.observe(guess[0] == token_id)
        return guess[0] == token_id


class HeadProposer(ModelProposer):
    """Drafts with the model's own head. It goes without the states that came from a cache, or that it let pass."""

    _states: Tensor | None = None  # the model's, from the position `_first` on
    _first = _taken = 0  # the head has had the states before `_taken`

    def keep(self, start: int, states: Tensor) -> None:
        """Takes the model's final states from this position on, in place of any that wrong drafts left there."""
        end, most, held = start + len(states), max(_IDLE_STATES, min(CHUNK, len(states))), self._states
        if held is not None and (begin := max(self._first, self._taken)) < start <= self._first + len(held):
            states = torch.cat((held[begin - self._first : start - self._first], states))
        self._states = states[-most:].clone()
        self._first = end - len(self._states)

    def _catch_up(self) -> _CatchUp | None:
        draft, states, first = self._draft, self._states, max(self._first, self._taken)
        if states is None or not first < len(self._token_ids) - 1 <= self._first + len(states):
            return None
        following = np.array(self._token_ids[first + 1 :])
        if following[-1] >= draft.vocab_size or not (found := draft.slot_for(self._id, following)):
            return None
        slot, is_text, states = found[0], following < draft.vocab_size, states[first - self._first :][: len(following)]
        if not is_text.all():
            following, states = following[is_text], states.index_select(0, upload(is_text.nonzero()[0], states.device))
        has_room = len(slot.tokens) + len(following) + draft.most_tokens < draft.context
        earlier = slot.tokens if slot.owner == self._id and has_room else following[:0]
        if len(following) + draft.most_tokens >= draft.context:
            return None
        return _CatchUp(slot, np.append(earlier, following), len(earlier), states)

    def _run(self, work: _CatchUp, scored: int) -> Tensor:
        self._taken = len(self._token_ids) - 1
        return super()._run(work, scored)
