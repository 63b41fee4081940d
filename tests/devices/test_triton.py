"""The Triton kernels on odd shapes in the interpreter, and through the real compiler."""

import json
import os
import sys

import pytest
import torch

from tests.support.helpers import ROOT, run_process
from tests.support.simulated import Recording, SimulatedCuda
from vlm.devices.check import choose_operations
from vlm.devices.layers import DeltaHeads, Heads, Shapes
from vlm.devices.operations import Operations
from vlm.devices.trials import Trial

pytest.importorskip("triton", reason="Triton is for Linux only")
CPU = torch.device("cpu")


def candidates():
    return SimulatedCuda()._fused_operations(None, None)


@pytest.mark.parametrize("operation", ["norm", "rotary", "swiglu", "kv_write", "attention", "vision_attention"])
@pytest.mark.parametrize(
    ("shapes", "programs"),
    [
        (Shapes(37, Heads(6, 2, 24), 5, True, 20, sees_ahead=True), 40),
        (Shapes(1030, Heads(17, 1, 2), 128, False, 8), 1),
    ],
)
def test_float32_equals_the_reference(operation, shapes, programs, monkeypatch):
    monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", programs)  # with and without split keys
    assert_equals_the_reference(operation, shapes)


@pytest.mark.parametrize("operation", ["quantised_linear", "grouped_product", "delta_rule"])
def test_quantised_experts_and_recurrence_equal_the_reference(operation):
    more = {"bits": 4, "delta_heads": DeltaHeads(2, 4, 24, 40, 4), "has_stacks": True, "is_prequantised": True}
    assert_equals_the_reference(operation, Shapes(8, Heads(1, 1, 8), 4, **more), tolerance=2e-4)


def assert_equals_the_reference(operation, shapes, tolerance=2e-5):
    ours, expected = (
        getattr(Trial(shapes, torch.float32, torch.float32, CPU), operation)(operations)
        for operations in (Operations(**{operation: candidates()[operation][0][1]}), Operations())
    )
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=2e-5)


@pytest.mark.parametrize("fault", ["stale tables", "cannot record"])
def test_the_check_catches_a_bad_graph(fault, monkeypatch, caplog):
    monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 1)
    if fault == "stale tables":
        monkeypatch.setattr("vlm.devices.cuda.attention.TritonAttention.refill", lambda *_: None)
    else:
        monkeypatch.setattr(Recording, "of", lambda work: 1 / 0)
    operations, names = choose_operations(candidates(), Shapes(8, Heads(1, 1, 16), 16), torch.float32, CPU, int)
    assert (operations.graphs, names["attention"]) == (None, "triton")
    assert "graphs (graphs) failed" in caplog.text


def test_every_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = run_process(sys.executable, ROOT / "tests/support/compile_triton.py", env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    built = json.loads(done.stdout)
    kernels = {"_norm", "_rotary", "_swiglu", "_write_kv", "_attend", "_join_splits"}
    kernels |= {"_multiply", "_convolve", "_keep_tail", "_advance"}
    assert {(name, sm) for name, sm, size, _ in built if size} == {(name, sm) for name in kernels for sm in (80, 90)}
    assert max(shared for _, sm, _, shared in built if sm == 80) <= 99 * 1024
