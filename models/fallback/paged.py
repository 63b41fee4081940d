"""The paged route: transformers' own forward pass on a packed batch, with our attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from vlm.core.errors import summary
from vlm.devices.batch import Chunk, ForwardBatch
from vlm.devices.layers import CacheSpec, PoolShape
from vlm.devices.transfer import upload
from vlm.models.fallback.capture import EarlyExit, UnknownMechanism, capture, intercepted, run_to_decoder
from vlm.models.fallback.paged_attention import PAGED, PagedAttentionAdapter
from vlm.models.fallback.placing import decoder_layers
from vlm.models.fallback.routes import LOOKAHEAD
from vlm.models.model import Features, ImageRows, Model, Output, Place
from vlm.models.prepared import EncoderInput, PreparedPrompt

_PROBE = [[11, 42, 7, 99, 23, 64, 5, 81, 30], [50, 12, 77, 8]]
_PROBE_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}  # of the largest logit


@dataclass(frozen=True)
class _Output(Output):
    model: Any
    decoded: Any  # the decoder's own output object

    def logits(self, tokens: Any) -> Tensor:
        """Through the outer model, which may cap or scale what its output layer gives."""
        hidden = self.decoded.last_hidden_state
        wanted = type(self.decoded)(last_hidden_state=hidden.index_select(1, upload(tokens, hidden.device)))
        token_ids = torch.zeros(1, len(tokens), dtype=torch.int64, device=hidden.device)
        with intercepted(self.model.get_decoder(), lambda *_, **__: wanted):
            return self.model(input_ids=token_ids, use_cache=False).logits[0].float()  # type: ignore[no-any-return]

    def states(self, tokens: slice) -> Tensor:
        return self.decoded.last_hidden_state[0, tokens]  # type: ignore[no-any-return]


class PagedModel(Model):
    """Runs transformers' model on a packed batch, with the paged attention adapter in place of its attention."""

    route = "paged"

    def __init__(self, model: Any, places: Sequence[Place]) -> None:
        """Raises UnknownMechanism, and leaves the model as it was, unless a probe matches the model's own logits."""
        self._model, self._places, self.kernels = model, places, places[0].kernels
        self._lookahead = LOOKAHEAD.get(model.config.model_type)
        self._has_axes = hasattr(model.base_model, "get_rope_index")
        decoder, device = model.get_decoder(), self.kernels.device
        with torch.inference_mode():
            expected = [self._own_logits(upload([ids], device)) for ids in _PROBE]
            self._adapter = PagedAttentionAdapter(decoder, decoder_layers(model), self.kernels)
            usual, decoder.config._attn_implementation_internal = decoder.config._attn_implementation_internal, PAGED
            try:
                self._probe(torch.cat(expected))
            except Exception as error:
                decoder.config._attn_implementation_internal = usual
                self._adapter.remove()
                raise UnknownMechanism(summary(error)) from error

    def cache_specs(self, block_size: int) -> list[CacheSpec]:
        return self._adapter.cache_specs(block_size, [place.kernels for place in self._places])

    def allocate_cache(self, pool: PoolShape) -> None:
        self._adapter.allocate(pool)

    def bidirectional_spans(self, prompt: PreparedPrompt) -> list[range]:
        placed = prompt.encoder_inputs
        return [range(placed[0].start, placed[-1].end)] if self._lookahead and placed else []

    def encode(self, inputs: Sequence[EncoderInput]) -> list[Features]:
        return [capture(self._model, self.kernels, one, may_look_ahead=bool(self._lookahead)) for one in inputs]

    def forward(self, batch: ForwardBatch) -> _Output:
        device = self.kernels.device
        on_axes = np.broadcast_to(batch.rope_positions[:, None], (3, 1, batch.tokens))
        token_ids = upload(batch.token_ids[None], device)
        positions = upload(on_axes if self._has_axes else batch.positions[None], device)

        def decode(forward: Any, **given: Any) -> None:
            if batch.images:
                if given.get("inputs_embeds") is None:
                    given["inputs_embeds"] = self._model.get_input_embeddings()(given.pop("input_ids"))
                if (deepstack := ImageRows(batch, device).place(given["inputs_embeds"][0])) is not None:
                    given["visual_pos_masks"] = torch.ones_like(token_ids, dtype=torch.bool)
                    given["deepstack_visual_embeds"] = list(deepstack.unbind(1))
            raise EarlyExit(forward(**given | {"attention_mask": None, "position_ids": positions}))

        self._adapter.begin(batch)
        return _Output(self._model, run_to_decoder(self._model, decode, input_ids=token_ids, position_ids=positions))

    def _own_logits(self, token_ids: Tensor) -> Tensor:
        # Where the prompt attends both ways, the probe must pose as an answer.
        types = {"token_type_ids": torch.ones_like(token_ids)} if self._lookahead == "prompt" else {}
        return self._model(input_ids=token_ids, use_cache=False, **types).logits[0].float()  # type: ignore[no-any-return]

    def _probe(self, expected: Tensor) -> None:
        """Two sequences in shuffled blocks: a prompt in two chunks, the second packed with another prompt."""
        block_size = self.kernels.checked_block_size
        count = -(-len(_PROBE[0]) // block_size)
        self._adapter.allocate(PoolShape(2 * count, block_size, 2, len(_PROBE[0])))
        first, second = (list(range(index, 2 * count, 2)) for index in (1, 0))
        sequences = [SimpleNamespace(model_state={}) for _ in range(3)]

        def step(token_ids: list[int], *chunks: Chunk) -> Tensor:
            batch = replace(ForwardBatch.of(chunks), token_ids=np.array(token_ids), sequences=sequences)
            return self.forward(batch).logits(range(batch.tokens))

        opening = step(_PROBE[0][:5], Chunk(0, 5, first))
        logits = torch.cat((opening, step(_PROBE[0][5:] + _PROBE[1], Chunk(5, 9, first), Chunk(0, 4, second))))
        self._adapter.measure_states(sequences[1].model_state)
        if len(self._adapter.shapes) != self._adapter.attending_layers:
            raise UnknownMechanism("not all of its layers use transformers' attention interface")
        # Once anything is rounded, the smallest difference can move a value by a whole step.
        kernels = self.kernels
        in_bytes = kernels.quantises_activations or kernels.byte_arithmetic
        is_rounded = kernels.cache_dtype or in_bytes or kernels.arithmetic == "bfloat16"
        tolerance = _PROBE_TOLERANCE[torch.bfloat16 if is_rounded else self.kernels.dtype]
        if not (gap := float((logits - expected).abs().max() / expected.abs().max())) <= tolerance:
            raise UnknownMechanism(f"its logits differ by {gap:.1%} when it is paged")
