"""The fused route: a native decoder, under a native tower or one of transformers'."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from msgspec import structs
from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.kernels import Kernels
from vlm.devices.layers import CacheSpec, PoolShape
from vlm.devices.ranks import Ranks
from vlm.devices.step import LayerStack, StepInputs
from vlm.devices.transfer import upload
from vlm.models.architecture import Architecture
from vlm.models.batch import DEEPSTACK, Batch, BatchEntry, Features, Model, resolved
from vlm.models.native.decoder import Decoder, DecoderEnds
from vlm.models.native.meter import Meter
from vlm.models.native.weights import Weights
from vlm.models.native.working_memory import TowerSize, step_bytes
from vlm.models.prepared import EncoderInput, PreparedPrompt

Encoder = Callable[[Sequence[EncoderInput]], list[Features]]


@dataclass(frozen=True)
class _RowEnds:
    """The ends that each row of a step uses. They differ only where an adapter changes them."""

    each: Sequence[DecoderEnds]  # one for each row, or one for all

    def of(self, rows: Sequence[int]) -> "_RowEnds":
        return self if len(self.each) == 1 else _RowEnds([self.each[row] for row in rows])

    def apply(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Calls function(ends, *tensors) on the rows that have those ends."""
        out = None
        for ends in (distinct := dict.fromkeys(self.each)):
            if len(distinct) == 1:
                return function(ends, *tensors)
            rows = upload([row for row, own in enumerate(self.each) if own is ends], tensors[0].device)
            part = function(ends, *(tensor.index_select(0, rows) for tensor in tensors))
            out = (part.new_empty(len(self.each), *part.shape[1:]) if out is None else out).index_copy_(0, rows, part)
        assert out is not None
        return out


@dataclass(frozen=True)
class _Output:
    hidden: Tensor
    kernels: Kernels
    ends: _RowEnds
    cap: float | None

    def logits(self, rows: Sequence[int]) -> Tensor:
        hidden = self.hidden
        wanted = hidden if len(rows) == len(hidden) else hidden.index_select(0, upload(rows, hidden.device))
        logits = self.ends.of(rows).apply(lambda ends, x: self.kernels.project(ends.head, x, ends.norm), wanted).float()
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits

    def states(self, rows: slice) -> Tensor:
        return self.kernels.norm(self.hidden[rows], self.ends.of([rows.start]).each[0].norm)


class NativeModel(Model):
    """Embeds a batch, puts its image features in place, and runs the decoder's layers on it."""

    route = "fused"
    resumes_in_spans = True  # a span is one image, and the hash of its first block covers all of it
    tower_size: TowerSize | None = None
    _stack: LayerStack

    def __init__(self, decoder: Decoder, weights: Weights, ranks: Ranks, architecture: Architecture) -> None:
        self._decoder, self.kernels = decoder, weights.kernels
        # The largest tensors come first, while there is most room for their passing copies.
        self.ends = decoder.load_ends(weights)
        names = [*decoder.in_ends.shapes, *(f"{module}.weight" for module in decoder.tables)]
        self._ends = [self.ends] + [
            decoder.load_ends(replace(weights, adapter=adapter)) if adapter.touches(names) else self.ends
            for adapter in weights.adapters
        ]
        self._layers = decoder.load_layers(weights, ranks)
        self._rotaries = [rope.embedding(self.kernels) for rope in self._layers.ropes]
        stored = getattr(torch, architecture.checkpoint_dtype or "float32")
        self._meter = Meter(decoder, self.kernels, stored, architecture.stored_bits)
        self._encoder: Encoder | None = None

    def attach_tower(self, encoder: Encoder, inputs_at_once: int = 1, deferred_bytes: int = 0) -> None:
        self._encoder, self.inputs_at_once, self.deferred_bytes = encoder, inputs_at_once, deferred_bytes

    def cache_specs(self, block_size: int) -> list[CacheSpec]:
        return self._layers.cache_specs(block_size)

    def allocate_cache(self, pool: PoolShape) -> None:
        self._stack = self._layers.ranks.lead(self._layers.stack(pool))

    def bidirectional_spans(self, prompt: PreparedPrompt) -> list[range]:
        return [range(one.start, one.end) for one in prompt.encoder_inputs] if self._decoder.longest_span else []

    def encode(self, inputs: Sequence[EncoderInput]) -> list[Features]:
        assert self._encoder, "a text model's prompts have no encoder inputs"
        return self._encoder(inputs)

    def working_bytes(self, sequences: int, tokens: int, image_tokens: int) -> int:
        return step_bytes(self._decoder, self.tower_size, self.kernels.dtype.itemsize, sequences, tokens, image_tokens)

    def prepare(self, batch: Batch) -> Batch:
        self._meter.count(batch)
        token_ids, positions = upload(batch.token_ids(), self.kernels.device), []
        if self._rotaries:  # unless every layer is recurrent
            on_host = batch.positions(self._rotaries[0].has_axes).reshape(-1, len(token_ids))
            positions = [rotary.upload(on_host) for rotary in self._rotaries]
        spans = list(map(self._with_lookahead, batch.entries)) if self._decoder.longest_span else batch.spans
        run_layers = self._stack.prepare(spans, any(DEEPSTACK in features for _, features in batch.images))
        return replace(batch, prepared=(token_ids, positions, run_layers))

    def forward(self, batch: Batch) -> _Output:
        token_ids, positions, run_layers = batch.prepared
        token_ids, ends = resolved(token_ids, batch.awaited), self._row_ends(batch)
        hidden = ends.apply(lambda own, ids: own.embedding.rows(ids), token_ids)
        if self._decoder.embedding_scale != 1:
            hidden *= self._decoder.embedding_scale
        deepstack, layer_inputs = batch.place_images(hidden), None
        if self.ends.layer_inputs:
            for rows, _ in batch.images:
                token_ids[rows] = -1
            layer_inputs = ends.apply(lambda own, *rows: own.layer_inputs(*rows), token_ids, hidden)
        inputs = StepInputs(hidden, *self._angles(positions, hidden), deepstack, layer_inputs)
        return _Output(run_layers(inputs), self.kernels, ends, self._decoder.logit_cap)

    def _angles(self, positions: Sequence[Tensor], hidden: Tensor) -> tuple[Tensor, Tensor]:
        each = [rotary.lookup(own) for rotary, own in zip(self._rotaries, positions, strict=True)]
        if len(each) <= 1:
            return each[0] if each else (hidden[:, :0], hidden[:, :0])
        return torch.cat([cos for cos, _ in each], dim=1), torch.cat([sin for _, sin in each], dim=1)

    def _row_ends(self, batch: Batch) -> _RowEnds:
        if len(self._ends) == 1:
            return _RowEnds(self._ends)
        each = [self._ends[entry.span.adapter] for entry in batch.entries]
        if len(set(each)) == 1:
            return _RowEnds(each[:1])
        return _RowEnds([ends for ends, entry in zip(each, batch.entries, strict=True) for _ in range(len(entry.span))])

    @staticmethod
    def _with_lookahead(entry: BatchEntry) -> Span:
        span = entry.span
        ahead = [range(one.start, one.end) for one in entry.prompt.inputs_in(span.start, span.end)]
        return structs.replace(span, ahead=ahead) if ahead else span
