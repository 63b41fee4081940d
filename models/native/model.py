"""The fused route: a native decoder's forward pass, under a native tower or one of transformers'."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from vlm.core.errors import summary
from vlm.devices.batch import SAMPLING_FIELDS, ForwardBatch, Indices
from vlm.devices.graphs import MOST_SEQUENCES, MOST_TOKENS, Graphs, LastingRows, padded_for_graph, padded_size
from vlm.devices.layers import (
    FEWEST_SAMPLE_ROWS,
    CacheSpec,
    LayerInput,
    LayerStack,
    PoolShape,
    Rotation,
    StepInputs,
    blocks_of,
)
from vlm.devices.ranks import Ranks, RanksOutOfStep, SplitRanks
from vlm.devices.transfer import StagingBuffer, upload
from vlm.models.architecture import Architecture
from vlm.models.model import DEEPSTACK, Features, ImageRows, Model, Output, Recorded
from vlm.models.native.decoder import Decoder, DecoderEnds
from vlm.models.native.layers import layer_stack
from vlm.models.native.meter import Meter
from vlm.models.native.weights import Weights
from vlm.models.native.working_memory import TowerSize, step_bytes
from vlm.models.prepared import EncoderInput, PreparedPrompt

Encoder = Callable[[Sequence[EncoderInput]], list[Features]]
_RECORDED_BYTES = 20  # for each logit: the buffer that graphs write to, and the sampler's copies in the graphs' pool
_HIDDEN = "hidden"


class _StepKind(NamedTuple):
    """What the first rank knows of a step, and the others must be told."""

    has_images: bool
    deepstack_layers: int
    has_base_ends: bool  # no adapter in it changes the embedding or the output layer


class NativeModel(Model):
    """Embeds a batch, puts its image features in place, and runs the decoder's layers and its output layer.

    Every rank of a split model has one. Only the first has the embedding, the output layer and the tower.
    """

    route = "fused"
    resumes_in_spans = True  # a span is one image, and the hash of its first block covers all of it
    tower_size: TowerSize | None = None
    token_head: "NativeModel | None" = None  # the checkpoint's own, if it has one that may be used
    _stack: LayerStack

    def __init__(
        self,
        decoder: Decoder,
        weights: Weights,
        ranks: Ranks,
        architecture: Architecture,
        shared_ends: DecoderEnds | None = None,
    ) -> None:
        self.decoder, self._ranks, self.kernels = decoder, ranks, weights.kernels
        # The largest tensors come first, while there is most room for their passing copies.
        ends = None if ranks.rank or shared_ends else weights.start(partial(decoder.load_ends, weights))
        self._layers = decoder.load_layers(weights, ranks)
        self.ends = [ends()] if ends else [shared_ends] if shared_ends else []
        names = [*decoder.in_ends.shapes, *(f"{module}.weight" for module in decoder.tables)]
        self._ends_of = np.zeros(1 + len(weights.adapters), np.int64)  # by adapter
        for number, adapter in enumerate(weights.adapters, start=1):
            if self.ends and adapter.touches(names):
                self._ends_of[number] = len(self.ends)
                self.ends.append(decoder.load_ends(replace(weights, adapter=adapter)))
        self._rotaries = [rope.embedding(self.kernels) for rope in self._layers.ropes]
        stored = getattr(torch, architecture.checkpoint_dtype or "float32")
        self.meter = Meter(decoder, self.kernels, stored, architecture.stored_bits)
        self._encoder: Encoder | None = None
        kernels, self._lasting = self.kernels, LastingRows()
        # Recorded steps have a buffer that never grows, so that all ranks find the same steps alike.
        self._staging, self._recorded_staging = StagingBuffer(kernels.device), StagingBuffer(kernels.device)
        kinds = (True, kernels.graphs, "Decode steps run"), (False, kernels.prompt_graphs, "Prompts run")
        self._graphs = {
            is_decode: Graphs(recorder, self._recorded_staging, name, ranks.lowest)
            for is_decode, recorder, name in kinds
            if recorder
        }
        for rotary in self._rotaries if self._graphs else ():
            rotary.grow(architecture.context)  # or each longer sequence would have all the graphs recorded again

    def attach_tower(self, encoder: Encoder, inputs_at_once: int = 1, deferred_bytes: int = 0) -> None:
        self._encoder, self.inputs_at_once, self.deferred_bytes = encoder, inputs_at_once, deferred_bytes

    def cache_specs(self, block_size: int) -> list[CacheSpec]:
        return self._layers.cache_specs(block_size)

    def allocate_cache(self, pool: PoolShape) -> None:
        self._use(pool, layer_stack(self.kernels, self._layers.layers, pool, self._ranks.reduce))

    def share_cache(self, lender: "NativeModel") -> None:
        """Reads another model's cache, in place of allocating one."""
        self._use(lender._pool, lender._stack.lend(self.kernels, self._layers.layers))

    def bidirectional_spans(self, prompt: PreparedPrompt) -> list[range]:
        return [range(one.start, one.end) for one in prompt.encoder_inputs] if self.decoder.longest_span else []

    def encode(self, inputs: Sequence[EncoderInput]) -> list[Features]:
        assert self._encoder, "a text model's prompts have no encoder inputs"
        return self._encoder(inputs)

    def working_bytes(self, sequences: int, tokens: int, image_tokens: int) -> int:
        sequences = max(sequences, FEWEST_SAMPLE_ROWS)
        needed = partial(step_bytes, self.decoder, self.tower_size, self.kernels.dtype.itemsize)
        # Graphs have a pool of their own.
        recorded = sequences * self.decoder.config.vocab_size * _RECORDED_BYTES if self._graphs else 0
        if self.kernels.prompt_graphs:
            recorded += needed(0, min(tokens, MOST_TOKENS), min(image_tokens, MOST_TOKENS), is_recorded=True)
        return recorded + needed(sequences, tokens, image_tokens)

    def forward(self, batch: ForwardBatch) -> Output:
        self.meter.count_layers(batch)
        if batch.scored is not None and self.kernels.graphs and not self._pool.states:
            batch = batch.token_by_token()  # so the decodes' graphs serve, whose attention suits a long context
        if self.decoder.longest_span and batch.images:
            visible_ends = batch.positions + 1
            for tokens, _ in batch.images:
                visible_ends[tokens] = visible_ends[tokens.stop - 1]
            batch = structs.replace(batch, visible_ends=visible_ends)
        features = batch.images[0][1] if batch.images else {}
        kind = _StepKind(
            has_images=bool(features),
            deepstack_layers=features[DEEPSTACK].shape[1] if DEEPSTACK in features else 0,
            has_base_ends=len(self.ends) == 1 or not self._ends_of[batch.adapters].any(),
        )
        if not isinstance(self._ranks, SplitRanks):
            return self._step(batch, kind)
        try:
            self._ranks.send(bytes(kind) + batch.to_bytes())
            return self._step(batch, kind)
        except Exception as error:
            raise RanksOutOfStep(summary(error)) from error

    @torch.inference_mode()
    def follow(self, ranks: SplitRanks) -> NoReturn:
        """Runs each step that the first rank sends."""
        tables = np.zeros((2, *self._pool.table_shape), np.int64)
        while True:
            message = ranks.receive()
            kind = _StepKind(bool(message[0]), message[1], bool(message[2]))
            self._step(ForwardBatch.from_bytes(message[len(kind) :], tables), kind)

    def logits(self, ends: DecoderEnds, hidden: Tensor, only_best: bool = False) -> Tensor:
        cap = self.decoder.logit_cap  # which could make a tie of logits that an estimate tells apart
        logits = (self.kernels.best_logits if only_best and not cap else self.kernels.project)(
            ends.head, hidden, ends.norm
        )
        return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits

    def _use(self, pool: PoolShape, stack: LayerStack) -> None:
        self._pool, self._stack = pool, stack
        rows = padded_size(min(pool.sample_rows, MOST_SEQUENCES)) if self._graphs and self.ends else 0
        widths = self.decoder.config.vocab_size, SAMPLING_FIELDS
        self._recorded = Recorded(*(torch.empty(rows, width, device=self.kernels.device) for width in widths))

    def _step(self, batch: ForwardBatch, kind: _StepKind) -> Output:
        graphs = self._graphs.get(batch.is_decode) if kind.has_base_ends else None  # a graph holds the base model's
        recorder = graphs and graphs.recorder
        padded = padded_for_graph(batch, self._pool) if recorder else None
        if graphs and recorder and padded and recorder.can_hold(padded, self._pool):
            return self._recorded_step(graphs, padded, kind, len(batch.rows if batch.scored is None else batch.scored))
        with self._staging:
            decode, ends = self._prepare(batch, kind)
        return _Output(self, decode(), ends)

    def _recorded_step(self, graphs: Graphs, batch: ForwardBatch, kind: _StepKind, count: int) -> Output:
        """Runs a padded step from the embedding to the logits of so many tokens."""
        tokens = batch.offsets[1:-1] - 1 if batch.scored is None else np.resize(batch.scored, padded_size(count))
        device, scored = self.kernels.device, batch.tokens if batch.is_decode else len(tokens)
        given = np.zeros((scored, SAMPLING_FIELDS), np.float32)
        given[:count] = 0 if batch.sampling is None else batch.sampling
        with self._recorded_staging:
            decode, ends = self._prepare(batch, kind, self._lasting)
            sampling = upload(given, device)
            lasts = None if batch.is_decode else upload(tokens, device)

        def work() -> None:
            hidden = decode()
            if not self.ends:
                return
            self._lasting.room_for(_HIDDEN, hidden)[: len(hidden)].copy_(hidden)
            hidden = hidden if lasts is None else hidden.index_select(0, lasts)
            self._recorded.logits[:scored].copy_(self.logits(self.ends[0], hidden))
            self._recorded.sampling[:scored].copy_(sampling)

        graphs.run(kind, work)
        self.meter.count_head(count)
        recorded = Recorded(*(rows[: min(scored, padded_size(count))] for rows in self._recorded))
        return _Output(self, self._lasting.get(_HIDDEN, recorded.logits[:0]), ends, recorded)

    def _prepare(
        self, batch: ForwardBatch, kind: _StepKind, lasting: LastingRows | None = None
    ) -> tuple[Callable[[], Tensor], "_TokenEnds"]:
        """Uploads what a step needs. Returns what computes its hidden states, and its tokens' ends."""
        token_ids = upload(batch.token_ids, self.kernels.device)
        images = ImageRows(batch, self.kernels.device, lasting) if batch.images else None
        batch = structs.replace(batch, images=())  # or a graph would keep these features for ever
        rotations = [rotary.prepare(batch.rope_positions) for rotary in self._rotaries]
        run_layers = self._stack.prepare(batch)
        ends = _TokenEnds(self.ends, None if kind.has_base_ends else self._ends_of[batch.adapters].repeat(batch.counts))

        def decode() -> Tensor:
            inputs = self._embed(batch, token_ids, images, ends) if self.ends else self._room_for(batch, kind)
            hidden, *more = (x if x is None else self._ranks.broadcast(x) for x in inputs)
            assert hidden is not None
            return run_layers(StepInputs(hidden, *_angles([look_up() for look_up in rotations], hidden), *more))

        return decode, ends

    def _embed(
        self, batch: ForwardBatch, token_ids: Tensor, images: ImageRows | None, ends: "_TokenEnds"
    ) -> tuple[Tensor | None, ...]:
        """Returns the hidden states, any deepstack rows, and any inputs of the layers' own."""
        if batch.awaited is not None:  # a sequence that has just failed has a negative code there, and is soon dropped
            awaited = batch.awaited.index_select(0, (-1 - token_ids).clamp_(min=0)).clamp_(min=0)
            token_ids = token_ids.where(token_ids >= 0, awaited)
        hidden = ends.apply(lambda each, ids: each.embedding.rows(ids), token_ids)
        if self.decoder.embedding_scale != 1:
            hidden *= self.decoder.embedding_scale
        hidden = self._first_states(hidden)
        deepstack = images.place(hidden) if images else None
        if not self.decoder.layer_inputs:
            return hidden, deepstack, None
        token_ids = token_ids.masked_fill(images.is_image, -1) if images else token_ids
        return hidden, deepstack, ends.apply(lambda each, *rows: each.layer_inputs(*rows), token_ids, hidden)

    def _first_states(self, embeddings: Tensor) -> Tensor:
        return embeddings

    def _room_for(self, batch: ForwardBatch, kind: _StepKind) -> tuple[Tensor | None, ...]:
        """Returns empty tensors like those of `_embed`, which the first rank fills."""
        width, layers = self.decoder.config.hidden_size, self._layers.layers
        size = next((block.gate.outputs for _, block in blocks_of(layers) if isinstance(block, LayerInput)), 0)
        like = torch.empty(0, dtype=self.kernels.dtype, device=self.kernels.device)
        shapes = ((width,), (kind.deepstack_layers, width), (len(layers), size))
        return tuple(like.new_empty(batch.tokens, *shape) if all(shape) else None for shape in shapes)


