"""The Triton kernels on odd shapes in the interpreter."""

from dataclasses import replace

import pytest
import torch

from tests.support import flash
from tests.support.helpers import torch_kernels
from tests.support.simulated import Recorder, Recording, SimulatedCuda
from vlm.devices import reference
from vlm.devices.checks.choosing import choose_operations
from vlm.devices.checks.graph_trials import GraphTrial
from vlm.devices.graphs import Graphs
from vlm.devices.kernels import GRAPHS
from vlm.devices.layers import DeltaHeads, Heads, Shapes
from vlm.devices.paged import LayerCache, write_kv
from vlm.devices.scaled import FP8
from vlm.devices.transfer import StagingBuffer

pytest.importorskip("triton", reason="Triton is for Linux only")
CPU = torch.device("cpu")


def candidates(shapes):
    return SimulatedCuda()._fused_operations(shapes, torch.float16)


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr("vlm.devices.checks.trials._LONG", 80)
    monkeypatch.setattr("vlm.devices.checks.trials._MANY", 2)
    monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 1)


@pytest.mark.parametrize(
    "operation",
    [
        "norm",
        "rotary",
        "swiglu",
        "kv_write",
        "fused_qkv",
        "attention",
        "vision_attention",
        "top_p",
        "routing",
        "expert_sum",
    ],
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
    monkeypatch.setattr("vlm.devices.checks.trials._MANY", 3)
    assert_equals_the_reference(operation, shapes)


@pytest.mark.parametrize("operation", ["quantised_linear", "grouped_matmul", "delta_rule"])
def test_quantised_experts_and_recurrence_equal_the_reference(operation):
    more = {"bits": 4, "delta_heads": DeltaHeads(2, 4, 24, 40, 4), "has_stacks": True, "is_prequantised": True}
    assert_equals_the_reference(operation, Shapes(8, Heads(1, 1, 8), 4, **more), tolerance=2e-4)


@pytest.mark.parametrize("operation", ["attention", "quantised_linear", "grouped_matmul", "delta_rule"])
def test_the_kernels_for_cards_without_tensor_cores(operation, monkeypatch, short):
    monkeypatch.setattr(SimulatedCuda, "capability", lambda _: (7, 5))
    shapes = Shapes(8, Heads(2, 1, 8), 4, bits=4, delta_heads=DeltaHeads(1, 1, 16, 16, 4), has_stacks=True)
    assert_equals_the_reference(operation, shapes, tolerance=2e-4)


def assert_equals_the_reference(operation, shapes, tolerance=2e-5, **choices):
    version = candidates(shapes)[operation][0].given(choices)
    ours, expected = (
        GraphTrial(kernels, shapes, torch.float32).run(operation)
        for kernels in (torch_kernels(**{operation: version}), torch_kernels())
    )
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=2e-5)


@pytest.mark.parametrize("format", ["int8", "float8"])
@pytest.mark.parametrize(
    ("operation", "tolerance"), [("scale_rows", 1), ("scaled_linear", 5e-4), ("grouped_matmul", 5e-4)]
)
def test_8_bit_arithmetic_equals_the_reference(operation, tolerance, format):
    """The rows' sums are in the hundreds, and one value that rounds the other way moves them by under 1."""
    shapes = Shapes(8, Heads(1, 1, 8), 4, byte_arithmetic=format, is_prequantised=operation == "scaled_linear")
    assert_equals_the_reference(operation, shapes, tolerance)


@pytest.mark.parametrize(
    ("operation", "options"), [("attention", ["prompts"]), ("vision_attention", ["images", "windows"])]
)
def test_torchs_own_attention_equals_the_reference(operation, options, short, monkeypatch):
    from vlm.devices.cuda import flash as ours

    flash.install()
    calls, attend = [], ours._flash
    monkeypatch.setattr(ours, "_flash", lambda *arguments: calls.append(1) or attend(*arguments))
    shapes = Shapes(8, Heads(4, 2, 16), 4, True, 8, sees_ahead=True)
    assert_equals_the_reference(operation, shapes, **dict.fromkeys(options, -1))
    assert len(calls) >= 2


