"""The Triton kernels through the real compiler, for cards that are not here."""

import json
import os
import sys

import pytest

from tests.support.helpers import ROOT, run_process

pytest.importorskip("triton", reason="Triton is for Linux only")
CARDS = {75: 64, 80: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # KiB of shared memory. sm_80's code also runs on sm_86


@pytest.fixture(scope="module")
def compiled():
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(ROOT / "build/triton")}
    done = run_process(sys.executable, ROOT / "tests/support/compile_triton.py", *map(str, CARDS), env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("sm", CARDS)
def test_every_kernel_fits_the_card_and_uses_its_tensor_cores(compiled, sm):
    built = [one for one in compiled if one["sm"] == sm]
    kernels = {"_norm", "_rotary", "_swiglu", "_write_kv", "_attend", "_join_splits", "_cut_off"}
    assert {one["name"] for one in built} == kernels | {
        "_multiply",
        "_add_splits",
        "_convolve",
        "_keep_tail",
        "_advance",
    }
    assert max(one["shared"] for one in built) <= CARDS[sm] * 1024
    assert [one for one in built if one["spills"]] == []
    assert sm < 80 or all(one["mma"] for one in built if one["name"] in ("_attend", "_multiply"))
    assert sm < 80 or any(one["mma"] for one in built if one["name"] == "_advance")
