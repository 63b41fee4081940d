"""Gemma 4's assistant: a few narrow layers that draft from the model's final state, and attend to the model's cache."""

from dataclasses import replace
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from vlm.devices.batch import ForwardBatch
from vlm.devices.layers import Activation, Linear
from vlm.models.architecture import Architecture
from vlm.models.loading.checkpoint import Checkpoint
from vlm.models.loading.configs import Unsupported, read
from vlm.models.model import Output
from vlm.models.native.decoder import Decoder, DecoderEnds
from vlm.models.native.families import gemma4
from vlm.models.native.model import NativeModel
from vlm.models.native.token_head import Head
from vlm.models.native.weights import Piece, Weights


class Config(Struct, frozen=True):
    """The keys of config.json, with transformers' defaults."""

    backbone_hidden_size: int = 1536
    use_ordered_embeddings: bool = False
    num_centroids: int = 2048
    centroid_intermediate_top_k: int = 32
    tie_word_embeddings: bool = True


class TextConfig(gemma4.TextConfig, kw_only=True, frozen=True):
    """No layer has keys or values of its own."""

    lenders: dict[str, int]  # for each type of layer, the model's last that has a cache

    def reused(self, layer: int) -> int:
        if self.layer_type(layer) not in self.lenders:
            raise Unsupported(f"the model has no {self.layer_type(layer)} layer")
        return self.lenders[self.layer_type(layer)]


class ClusteredHead:
    """Scores only the tokens of the likeliest clusters, and rules out the others."""

    def __init__(self, config: Config, weights: Weights, table: Tensor) -> None:
        (self.outputs, width), count, kernels = table.shape, config.num_centroids, weights.kernels
        assert isinstance(weights.reader, Checkpoint)
        order = weights.reader.indices("masked_embedding.token_ordering", self.outputs)
        self._centroids = weights.linear("masked_embedding.centroids", count, width, bias=False)
        self._tokens, self._chosen = order.view(count, -1).to(kernels.device), config.centroid_intermediate_top_k
        self._rows = kernels.place(table[order]).view(count, -1, width)

    def __call__(self, x: Tensor, activation: Activation | None = None, plus: Tensor | None = None) -> Tensor:
        clusters = self._centroids(x).topk(self._chosen).indices.flatten()
        scores = self._rows.index_select(0, clusters).view(len(x), -1, x.shape[1]) @ x[:, :, None]
        tokens = self._tokens.index_select(0, clusters).view(len(x), -1)
        return x.new_full((len(x), self.outputs), -torch.inf).scatter_(1, tokens, scores[:, :, 0])


class Assistant(Head):
    """Takes the model's last state and the token that came of it. All its guesses are made at that one position."""

    description = "its assistant"

    def __init__(
        self, stored: dict[str, Any], decoder: Decoder, weights: Weights, model: NativeModel, architecture: Architecture
    ) -> None:
        config, text, self._model = read(Config, stored), decoder.config, model
        width, outer = text.hidden_size, config.backbone_hidden_size
        name, shape = "model.embed_tokens" if config.tie_word_embeddings else "lm_head", (text.vocab_size, width)
        head: Linear
        if config.use_ordered_embeddings:
            head = ClusteredHead(config, weights, weights.read(f"{name}.weight", *shape))
        else:
            head = weights.table(name, shape)
        ends = DecoderEnds(
            model.ends[0].embedding, weights.rms_norm("model.norm", width, text.rms_norm_eps), head, None
        )
        self._widen = weights.matrix([Piece("post_projection", outer)], width)
        super().__init__(
            decoder, weights, ends, architecture, weights.matrix([Piece("pre_projection", width)], 2 * outer)
        )

    def guess(self, batch: ForwardBatch, states: Tensor) -> tuple[Output, Tensor]:
        if not hasattr(self, "_stack"):  # the model's cache is made last, from the memory that is left
            self.share_cache(self._model)
        output, state = super().guess(batch, states)
        return output, self._widen(state)  # type: ignore[operator]


def assistant_decoder(stored: dict[str, Any], model: Decoder) -> Decoder:
    """Reads an assistant's layers from its config. Raises Unsupported unless it was made for this model."""
    outer = model.config
    if not isinstance(outer, gemma4.TextConfig) or read(Config, stored).backbone_hidden_size != outer.hidden_size:
        raise Unsupported("it is the assistant of another model")
    lenders = {outer.layer_type(index): index for index in range(outer.num_hidden_layers - outer.num_kv_shared_layers)}
    # The window ends at the last token, which is not in the cache.
    own = {"lenders": lenders, "sliding_window": (outer.sliding_window or 1) - 1, "use_bidirectional_attention": None}
    config = read(TextConfig, (stored.get("text_config") or {}) | own)
    for index in range(config.num_hidden_layers):
        heads, theirs = config.heads_of(index), outer.heads_of(lender := config.reused(index))
        is_alike = replace(heads, query=theirs.query) == theirs and config.vocab_size == outer.vocab_size
        if not is_alike or config.rope_of(index).order() != outer.rope_of(lender).order():
            raise Unsupported("it is the assistant of another model")
    return Decoder(config, embedding_scale=model.embedding_scale)
