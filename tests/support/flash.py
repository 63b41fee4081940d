"""A CPU body for torch's packed flash attention, which asserts what its CUDA kernel demands."""

from functools import cache
from itertools import pairwise

import torch


def attend(q, k, v, q_edges, k_edges, longest_q, longest_k, dropout, is_causal, debug, scale=None):
    assert q.dtype == k.dtype == v.dtype and q.shape[1] % k.shape[1] == 0 and not dropout and not debug
    assert q.shape[2] % 8 == 0 and q.shape[2] <= 256 and all(x.stride(2) == 1 for x in (q, k, v))
    assert q_edges.dtype == k_edges.dtype == torch.int32 and q_edges.shape == k_edges.shape
    assert q_edges[0] == k_edges[0] == 0 and q_edges[-1] == len(q) and k_edges[-1] <= len(k)
    out = torch.full(q.shape, torch.nan, dtype=q.dtype)
    for (a, b), (c, d) in zip(pairwise(q_edges.tolist()), pairwise(k_edges.tolist()), strict=True):
        assert 0 <= b - a <= longest_q and 0 <= d - c <= longest_k
        keys, values = (x[c:d].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[a:b].float(), keys) * scale
        if is_causal:  # from the bottom right
            scores.masked_fill_(torch.arange(d - c) > torch.arange(d - c - (b - a), d - c)[:, None], -torch.inf)
        out[a:b] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    return out, *(torch.empty(0) for _ in range(4))


@cache
def install():
    (library := torch.library.Library("aten", "IMPL")).impl("_flash_attention_forward", attend, "CPU")
    return library
