"""Packs one step's spans into the batch that a model takes."""

from vlm.core.plan import Span
from vlm.engine.answer import Answer
from vlm.engine.encoder_cache import EncoderCache
from vlm.models.batch import Batch, Member, Model, Output


def run_spans(model: Model, spans: dict[Answer, Span], encoder_cache: EncoderCache) -> Output:
    members, images, row = [], [], 0
    for answer, span in spans.items():
        is_pooled = answer.request.pooler is not None
        members.append(
            Member(
                answer.prompt,
                answer.token_ids,
                span,
                row,
                answer.state,
                answer.needs_every_position,
                is_pooled,
                answer.guesses,
            )
        )
        for placed in answer.units_in(span.start, span.end):
            first, last = max(span.start, placed.start), min(span.end, placed.end)
            features = encoder_cache[encoder_cache.key(answer, placed)]
            own = {name: rows[first - placed.start : last - placed.start] for name, rows in features.items()}
            images.append((slice(row + first - span.start, row + last - span.start), own))
        row += len(span)
    return model.forward(Batch(members, images))