@pytest.mark.full
@pytest.mark.parametrize("format", ["int8", "float8"])
def test_every_option_equals_the_reference(short, format):
    flash.install()
    shapes = Shapes(
        200, Heads(6, 2, 24), 5, True, 16, 4, delta_heads=DeltaHeads(1, 2, 24, 40, 4), byte_arithmetic=format
    )
    for operation, (candidate,) in candidates(shapes).items():
        for option, values in candidate.options.items():
            for index in range(1, len(values)):
                assert_equals_the_reference(
                    operation, shapes, 1 if operation == "scale_rows" else 5e-4, **{option: index}
                )


def test_routing_picks_experts_that_exist_whatever_the_logits():
    logits = torch.tensor([[torch.nan] * 5, [torch.inf] * 5, [0.0] * 5, [0, -torch.inf, -torch.inf, -torch.inf, 1]])
    route = candidates(Shapes(8, Heads(1, 1, 8), 4))["routing"][0].version
    weights, picks = route(logits, 3, True, None)
    assert picks.min() >= 0 and picks.max() < 5 and picks[2:].tolist() == [[0, 1, 2], [4, 0, 1]]
    torch.testing.assert_close(weights[2:], reference.route(logits[2:], 3, True, None)[0])


@pytest.mark.parametrize("fault", [None, "stale tables", "cannot record"])
def test_the_check_catches_a_bad_graph(fault, monkeypatch, caplog, short):
    if fault != "stale tables":  # on the host, each upload is a tensor of its own
        monkeypatch.setattr("vlm.devices.transfer.HOST_TYPES", ())
    if fault == "cannot record":
        monkeypatch.setattr(Recorder, "record", lambda *_: 1 / 0)
    shapes = Shapes(8, Heads(1, 1, 16), 16, vision_head_size=8)
    offered = {name: own for name, own in candidates(shapes).items() if name in GRAPHS or "attention" in name}
    choose_operations(kernels := torch_kernels(), offered, shapes, int)
    assert [getattr(kernels, name) is None for name in GRAPHS] == [bool(fault)] * 4
    assert (kernels.operation_names["attention"], caplog.text.count("graphs (graphs) failed")) == (
        "triton",
        3 * bool(fault),
    )


def test_an_fp8_cache_holds_what_torch_would_round_to(short):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.float16)
    values = every[every.abs() <= 448].repeat(2)[: 2**16].view(16, 2, 2048).clone()
    values[..., 0] = 448  # so that every scale is 1
    ours, theirs = (LayerCache(0, 16, 2, 2048, FP8, CPU, grow=False) for _ in range(2))
    shapes = Shapes(8, Heads(2, 1, 16), 16, cache_dtype=FP8)
    for write, cache in ((candidates(shapes)["kv_write"][0].version, ours), (write_kv, theirs)):
        write(values, values.flip(0), cache, torch.arange(16))
    assert all(torch.equal(getattr(ours, name), getattr(theirs, name)) for name in ("keys", "values", "scales"))
    for operation in ("attention", "fused_qkv"):
        assert_equals_the_reference(operation, shapes)
    flash.install()
    assert_equals_the_reference("attention", replace(shapes, has_windows=True), prompts=-1)


@pytest.mark.parametrize("size", [1e-4, 1, 5000])
def test_an_fp8_cache_is_as_exact_at_any_size(size):
    cache, (k, v) = LayerCache(0, 16, 2, 64, FP8, CPU, grow=False), size * torch.randn(2, 16, 2, 64)
    write_kv(k, v, cache, slots := torch.arange(16))
    for held, given in zip(cache.read(slots, torch.float32), (k, v), strict=True):
        assert 0.01 < (held - given).norm() / given.norm() < 0.03


@pytest.mark.parametrize("fault", [None, "here", "on another rank"])
def test_all_ranks_record_a_graph_or_all_fall_back(fault, monkeypatch, caplog):
    if fault == "here":
        monkeypatch.setattr(Recorder, "record", lambda *_: 1 / 0)
    graphs = Graphs(Recorder(), StagingBuffer(CPU), "Steps run", lambda value: value and fault != "on another rank")
    total, replays = torch.zeros(1), Recording.replays
    for _ in range(5):
        graphs.run("key", lambda: total.add_(1))
    assert (total, Recording.replays - replays, len(caplog.records)) == ((5, 0, 1) if fault else (5, 3, 0))
