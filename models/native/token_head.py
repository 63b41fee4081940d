"""A checkpoint's own multi-token head: one more layer, which guesses the token after the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vlm.devices.batch import ForwardBatch
from vlm.devices.layers import Matrix, Norm
from vlm.devices.ranks import Ranks
from vlm.models.architecture import Architecture
from vlm.models.model import Output
from vlm.models.native.decoder import Decoder, DecoderEnds
from vlm.models.native.model import NativeModel
from vlm.models.native.weights import Piece, Weights


@dataclass(frozen=True)
class HeadParts:
    """A head's one layer, and the names of its other modules. It shares the model's embedding and output layer."""

    decoder: Decoder
    embedding_norm: str
    state_norm: str
    projection: str  # of the two, side by side
    final_norm: str
    passes_on_normed: bool  # whether its next guess starts from its state after that norm


class Head(NativeModel):
    """Layers that guess from the model's final state at each position, with the token that came next."""

    description: str
    _input_norms: Sequence[Norm] = ()
    _passes_on_normed = True

    def __init__(
        self, decoder: Decoder, weights: Weights, ends: DecoderEnds, architecture: Architecture, projection: Matrix
    ) -> None:
        """`projection` takes the token's embedding and the state, side by side."""
        self._project = projection
        super().__init__(decoder, weights, Ranks(), architecture, ends)

    def guess(self, batch: ForwardBatch, states: Tensor) -> tuple[Output, Tensor]:
        """Runs one sequence's step on these states. Also returns the state that its next guess would start from."""
        self._states = self._lasting.room_for("states", states) if self._graphs else states
        if self._graphs:
            self._states[: len(states)] = states
        output, last = self.forward(batch), slice(batch.tokens - 1, batch.tokens)
        return output, (output.states(last) if self._passes_on_normed else output.hidden[last]).clone()  # type: ignore[attr-defined]

    def _first_states(self, embeddings: Tensor) -> Tensor:
        both = [embeddings, self._states[: len(embeddings)]]
        both = list(map(self.kernels.normalise, both, self._input_norms)) or both
        return self._project(torch.cat(both, dim=1))  # type: ignore[operator]


class TokenHead(Head):
    """One layer with a cache of its own, between the model's embedding and output layer. It never sees an image."""

    description = "its multi-token head"

    def __init__(self, parts: HeadParts, weights: Weights, ends: DecoderEnds, architecture: Architecture) -> None:
        config, names = parts.decoder.config, (parts.embedding_norm, parts.state_norm, parts.final_norm)
        width, self._passes_on_normed = config.hidden_size, parts.passes_on_normed
        *self._input_norms, last = (
            weights.rms_norm(name, width, config.rms_norm_eps, offset=config.norm_offset) for name in names
        )
        projection = weights.matrix([Piece(parts.projection, width)], 2 * width)
        super().__init__(parts.decoder, weights, replace(ends, norm=last), architecture, projection)
