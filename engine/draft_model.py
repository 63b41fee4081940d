"""A model that drafts: a smaller one with the same tokenizer, or a checkpoint's own multi-token head."""

import time
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from vlm.devices.batch import Chunk, ForwardBatch, Indices
from vlm.devices.layers import PoolShape
from vlm.engine.step_cost import StepCost
from vlm.models.model import Model
from vlm.models.native.token_head import TokenHead

_SLOTS, _LONGEST, CHUNK = 4, 8192, 512
_SURENESS = (0.3, 0.5, 0.7, 0.9)  # the edges between classes of the draft model's own probability
_FIRST_RATE, _FIRST_WEIGHT, _MEMORY = 0.7, 3.0, 0.98
_PROBING_SHARE = 0.01  # of the steps' time, while drafting does not pay


class Rate:
    """How often something has been right lately."""

    def __init__(self, first: float) -> None:
        self.value, self._weight = first, _FIRST_WEIGHT

    def observe(self, is_right: bool) -> None:
        self._weight = self._weight * _MEMORY + 1
        self.value += (is_right - self.value) / self._weight


@dataclass(eq=False)
class Slot:
    """One sequence's room in the draft model's cache. One state is that of `tokens`, and drafts use another."""

    row: int
    tokens: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    owner: int = 0
    last_step: int = -2
    state: Tensor | None = None  # a head's, after its last guess


class DraftModel:
    """The model with a cache of its own, and what is known of its speed and its accuracy.

    It catches up with a sequence only when it is asked for a draft, so it costs nothing while it is not.
    """

    def __init__(self, model: Model, vocab_size: int, context: int, block_size: int, most_tokens: int) -> None:
        """`vocab_size` counts the ids that both models have."""
        self._model, self.vocab_size, self.most_tokens = model, vocab_size, most_tokens
        self.context, self.has_failed = min(context, _LONGEST), False
        self.is_head = isinstance(model, TokenHead)
        self._has_states = any(spec.state_bytes for spec in model.cache_specs(block_size))
        each = -(-self.context // block_size)
        model.allocate_cache(PoolShape(_SLOTS * each, block_size, _SLOTS, self.context, states=2 * _SLOTS))
        self._blocks = np.arange(1 - each, 1 + _SLOTS * each).clip(0).reshape(-1, each)
        self._new_blocks = np.indices(self._blocks.shape).reshape(2, -1)
        self._slots, self._step, self._savings = [Slot(row) for row in range(1, _SLOTS + 1)], 0, 0.0
        self.cost, self.rate = StepCost(), Rate(_FIRST_RATE)
        self._rates = [Rate(edge) for edge in (*_SURENESS, 0.95)]

    def begin_step(self, seconds: float) -> None:
        """Notes that the engine is about to take a step of so many seconds."""
        self._step, self._savings = self._step + 1, self._savings + seconds * _PROBING_SHARE

    def can_afford_probe(self, seconds: float) -> bool:
        if is_affordable := self._savings >= seconds:
            self._savings = 0
        return is_affordable

    def slot_for(self, owner: int, text: Indices) -> tuple[Slot, int] | None:
        """Finds a slot that no other running sequence needs. Returns it, and how much of the text it has computed."""
        free = [slot for slot in self._slots if slot.owner == owner]
        free = free or [slot for slot in self._slots if slot.last_step < self._step - 1]
        found = [(slot, self._shared(slot.tokens, text)) for slot in free]
        return max(found, key=lambda pair: (pair[1], pair[0].last_step), default=None)

    def catch_up(self, slot: Slot, owner: int, text: Indices, start: int, scored: int, states: Tensor | None) -> Tensor:
        """Computes the text from `start` on. Returns the logits of up to `scored` of its last tokens.

        A head also takes the model's `states` before those tokens, of which there are at most CHUNK.
        """
        slot.state = states
        slot.tokens, slot.owner, slot.last_step, state = text[:0], owner, self._step, 2 * slot.row
        # The first chunk is the short one, so that the last has the most tokens to score.
        for end in reversed(range(len(text), start, -CHUNK)):
            logits, start = (
                self._forward(slot, text[start:end], start, (state, state), scored * (end == len(text))),
                end,
            )
        slot.tokens = text
        return logits

    def go_on(self, slot: Slot, token_id: int, drafted: int) -> Tensor:
        """Returns the logits after one more draft token, which so many have come before."""
        states = 2 * slot.row - bool(drafted), 2 * slot.row - 1
        return self._forward(slot, np.array([token_id]), len(slot.tokens) + drafted, states, 1)

    def guesses(self, logits: Tensor) -> list[tuple[int, Rate]]:
        """Returns each row's best token, and how often one that the model is so sure of has been right."""
        chances, token_ids = logits.softmax(-1).max(-1)
        classes = np.searchsorted(_SURENESS, chances.tolist()).tolist()
        return [(token_id, self._rates[own]) for token_id, own in zip(token_ids.tolist(), classes, strict=True)]

    def _shared(self, held: Indices, text: Indices) -> int:
        # The last token is always computed, for its logits.
        count = min(len(held), len(text) - 1)
        count = int(np.append(held[:count] == text[:count], False).argmin())
        return 0 if self._has_states and count < len(held) else count

    def _forward(self, slot: Slot, token_ids: Indices, start: int, states: tuple[int, int], scored: int) -> Tensor:
        count, started = len(token_ids), time.monotonic()
        batch = replace(
            ForwardBatch.of([Chunk(start, start + count, states=states)]),
            rows=np.array([slot.row]),
            token_ids=token_ids,
            blocks=self._blocks,
            window_blocks=self._blocks,
            new_blocks=self._new_blocks,
            is_decode=count == 1 and not self._new_blocks.size,
        )
        if isinstance(self._model, TokenHead) and slot.state is not None:
            output, slot.state = self._model.guess(batch, slot.state)
        else:
            output = self._model.forward(batch)
        self._new_blocks = self._new_blocks[:, :0]
        wanted = range(max(0, count - max(1, scored)), count)
        logits = output.recorded.logits[:1] if output.recorded and len(wanted) == 1 else output.logits(wanted)
        logits = logits[:, : self.vocab_size].cpu()  # which waits for the device
        self.cost.observe(count, time.monotonic() - started)
        return logits
