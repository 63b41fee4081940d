"""What MPS runs, on CPU tensors."""

import random

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from vlm.devices.batch import Chunk, ForwardBatch
from vlm.devices.batched import BatchedAttention
from vlm.devices.paged import LayerCache, PlainAttention

CPU = torch.device("cpu")
LENGTHS = st.lists(st.tuples(st.integers(0, 300), st.sampled_from([1, 1, 2, 7, 70, 600])), min_size=1, max_size=6)


def step(lengths, block_size=8):
    """Every slot that no sequence has written holds NaN."""
    cache, chunks = torch.full((2, 120 * len(lengths), block_size, 2, 4), torch.nan), []
    for index, (cached, new) in enumerate(lengths):
        chunks.append(Chunk(cached, cached + new, list(range(index, cache.shape[1], len(lengths)))))
        at = torch.arange(cached + new)
        cache[:, torch.tensor(chunks[-1].blocks)[at // block_size], at % block_size] = torch.randn(2, len(at), 2, 4)
    batch = ForwardBatch.of(chunks)
    layer = LayerCache(0, block_size, 2, 4, torch.float32, CPU, grow=True)
    layer.keys, layer.values = cache
    return (batch, block_size, CPU), (torch.randn(batch.tokens, 6, 4), layer, None, 0.7)


@given(LENGTHS, st.sampled_from([None, 1, 50]))
def test_it_equals_the_reference(lengths, window):
    plan, tensors = step(lengths)
    torch.testing.assert_close(BatchedAttention(*plan)(*tensors, window), PlainAttention(*plan)(*tensors, window))


def test_calls_keep_to_mps_rules_and_to_few_shapes(monkeypatch):
    attend, shapes = functional.scaled_dot_product_attention, set()

    def strict(q, k, v, mask, scale):
        assert all(x.ndim == 4 and x.is_contiguous() for x in (q, k, v, mask))
        assert mask.dtype == torch.bool
        shapes.add((q.shape, k.shape))
        return attend(q, k, v, mask, scale=scale)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", strict)
    choose = random.Random(0)
    for _ in range(300):
        plan, tensors = step([(choose.randrange(900), 1) for _ in range(choose.randint(1, 6))])
        BatchedAttention(*plan)(*tensors, None)
    assert len(shapes) < 30