def _angles(each: Sequence[Rotation], hidden: Tensor) -> Rotation:
    if len(each) <= 1:  # there is none if every layer is recurrent
        return each[0] if each else (hidden[:, :0], hidden[:, :0])
    return torch.cat([cos for cos, _ in each], dim=1), torch.cat([sin for _, sin in each], dim=1)


@dataclass(frozen=True)
class _TokenEnds:
    """The embedding and the output layer that each token uses. They differ only where an adapter changes them."""

    ends: Sequence[DecoderEnds]
    picks: Indices | None

    def of(self, tokens: Any) -> "_TokenEnds":
        return self if self.picks is None else _TokenEnds(self.ends, self.picks[tokens])

    def apply(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Calls function(ends, *tensors) on the tokens that have those ends."""
        if self.picks is None or len(picked := np.unique(self.picks)) == 1:
            return function(self.ends[0 if self.picks is None else self.picks[0]], *tensors)
        places = [upload((self.picks == pick).nonzero()[0], tensors[0].device) for pick in picked]
        inputs = ([tensor.index_select(0, tokens) for tensor in tensors] for tokens in places)
        joined = torch.cat([function(self.ends[pick], *part) for pick, part in zip(picked, inputs, strict=True)])
        return torch.empty_like(joined).index_copy_(0, torch.cat(places), joined)


@dataclass(frozen=True)
class _Output(Output):
    model: NativeModel
    hidden: Tensor
    ends: _TokenEnds
    recorded: Recorded | None = None

    def logits(self, tokens: Any, only_best: bool = False) -> Tensor:
        self.model.meter.count_head(len(tokens))
        hidden = self.hidden
        wanted = hidden if len(tokens) == len(hidden) else hidden.index_select(0, upload(tokens, hidden.device))
        return self.ends.of(tokens).apply(partial(self.model.logits, only_best=only_best), wanted).float()

    def best_logits(self, tokens: Any) -> Tensor:
        return self.logits(tokens, only_best=True)

    def states(self, tokens: slice) -> Tensor:
        normalise = self.model.kernels.normalise
        return self.ends.of(tokens).apply(lambda ends, hidden: normalise(hidden, ends.norm), self.hidden[tokens])
