"""The Triton kernels on odd shapes in the interpreter."""

import pytest
import torch

from tests.support import counting
from tests.support.simulated import Recording, SimulatedCuda
from vlm.core.plan import Span
from vlm.devices.check import choose_operations
from vlm.devices.kernels import Kernels
from vlm.devices.layers import DeltaHeads, Heads, Norm, PoolShape, SelfAttention, Shapes, Sublayer
from vlm.devices.operations import Operations
from vlm.devices.paged import FP8, from_cache, write_kv
from vlm.devices.ranks import Ranks
from vlm.devices.step import StepInputs
from vlm.devices.trials import Trial

pytest.importorskip("triton", reason="Triton is for Linux only")
CPU = torch.device("cpu")


def candidates():
    return SimulatedCuda()._fused_operations(Shapes(8, Heads(1, 1, 8), 4), torch.float16)


@pytest.mark.parametrize(
    "operation", ["norm", "rotary", "swiglu", "kv_write", "attention", "vision_attention", "top_p"]
)
@pytest.mark.parametrize(
    ("shapes", "programs"),
    [
        (Shapes(37, Heads(6, 2, 24), 5, True, 20, sees_ahead=True), 40),
        (Shapes(1030, Heads(17, 1, 2), 128, False, 8), 1),
    ],
)
def test_float32_equals_the_reference(operation, shapes, programs, monkeypatch):
    monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", programs)  # many splits, and the fewest
    monkeypatch.setattr("vlm.devices.trials._MANY", 3)
    assert_equals_the_reference(operation, shapes)


@pytest.mark.parametrize("operation", ["quantised_linear", "grouped_product", "delta_rule"])
def test_quantised_experts_and_recurrence_equal_the_reference(operation):
    more = {"bits": 4, "delta_heads": DeltaHeads(2, 4, 24, 40, 4), "has_stacks": True, "is_prequantised": True}
    assert_equals_the_reference(operation, Shapes(8, Heads(1, 1, 8), 4, **more), tolerance=2e-4)


@pytest.mark.parametrize("operation", ["attention", "quantised_linear", "grouped_product", "delta_rule"])
def test_the_kernels_for_cards_without_tensor_cores(operation, monkeypatch):
    monkeypatch.setattr(SimulatedCuda, "capability", lambda _: (7, 5))
    monkeypatch.setattr("vlm.devices.trials._LONG", 80)
    monkeypatch.setattr("vlm.devices.trials._MANY", 1)
    monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 1)
    shapes = Shapes(8, Heads(2, 1, 8), 4, bits=4, delta_heads=DeltaHeads(1, 1, 16, 16, 4), has_stacks=True)
    assert_equals_the_reference(operation, shapes, tolerance=2e-4)


def assert_equals_the_reference(operation, shapes, tolerance=2e-5):
    ours, expected = (
        getattr(Trial(shapes, torch.float32, torch.float32, CPU), operation)(operations)
        for operations in (Operations(**{operation: candidates()[operation][0][1]}), Operations())
    )
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=2e-5)


@pytest.mark.parametrize("fault", ["stale tables", "cannot record"])
def test_the_check_catches_a_bad_graph(fault, monkeypatch, caplog):
    monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 1)
    monkeypatch.setattr("vlm.devices.trials._MANY", 3)
    if fault == "stale tables":
        monkeypatch.setattr("vlm.devices.cuda.attention.TritonAttention.refill", lambda *_: None)
    else:
        monkeypatch.setattr(Recording, "of", lambda *_: 1 / 0)
    operations, names = choose_operations(candidates(), Shapes(8, Heads(1, 1, 16), 16), torch.float32, CPU, int)
    assert (operations.graphs, names["attention"]) == (None, "triton")
    assert "graphs (graphs) failed" in caplog.text


def test_an_fp8_cache_holds_what_torch_would_round_to(monkeypatch):
    monkeypatch.setattr("vlm.devices.trials._LONG", 80)
    monkeypatch.setattr("vlm.devices.trials._MANY", 1)
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.float16)
    values = every[~every.isnan()].repeat(2)[: 2**16].view(16, 2, 2048)
    ours, theirs = torch.zeros(2, 2, 1, 16, 2, 2048, dtype=FP8)
    for write, caches in ((candidates()["kv_write"][0][1], ours), (write_kv, theirs)):
        write(values, values.flip(0), *caches, torch.arange(16))
    assert torch.equal(ours, theirs)
    assert from_cache(ours, torch.float32).abs().max() == 448
    assert_equals_the_reference("attention", Shapes(8, Heads(2, 1, 16), 16, cache_dtype=FP8))


@pytest.mark.parametrize("fault", [None, "here", "on another rank"])
def test_a_split_model_records_its_collectives_or_all_ranks_fall_back(fault, monkeypatch, caplog):
    class Twins(Ranks):
        """Two ranks with the same weights."""

        reduce = staticmethod(lambda part: part.mul_(2))

        def lowest(self, value):
            return value and fault != "on another rank"

    if fault == "here":
        monkeypatch.setattr(Recording, "of", lambda *_: 1 / 0)
    weights, norm, results, replays = torch.randn(64, 16), Norm(torch.ones(16), 1e-5), [], Recording.replays
    for operations in (Operations(), counting.first_candidates(candidates())[0]):
        kernels = Kernels(CPU, torch.float32, grow_cache=False)
        kernels.operations = operations
        block = SelfAttention(norm, kernels.linear(weights[:48]), kernels.linear(weights[48:]), Heads(1, 1, 16), 0.25)
        stack = kernels.layer_stack([[Sublayer((block,))]], PoolShape(4, 4, 2, 8), Twins())
        steps = (StepInputs(weights[at : at + 1], torch.ones(1, 16), torch.zeros(1, 16)) for at in range(3))
        results.append([stack(inputs, [Span(at, at + 1, [2])]).clone() for at, inputs in enumerate(steps)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
    assert (Recording.replays - replays, len(caplog.records)) == ((0, 1) if fault else (3, 0))
