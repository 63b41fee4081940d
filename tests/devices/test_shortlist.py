"""The 6-bit copy of the output layer never changes which token is the best, nor that token's logit."""

import pytest
import torch

from tests.support.helpers import greedy
from vlm import LLM
from vlm.devices.cpu import shortlist
from vlm.devices.cpu.kernels import CompiledKernels
from vlm.devices.layers import Norm


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(shortlist, "_USES_BEFORE_MAKING", 1)


def both(library, weight, x):
    kernels, norm = CompiledKernels(library), Norm(1 + torch.rand(weight.shape[1]), 1e-6)
    head = kernels.table(weight)
    return kernels.best_logits(head, x, norm), kernels.project(head, x, norm)


def assert_same_best(ours, exact):
    assert torch.equal(ours.argmax(1), exact.argmax(1)) and torch.equal(ours.amax(1), exact.amax(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 6400), (3, 75, 5001), (29, 131, 4000), (2, 7, 5)])
def test_most_logits_are_only_estimated(library, dtype, rows, inputs, outputs):
    ours, exact = both(library, torch.randn(outputs, inputs).to(dtype), torch.randn(rows, inputs))
    assert_same_best(ours, exact)
    assert (ours - exact).norm() < 0.04 * exact.norm()
    assert (ours == exact).float().mean() < 0.2 or outputs < 32


def test_near_ties_exact_ties_and_spikes(library):
    """The rivals differ by far less than the rounding does."""
    torch.manual_seed(0)
    x, weight = torch.randn(40, 96), torch.randn(3200, 96)
    x[::2, 5] *= 100
    weight[::37] = x[1] + 0.01 * torch.randn(len(weight[::37]), 96)
    weight[5::101], weight[7::99, 5] = x[3], 30
    assert_same_best(*both(library, weight.bfloat16(), x))


def test_a_row_that_points_along_a_tokens_rounding_error(library):
    """That is the bound's worst case: the token's estimate is as far below its logit as it can be."""
    torch.manual_seed(0)
    kernels, norm, weight = CompiledKernels(library), Norm(torch.ones(64), 0), torch.randn(3200, 64)
    weight[64] *= 40
    # Other panels always hold the best, so the estimates for the unit rows show the rounded weights.
    decoys = weight.clone()
    decoys[128:192] = 1e4 * torch.eye(64)
    error = weight[64] - kernels.best_logits(kernels.table(decoys), torch.eye(64), norm)[:, 64] / 8
    x = error - (error @ weight[64]) / weight[64].square().sum() * weight[64]
    others = weight - (weight @ x)[:, None] * x / x.square().sum() - 0.01 * x / x.norm()
    others[64] = weight[64]
    head = kernels.table(others)
    assert error.norm() > 1 and int(kernels.project(head, x[None], norm).argmax()) == 64
    assert int(kernels.best_logits(head, x[None], norm).argmax()) == 64


def test_what_is_not_finite_stays_so(library):
    x, weight = torch.randn(2, 64), torch.randn(640, 64)
    x[0, 3] = torch.nan
    assert both(library, weight, x)[0].isfinite().all(1).tolist() == [False, True]
    weight[300, 2] = torch.inf
    assert not both(library, weight, x[1:])[0].isfinite().all()


def test_it_is_dropped_where_it_rules_out_too_little(library):
    kernels, norm = CompiledKernels(library), Norm(torch.ones(64), 1e-6)
    head = kernels.table(torch.randn(64) + 1e-3 * torch.randn(640, 64))
    kernels.best_logits(head, torch.randn(64, 64), norm)
    assert not kernels._shortlists[head].is_ready()


def test_only_plain_greedy_requests_use_it(tiny_text, monkeypatch):
    calls, call = [], shortlist.Shortlist.__call__
    monkeypatch.setattr(shortlist, "_MOST_EXACT_SHARE", 2)
    monkeypatch.setattr(shortlist.Shortlist, "__call__", lambda *given: (calls.append(1), call(*given))[1])
    with LLM(tiny_text) as llm:
        scored = llm.generate(["one", "two"], greedy(60, logprobs=0))
        llm.generate("one", greedy(5, repetition_penalty=1.1))
        assert not calls
        plain = llm.generate(["one", "two"], greedy(60))
    assert calls and [one.outputs[0].token_ids for one in plain] == [one.outputs[0].token_ids for one in scored]
