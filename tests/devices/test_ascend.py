"""The simulated NPU is process-wide and permanent, so its tests get a process of their own."""

import os
import sys

import pytest

from tests.support.helpers import ROOT, run_process

WHEELS = ROOT / "build/wheels"
QUICK = "(on_simulated_npu and not doctor) or (start_up_check and not bfloat16) or (matches_the_cpu and qwen)"
QUICK += " or (replays_on_other and qwen2_5_vl) or mixed_steps or (8_bit and qwen2)"


def torch_npu_wheel():
    """It is only read. Installed without CANN, it would break `import torch`."""
    if not list(WHEELS.glob("torch_npu-2.13.0-*.whl")):
        options = ["--no-deps", "--platform", "manylinux_2_28_x86_64", "--python-version", "3.11", "--dest", WHEELS]
        done = run_process(sys.executable, "-m", "pip", "download", *options, "torch-npu==2.13.0")
        assert done.returncode == 0, done.stderr
    return str(next(WHEELS.glob("torch_npu-2.13.0-*.whl")))


@pytest.mark.full
@pytest.mark.parametrize("chosen", [QUICK, f"not ({QUICK})"], ids=["quick", "rest"])
def test_on_a_simulated_npu(chosen):
    variables = {
        "TEST_DEVICE": "npu:0",
        "PYTHONPATH": str(ROOT / "tests/support/ascend"),
        "TORCH_NPU_WHEEL": torch_npu_wheel(),
    }
    files = [ROOT / "tests/devices" / name for name in ("test_accelerators.py", "on_simulated_npu.py")]
    done = run_process(sys.executable, "-m", "pytest", "-q", "-k", chosen, *files, env=os.environ | variables, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
