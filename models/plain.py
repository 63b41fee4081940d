"""The plain route: transformers' own `generate` and cache for each request, with the engine choosing the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from vlm.devices.kernels import Kernels
from vlm.devices.layers import PoolShape
from vlm.devices.transfer import upload
from vlm.models.architecture import Architecture
from vlm.models.batch import Batch, Features, Member, Model
from vlm.models.prepared import PreparedPrompt, PromptUnit, Unit
from vlm.models.pretrained import on_device


def neutral_generation(model: Any) -> Any:
    """Greedy, with no end token, beams or penalties of the checkpoint's own."""
    stored = model.generation_config
    starts = {name: getattr(stored, name, None) for name in ("bos_token_id", "decoder_start_token_id")}
    return GenerationConfig(**starts, pad_token_id=stored.pad_token_id or 0)


@dataclass(frozen=True)
class _Output:
    scores: dict[int, Tensor] = field(default_factory=dict)  # by row
    hidden: dict[int, Tensor] = field(default_factory=dict)  # by each member's first row

    def logits(self, rows: Sequence[int]) -> Tensor:
        return torch.stack([self.scores[row] for row in rows]).float()

    def states(self, rows: slice) -> Tensor:
        return self.hidden[rows.start]


def _ask_the_engine(_: Tensor, scores: Tensor) -> Tensor:
    """A logits processor that pauses `generate`. Greenlets share the thread, so the device keeps its one owner."""
    engine: Any = getcurrent().parent
    token_id = engine.switch(scores[0])
    return torch.full_like(scores, -torch.inf).index_fill_(1, upload([token_id], scores.device), 0)


class PlainModel(Model):
    route = "plain"
    reuses_prefixes = False

    def __init__(self, model: Any, architecture: Architecture, kernels: Kernels, devices: int) -> None:
        self._model, self._architecture, self.kernels, self._devices = model, architecture, kernels, devices
        if architecture.generates:
            model.generation_config = neutral_generation(model)
        # Code that we have not read may keep a request's state on the model.
        self.most_sequences = 1 if architecture.is_remote and architecture.generates else None
        self._stateful = [module for module in model.modules() if hasattr(module, "rope_deltas")]

    def block_bytes(self, block_size: int) -> list[int]:
        """transformers allocates the caches. Counting them as blocks keeps their total within the budget."""
        shape = self._architecture
        return [
            Kernels.block_bytes(self.kernels, -(-shape.layers // self._devices), shape.heads, block_size)
        ] * self._devices

    def allocate_cache(self, pool: PoolShape) -> None:
        self._context = pool.context

    def unbroken(self, prompt: PreparedPrompt) -> range:
        return range(len(prompt.token_ids))

    def encode(self, units: Sequence[Unit]) -> list[Features]:
        return [{} for _ in units]  # the model's own forward pass does

    def forward(self, batch: Batch) -> _Output:
        output = _Output()
        if not self._architecture.generates:
            self._encode_texts(batch.members, output)
            return output
        for member in batch.members:
            if member.span.start == 0 and (member.is_pooled or member.needs_every_position):
                whole = self._model(**self._inputs(member), use_cache=False, output_hidden_states=member.is_pooled)
                if member.is_pooled:
                    output.hidden[member.first_row] = whole.hidden_states[-1][0]
                    continue
                output.scores.update(enumerate(whole.logits[0], start=member.first_row))
            output.scores[member.rows.stop - 1] = self._advance(member)
        return output

    def _inputs(self, member: Member) -> dict[str, Any]:
        for placed in member.prompt.units:
            assert isinstance(placed.unit, PromptUnit)
            return on_device(placed.unit.inputs, self.kernels)
        token_ids = upload([member.prompt.token_ids], self.kernels.device)
        return {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}

    def _advance(self, member: Member) -> Tensor:
        """The logits after the span. A preempted sequence is fed its earlier tokens again."""
        state, length = member.state, len(member.prompt.token_ids)
        for module, deltas in zip(
            self._stateful, state.get("rope_deltas") or [None] * len(self._stateful), strict=True
        ):
            module.rope_deltas = deltas
        if member.span.start == 0:
            state["run"] = greenlet(self._model.generate)
            options = {"max_new_tokens": self._context - length, "logits_processor": [_ask_the_engine]}
            logits = state["run"].switch(**self._inputs(member), **options)
        for token_id in member.token_ids[max(length, member.span.start) : member.span.end]:
            logits = state["run"].switch(token_id)
        if state["run"].dead:
            raise RuntimeError("its generate method ended by itself, so the engine cannot drive it")
        state["rope_deltas"] = [module.rope_deltas for module in self._stateful]
        return logits  # type: ignore[no-any-return]

    def _encode_texts(self, members: Sequence[Member], output: _Output) -> None:
        """Texts of like length share a padded batch."""
        alike: dict[int, list[Member]] = {}
        for member in members:
            alike.setdefault(len(member.span).bit_length(), []).append(member)
        for group in alike.values():
            texts = [torch.tensor(member.token_ids) for member in group]
            token_ids = pad_sequence(texts, True, getattr(self._model.config, "pad_token_id", None) or 0)
            mask = pad_sequence(list(map(torch.ones_like, texts)), True)
            hidden = self._model(
                input_ids=token_ids.to(self.kernels.device), attention_mask=mask.to(self.kernels.device)
            )[0]
            output.hidden.update({m.first_row: states[: len(m.span)] for m, states in zip(group, hidden, strict=True)})
