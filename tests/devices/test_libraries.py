"""FlashInfer and FlashAttention behind the seam. The stand-ins follow those libraries' documented calls."""

import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from tests.support.simulated import SimulatedCuda
from vlm.devices.check import choose_operations
from vlm.devices.layers import Heads, Shapes

pytest.importorskip("triton", reason="Triton is for Linux only")


def attention(q, k, v, scale, is_causal):
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    if is_causal:
        scores.masked_fill_(torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype)


class Prefill:
    def __init__(self, float_workspace_buffer, kv_layout):
        assert (float_workspace_buffer.dtype, kv_layout) == (torch.uint8, "NHD")

    def plan(
        self, rows, blocks, indices, last, heads, kv_heads, size, page, *, causal, sm_scale, q_data_type, non_blocking
    ):
        assert {one.dtype for one in (rows, blocks, indices, last)} == {torch.int32}
        self.sequences = list(zip(pairwise(rows), pairwise(blocks), last, strict=True))
        self.indices, self.shape, self.options = indices, (page, kv_heads, size), (sm_scale, causal)

    def run(self, q, cache):
        assert all(x.shape[1:] == self.shape for x in cache)
        outputs = []
        for rows, (first, end), last in self.sequences:
            held = (x[self.indices[first:end]].flatten(0, 1)[: (end - first - 1) * self.shape[0] + last] for x in cache)
            outputs.append(attention(q[slice(*rows)], *held, *self.options))
        return torch.cat(outputs)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None):
    assert cu_seqlens_q.dtype == torch.int32 and max_seqlen_q == cu_seqlens_q.diff().max()
    return torch.cat([attention(q[a:b], k[a:b], v[a:b], softmax_scale, False) for a, b in pairwise(cu_seqlens_q)])


@pytest.mark.parametrize("is_broken", [False, True])
def test_an_installed_library_is_used_if_it_passes_the_check(monkeypatch, caplog, is_broken):
    monkeypatch.setattr("vlm.devices.trials._LONG", 80)
    monkeypatch.setattr("vlm.devices.trials._MANY", 1)
    monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 1)
    offered = {} if is_broken else {"BatchPrefillWithPagedKVCacheWrapper": Prefill, "flash_attn_varlen_func": varlen}
    for name in ("flashinfer", "flashinfer_jit_cache", "flash_attn", "flash_attn_2_cuda"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=ModuleSpec(name, None), **offered))
    shapes = Shapes(8, Heads(2, 1, 64), 16, vision_head_size=16)
    candidates = SimulatedCuda()._fused_operations(shapes, torch.float16)
    candidates = {name: candidates[name] for name in ("attention", "vision_attention")}
    _, names = choose_operations(candidates, shapes, torch.float16, torch.device("cpu"), int)
    expected = ("triton", "triton", 2) if is_broken else ("flashinfer", "flash_attn", 0)
    assert (names["attention"], names["vision_attention"], len(caplog.records)) == expected
