"""Proposes what a draft model would write next in a sequence. The model runs only if that pays."""

import logging
import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from vlm.core.errors import summary
from vlm.devices.batch import Chunk, ForwardBatch
from vlm.devices.transfer import upload
from vlm.engine.draft_model import CHUNK, CachedDraftModel, DraftModel
from vlm.engine.sequences import SequenceTable
from vlm.engine.step_cost import FadingMean

logger = logging.getLogger(__name__)

# Takes a token's chance and the seconds that drafting it would take, and says whether that beats the step without it.
Pays = Callable[[float, float], bool]
Guess = tuple[int, FadingMean]
_PROBED_TOKENS = 16
_EXPECTED_TOKENS = 64  # that an answer still has, unless it is longer than that already
_IDLE_STATES = 64  # that are kept for a head which is not running


class _Passes(NamedTuple):
    """How the draft model gets to the end of the sequence, and beyond."""

    backlog: int  # the tokens that its first pass must compute
    catch_up: Callable[[int], Tensor]  # returns the logits of up to so many last tokens
    go_on: Callable[[int, int], Tensor]  # takes a draft token, and how many came before it


class ModelProposer(ABC):
    """Decides when a draft model runs for one sequence, and learns how often it is right."""

    def __init__(self, draft: DraftModel, table: SequenceTable, row: int, pays: Pays) -> None:
        sequence = table.sequences[row]
        self._draft, self._table, self._row, self._id, self._pays = draft, table, row, sequence.id, pays
        token_ids = np.array(sequence.prompt.token_ids, np.int64)
        for placed in sequence.prompt.encoder_inputs:
            token_ids[placed.start : placed.end] = draft.vocab_size
        self._token_ids: list[int] = token_ids.tolist()
        self._text = array("q", token_ids[token_ids < draft.vocab_size].tobytes())  # all that it sees of those
        self._generated, self._most_tokens, self._expected = 0, sequence.request.sampling.max_tokens, list[Guess]()
        self._states: Tensor | None = None  # the model's final ones, from the position `_first` on
        self._first = self._taken = 0  # a head has had those before `_taken`

    @property
    def chance(self) -> float:
        """That of a first draft token, before the model has run. It errs upwards, so a few misses do not stop it."""
        rate = self._draft.rate
        return min(1, rate.value + 0.5 / math.sqrt(rate.weight))

    def observe(self, token_id: int) -> None:
        self._generated += 1
        self._token_ids.append(token_id)
        if token_id < self._draft.vocab_size:
            self._text.append(token_id)
        if self._expected and not self._learn(self._expected.pop(0), token_id):
            self._expected = []

    def keep(self, start: int, states: Tensor) -> None:
        """Takes the model's final states from this position on, in place of any that wrong drafts left there."""
        end, most, held = start + len(states), max(_IDLE_STATES, min(CHUNK, len(states))), self._states
        if held is not None and (begin := max(self._first, self._taken)) < start <= self._first + len(held):
            states = torch.cat((held[begin - self._first : start - self._first], states))
        self._states = states[-most:].clone()
        self._first = end - len(self._states)

    def is_promising(self) -> bool:
        with self._guarded():
            return self._worthwhile_passes() is not None
        return False

    def propose(self) -> Iterator[tuple[int, float]]:
        draft = self._draft
        with self._guarded():
            if not (passes := self._worthwhile_passes()):
                return
            logits, chance = passes.catch_up(1), 1.0
            for drafted in range(draft.most_tokens):
                self._expected.append(guess := self._guess(logits))
                yield guess[0], (chance := chance * guess[1].value)
                if drafted + 1 == draft.most_tokens or not self._pays(chance * self.chance, draft.cost.seconds(1)):
                    return
                logits = passes.go_on(guess[0], drafted)

    @abstractmethod
    def _passes(self) -> _Passes | None:
        """Returns None if the model cannot draft for this sequence now."""

    def _worthwhile_passes(self) -> _Passes | None:
        """Where drafting would not pay, it may spend one pass on learning whether that is still so."""
        draft, each, self._expected = self._draft, self._draft.cost.seconds(1), []
        is_worth_a_look = self._pays(self.chance, each) or not self._generated % _PROBED_TOKENS
        if draft.has_failed or not is_worth_a_look or not (passes := self._passes()):
            return None
        behind = draft.cost.seconds(passes.backlog) - each  # which the rest of the answer must pay for
        left = min(self._most_tokens - self._generated, max(_EXPECTED_TOKENS, self._generated))
        if self._pays(self.chance, each + behind / left):
            return passes
        if self._generated >= _PROBED_TOKENS and draft.can_afford_probe(each + behind):
            *guesses, upcoming = draft.guesses(passes.catch_up(_PROBED_TOKENS))
            for guess, token_id in zip(guesses, self._text[len(self._text) - len(guesses) :], strict=True):
                self._learn(guess, token_id)
            self._expected = [upcoming]
        return None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the answers do not depend on it
            self._draft.has_failed = True
            logger.warning("The draft model failed, and is no longer used: %s.", summary(error))

    def _guess(self, logits: Tensor) -> Guess:
        return self._draft.guesses(logits)[0]

    def _learn(self, guess: Guess, token_id: int) -> bool:
        for rate in (self._draft.rate, guess[1]):
            rate.observe(guess[0] == token_id)
        return guess[0] == token_id

    def _states_from(self, first: int) -> Tensor | None:
        """Returns the model's states from this position to the one that gave the last token, if all are here."""
        end, states = len(self._token_ids) - 1, self._states
        if states is None or not self._first <= first < end <= self._first + len(states):
            return None
        return states[first - self._first : end - self._first]


