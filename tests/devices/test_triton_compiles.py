"""The Triton kernels through the real compiler, for cards that are not here."""

import json
import os
import sys

import pytest

from tests.support.helpers import ROOT, run_process

pytest.importorskip("triton", reason="Triton is for Linux only")
CARDS = {75: 64, 80: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # KiB of shared memory. sm_80's code also runs on sm_86


KERNELS = {"_norm", "_swiglu", "_prepare_heads", "_attend", "_join_splits", "_cut_off", "_multiply", "_add_splits"}
KERNELS |= {"_route", "_group", "_sum_experts", "_convolve", "_keep_tail", "_advance"}


def compile_for(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(ROOT / "build/triton")}
    script = ROOT / "tests/support/compile_triton.py"
    done = run_process(sys.executable, script, *map(str, arguments), env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("sm", [sm if sm == 90 else pytest.param(sm, marks=pytest.mark.full) for sm in CARDS])
def test_every_kernel_fits_the_card_and_uses_its_tensor_cores(sm):
    built = compile_for(sm)
    assert {one["name"] for one in built} == KERNELS | ({"_scale_rows"} if sm >= 80 else set())
    assert max(one["shared"] for one in built) <= CARDS[sm] * 1024
    assert [one for one in built if one["spills"]] == []
    assert sm < 80 or all(one["mma"] for one in built if one["name"] in ("_attend", "_multiply"))
    assert sm < 80 or any(one["mma"] for one in built if one["name"] == "_advance")


@pytest.mark.full
@pytest.mark.parametrize("sm", CARDS)
def test_every_option_compiles_and_fits(sm):
    """One that spills is only slow, which the timing finds."""
    assert [one for one in compile_for("--options", sm) if one["shared"] > CARDS[sm] * 1024] == []
