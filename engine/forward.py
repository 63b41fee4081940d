"""Runs one step's spans through the model, packed into a single batch."""

import numpy as np
from torch import Tensor

from vlm.core.plan import Span
from vlm.devices.transfer import upload
from vlm.engine.encoder_cache import EncoderCache
from vlm.engine.sequence import Sequence
from vlm.models.model import Model
from vlm.models.prepared import Array


def run_spans(model: Model, spans: dict[Sequence, Span], encoder_cache: EncoderCache) -> Tensor:
    """The last layer's output for every token, in the spans' order."""
    device = model.kernels.device
    token_ids = [token_id for sequence, span in spans.items() for token_id in sequence.token_ids[span.start : span.end]]
    hidden = model.decoder.embed(upload(token_ids, device))
    offset = 0
    for sequence, span in spans.items():
        for placed in sequence.units_in(span.start, span.end):
            first, last = max(span.start, placed.start), min(span.end, placed.end)
            features = encoder_cache[encoder_cache.key(sequence, placed)]
            row = offset + first - span.start
            hidden[row : row + last - first] = features[first - placed.start : last - placed.start]
        offset += len(span)
    if model.architecture.vision == "grid":
        positions = np.concatenate([_rope_positions(sequence, span) for sequence, span in spans.items()], axis=1)[
            :, None
        ]
    else:
        positions = np.concatenate([np.arange(span.start, span.end) for span in spans.values()])[None]
    return model.decoder.forward(hidden, upload(positions, device), list(spans.values()))


def _rope_positions(sequence: Sequence, span: Span) -> Array:
    known = sequence.prompt.rope_positions
    if known is None:
        return np.tile(np.arange(span.start, span.end), (3, 1))
    # An answer counts on from the prompt's largest position, which its last token has on one of the axes.
    length = sequence.prompt_length
    later = np.arange(max(span.start, length), span.end) + (known[:, -1].max() + 1 - length)
    return np.concatenate((known[:, span.start : span.end], np.tile(later, (3, 1))), axis=1)
