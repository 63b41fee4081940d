"""A model that drafts: a smaller one with the same tokenizer, a checkpoint's multi-token head, or an assistant."""

import time
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from vlm.devices.batch import Chunk, ForwardBatch, Indices
from vlm.devices.layers import PoolShape
from vlm.engine.step_cost import FadingMean, StepCost
from vlm.models.model import Model
from vlm.models.native.token_head import Head

SLOTS, CHUNK, _LONGEST = 4, 512, 8192
_SURENESS = (0.3, 0.5, 0.7, 0.9)  # the edges between classes of the draft model's own probability
_FIRST_RATE, _FIRST_WEIGHT = 0.7, 3.0
_PROBING_SHARE = 0.01  # of the steps' time, while drafting does not pay


class DraftModel:
    """The model, and what is known of its speed and its accuracy."""

    def __init__(self, model: Model, vocab_size: int, most_tokens: int) -> None:
        """`vocab_size` counts the ids that both models have."""
        self._model, self.vocab_size, self.most_tokens = model, vocab_size, most_tokens
        self.is_head, self.has_failed = isinstance(model, Head), False
        self.description = model.description if isinstance(model, Head) else "a draft model"
        self.step, self._savings = 0, 0.0
        self.cost, self.rate = StepCost(), FadingMean(_FIRST_RATE, _FIRST_WEIGHT)
        self._rates = [FadingMean(edge, _FIRST_WEIGHT) for edge in (*_SURENESS, 0.95)]

    def begin_step(self, seconds: float) -> None:
        """Notes that the engine is about to take a step of so many seconds."""
        self.step, self._savings = self.step + 1, self._savings + seconds * _PROBING_SHARE

    def can_afford_probe(self, seconds: float) -> bool:
        if is_affordable := self._savings >= seconds:
            self._savings = 0
        return is_affordable

    def forward(self, batch: ForwardBatch, scored: int, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Runs one sequence's step. Returns the logits of up to `scored` last tokens, and a head's next state."""
        count, started = batch.tokens, time.monotonic()
        if isinstance(self._model, Head) and states is not None:
            output, states = self._model.guess(batch, states)
        else:
            output = self._model.forward(batch)
        wanted = range(max(0, count - max(1, scored)), count)
        logits = output.recorded.logits[:1] if output.recorded and len(wanted) == 1 else output.best_logits(wanted)
        logits = logits[:, : self.vocab_size].cpu()  # which waits for the device
        self.cost.observe(count, time.monotonic() - started)
        return logits, states

    def guesses(self, logits: Tensor) -> list[tuple[int, FadingMean]]:
        """Returns each row's best token, and how often one that the model is so sure of has been right."""
        chances, token_ids = logits.softmax(-1).max(-1)
        classes = np.searchsorted(_SURENESS, chances.tolist()).tolist()
        return [(token_id, self._rates[own]) for token_id, own in zip(token_ids.tolist(), classes, strict=True)]


@dataclass(eq=False)
class Slot:
    """One sequence's room in the draft model's cache. One state is that of `tokens`, and drafts use another."""

    row: int
    tokens: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    owner: int = 0
    last_step: int = -2
    state: Tensor | None = None  # a head's, after its last guess


class CachedDraftModel(DraftModel):
    """One with a cache of its own. It catches up with a sequence only when it is asked for a draft."""

    def __init__(self, model: Model, vocab_size: int, most_tokens: int, context: int, block_size: int) -> None:
        super().__init__(model, vocab_size, most_tokens)
        self.context = min(context, _LONGEST)
        self._has_states = any(spec.state_bytes for spec in model.cache_specs(block_size))
        each = -(-self.context // block_size)
        model.allocate_cache(PoolShape(SLOTS * each, block_size, SLOTS, self.context, states=2 * SLOTS))
        self._blocks = np.arange(1 - each, 1 + SLOTS * each).clip(0).reshape(-1, each)
        self._new_blocks = np.indices(self._blocks.shape).reshape(2, -1)
        self._slots = [Slot(row) for row in range(1, SLOTS + 1)]

    def slots_for(self, owner: int) -> list[Slot]:
        """Returns a sequence's own slot, or else those that no running sequence needs."""
        owned = [slot for slot in self._slots if slot.owner == owner]
        return owned or [slot for slot in self._slots if slot.last_step < self.step - 1]

    def computed(self, slot: Slot, text: Indices) -> int:
        """Returns how much of the text a slot can continue from. The last token is left, for its logits."""
        count = min(len(slot.tokens), len(text) - 1)
        count = int(np.append(slot.tokens[:count] == text[:count], False).argmin())
        return 0 if self._has_states and count < len(slot.tokens) else count

    def catch_up(self, slot: Slot, owner: int, text: Indices, start: int, scored: int, states: Tensor | None) -> Tensor:
        """Computes the text from `start` on. Returns the logits of up to `scored` of its last tokens.

        A head also takes the model's `states` before those tokens, of which there are at most CHUNK.
        """
        slot.state = states
        slot.tokens, slot.owner, slot.last_step, state = text[:0], owner, self.step, 2 * slot.row
        # The first chunk is the short one, so that the last has the most tokens to score.
        for end in reversed(range(len(text), start, -CHUNK)):
            logits = self._run(slot, text[start:end], start, (state, state), scored * (end == len(text)))
            start = end
        slot.tokens = text
        return logits

    def go_on(self, slot: Slot, token_id: int, drafted: int) -> Tensor:
        """Returns the logits after one more draft token, which so many have come before."""
        states = 2 * slot.row - bool(drafted), 2 * slot.row - 1
        return self._run(slot, np.array([token_id]), len(slot.tokens) + drafted, states, 1)

    def _run(self, slot: Slot, token_ids: Indices, start: int, states: tuple[int, int], scored: int) -> Tensor:
        batch = replace(
            ForwardBatch.of([Chunk(start, start + len(token_ids), states=states)]),
            rows=np.array([slot.row]),
            token_ids=token_ids,
            blocks=self._blocks,
            window_blocks=self._blocks,
            new_blocks=self._new_blocks,
            is_decode=len(token_ids) == 1 and not self._new_blocks.size,
        )
        logits, slot.state = self.forward(batch, scored, slot.state)
        self._new_blocks = self._new_blocks[:, :0]
        return logits