class SmallerModelProposer(ModelProposer):
    """Drafts with a smaller model, from the text of the prompt and of the answer."""

    _draft: CachedDraftModel

    def _passes(self) -> _Passes | None:
        draft, text = self._draft, np.array(self._text)
        slots = draft.slots_for(self._id) if 0 < len(text) < draft.context - draft.most_tokens else []
        if not (found := [(draft.computed(slot, text), slot) for slot in slots]):
            return None
        start, slot = max(found, key=lambda pair: (pair[0], pair[1].last_step))
        catch_up = partial(draft.catch_up, slot, self._id, text, start, states=None)
        return _Passes(len(text) - start, catch_up, partial(draft.go_on, slot))


class HeadProposer(ModelProposer):
    """Drafts with the model's own head. It goes without the states that came from a cache, or that it let pass."""

    _draft: CachedDraftModel

    def _passes(self) -> _Passes | None:
        draft, first = self._draft, max(self._first, self._taken)
        states, following = self._states_from(first), np.array(self._token_ids[first + 1 :])
        if states is None or following[-1] >= draft.vocab_size or not (slots := draft.slots_for(self._id)):
            return None
        if not (is_text := following < draft.vocab_size).all():
            following, states = following[is_text], states.index_select(0, upload(is_text.nonzero()[0], states.device))
        slot, room = slots[0], draft.context - draft.most_tokens - len(following)
        earlier = slot.tokens if slot.owner == self._id and len(slot.tokens) < room else following[:0]

        def catch_up(scored: int) -> Tensor:
            self._taken = len(self._token_ids) - 1
            return draft.catch_up(slot, self._id, np.append(earlier, following), len(earlier), scored, states)

        return _Passes(len(following), catch_up, partial(draft.go_on, slot)) if room > 0 else None


class AssistantProposer(ModelProposer):
    """Drafts with an assistant, which reads the model's own cache, images included, and so is never behind."""

    def _passes(self) -> _Passes | None:
        table, last = self._table, len(self._token_ids) - 1
        if (state := self._states_from(last - 1)) is None:
            return None

        def run(token_id: int, _: int = 0) -> Tensor:
            nonlocal state
            batch = replace(
                ForwardBatch.of([Chunk(last - 1, last)]),  # the last token itself is not in the cache yet
                rows=np.array([self._row]),
                token_ids=np.array([token_id]),
                rope_positions=np.array([[last]]),
                blocks=table.blocks[0],
                window_blocks=table.blocks[1],
                new_blocks=np.zeros((2, 0), np.int64),
                is_decode=True,
            )
            logits, state = self._draft.forward(batch, 1, state)
            return logits

        return _Passes(1, lambda _: run(self._token_ids[-1]), run)


def model_proposer(draft: DraftModel, table: SequenceTable, row: int, pays: Pays) -> ModelProposer:
    if not isinstance(draft, CachedDraftModel):
        return AssistantProposer(draft, table, row, pays)
    return (HeadProposer if draft.is_head else SmallerModelProposer)(draft, table, row, pays)
