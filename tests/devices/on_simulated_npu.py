"""test_ascend.py runs these in a process whose torch_npu is tests/support/ascend."""

import json

import pytest
import torch
import torch_npu
from torch_npu.device import calls

from tests.support import tiny
from tests.support.helpers import greedy
from vlm import LLM


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_qwen_vl(tmp_path_factory.mktemp("qwen"), hidden_size=256)


def test_the_simulation_is_strict():
    x = torch.ones(2, 8).to("npu:0")
    with pytest.raises(RuntimeError, match="mixes"):
        x + torch.ones(8)
    with pytest.raises(TypeError, match="float64"):
        x.double()
    with pytest.raises(RuntimeError, match="eps"):
        torch_npu.npu_rms_norm(x, x[0], eps=1.0)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1, "top_p": 0.9, "top_k": 20, "logprobs": 3, "repetition_penalty": 1.1, "presence_penalty": 1},
        {"temperature": 1, "top_p": 0.9, "regex": "[a-z]*"},
    ],
)
def test_a_step_waits_for_the_device_once(folder, fields):
    with LLM(folder, devices="npu:0") as llm:
        calls.clear()
        llm.generate(["a", "bc", "def"], greedy(12, min_tokens=12, seed=0, **fields))
        steps = llm.stats().steps
    assert calls["read"] == steps >= 12
    assert calls["npu_fused_infer_attention_score"] == calls["npu_scatter_pa_kv_cache"] == 2 * steps
    assert torch_npu.state.jit_compile is False


def test_a_310p_gets_float16_and_the_reference(folder, monkeypatch, cli):
    monkeypatch.setattr(torch_npu.state, "soc", 202)
    calls.clear()
    assert "reference kernels, float16" in cli("generate", "Hi", "-m", folder, "-d", "npu", "--max-tokens", 2).err
    assert not [name for name in calls if name.startswith("npu_")]


def test_what_cannot_be_fused_says_so(folder, cli):
    done = cli("generate", "Hi", "-m", folder, "-d", "npu", "--max-tokens", 2, "--block-size", 16)
    assert (done.code, "needs block_size 128" in done.err, "ascend + sdpa kernels" in done.err) == (0, True, True)


def test_devices_lists_the_kernels_in_use(cli):
    npu = json.loads(cli("devices", "--json").out)["devices"][0]
    assert (npu["device"], npu["kernels"], set(npu["operations"].values())) == ("npu:0", "ascend", {"ascend"})


def test_a_worker_runs_on_the_npu(folder):
    with LLM(folder, devices="npu:0") as here, LLM(folder, devices="npu:0", enable_shm=True) as there:
        assert here.generate("Hi", greedy())[0].outputs == there.generate("Hi", greedy())[0].outputs
