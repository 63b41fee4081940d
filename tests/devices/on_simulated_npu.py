"""test_ascend.py runs these in a process whose torch_npu is tests/support/ascend."""

import json

import pytest
import torch
import torch_npu
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch_npu.device import calls
from torch_npu.graphs import NPUGraph

from tests.devices.test_accelerators import CONVERSATIONS, assert_near_the_cpu, checked_kernels
from tests.support import tiny
from tests.support.arrivals import arriving_together
from tests.support.counting import decode_operations, warm_launches
from tests.support.helpers import greedy
from vlm import LLM
from vlm.devices.layers import Heads, Shapes
from vlm.devices.npu import operations
from vlm.devices.npu.device import Npu
from vlm.devices.quantised import quantise
from vlm.runners import verify
from vlm.runners.doctor import checks


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(Npu, "needs_own_process", False)  # where its calls are counted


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
        {"temperature": 1, "top_p": 0.9, "regex": "[a-z]*", "logit_bias": {70: 2}},
    ],
)
def test_a_decode_step_has_two_uploads_at_most_and_one_download_and_never_waits(folder, fields):
    with LLM(folder, devices="npu:0", max_seqs_per_batch=4, enforce_eager=True, enable_prefix_cache=False) as llm:
        counts = []
        for tokens in (2, 2, 12):  # the first run also uploads tables that last
            calls.clear()
            with arriving_together(3):
                llm.generate(["a", "bc", "def"], greedy(tokens, min_tokens=tokens, seed=0, **fields))
            counts.append(calls.copy())
    more = counts[2] - counts[1]
    assert [more[name] for name in ("upload", "download", "event", "read")] == [20, 10, 10, 0]
    assert more["npu_fused_infer_attention_score"] == more["npu_scatter_pa_kv_cache"] == 20
    assert torch_npu.state.jit_compile is False


def test_decode_steps_are_graphs_even_with_a_long_shared_prefix(folder):
    prompts, params = ["A shared opening. " * 22 + ending for ending in "abcd"], greedy(6, logprobs=0)
    outputs, replays = [], []
    for settings in ({"enforce_eager": True}, {}, {"max_cache_size": 10 * 128 * 1024}):
        with LLM(folder, devices="npu:0", max_seqs_per_batch=4, **settings) as llm, arriving_together(4):
            before = NPUGraph.replays
            outputs.append([result.outputs[0].token_ids for result in llm.generate(prompts, params)])
            replays.append(NPUGraph.replays - before)
    assert outputs[0] == outputs[1] == outputs[2]
    assert replays == [0, 3, 0], "the last pool is smaller than its sequences' tables together"


def test_every_warm_step_takes_a_few_launches_and_one_upload(folder):
    found = warm_launches(folder, "npu:0", NPUGraph)
    assert sorted(found) == ["decode", "mixed", "prompt", "tower"]
    assert all(2 <= launches <= 10 and uploads == 1 for launches, uploads in found.values()), found


@pytest.mark.parametrize("cause", ["no stream", "task queue"])
def test_without_graphs_the_thread_is_left_as_it_was(folder, monkeypatch, caplog, cause):
    if cause == "no stream":
        monkeypatch.setattr(NPUGraph, "can_begin", False)
    else:
        monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    kernels = checked_kernels(Npu(), Shapes(64, Heads(2, 1, 64), 0))
    assert (kernels.graphs, kernels.prompt_graphs, _get_current_dispatch_mode()) == (None, None, None)
    assert ("no stream is left" if cause == "no stream" else "TASK_QUEUE_ENABLE") in caplog.text


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_310p_gets_float16_and_its_own_attention(folder, monkeypatch, caplog, quantization):
    monkeypatch.setattr(torch_npu.state, "soc", 202)
    with LLM(folder, devices="npu:0", max_cache_size="8MiB", quantization=quantization) as llm:
        calls.clear()
        results = llm.chat(CONVERSATIONS, greedy(4, logprobs=5))
        assert "float16" in llm._client.describe()
    assert (caplog.text, calls["npu_incre_flash_attention"] >= 6) == ("", True)
    assert bool(calls["npu_weight_quant_batchmatmul"]) == bool(quantization)
    assert_near_the_cpu(folder, CONVERSATIONS, results, 0.3 if quantization else 0.06)


@pytest.mark.parametrize(("soc", "most"), [(221, 450), (202, 700)])
def test_the_budget_of_operations(tmp_path, monkeypatch, soc, most):
    monkeypatch.setattr(torch_npu.state, "soc", soc)
    few, many = decode_operations(tmp_path, "npu:0")
    assert few == many <= most


def test_a_long_quantised_matrix_goes_in_parts(monkeypatch):
    monkeypatch.setattr(operations, "_MOST_SIDE", 128)
    weight, x = quantise(torch.randn(200, 128), 4), torch.randn(3, 128).half()
    calls.clear()
    product = operations.multiply_quantised(weight, torch.float16, torch.device("npu:0"))(x.to("npu:0"))
    assert calls["npu_weight_quant_batchmatmul"] == 2
    torch.testing.assert_close(product.cpu().float(), x.float() @ weight.weights().T, atol=0.05, rtol=0)


def test_what_cannot_be_fused_says_so(folder, cli):
    done = cli("generate", "Hi", "-m", folder, "-d", "npu", "--max-tokens", 2, "--block-size", 16)
    assert (done.code, "needs block_size 128" in done.err, "ascend + sdpa + graphs kernels" in done.err) == (
        0,
        True,
        True,
    )


def test_devices_lists_the_kernels_in_use(cli):
    npu = json.loads(cli("devices", "--json").out)["devices"][0]
    assert (npu["device"], npu["kernels"], set(npu["operations"].values())) == (
        "npu:0",
        "ascend + graphs",
        {"ascend", "histograms", "graphs"},
    )


def test_the_engine_has_a_process_of_its_own(folder, monkeypatch):
    with LLM(folder, devices="npu:0") as here:
        expected = here.chat(CONVERSATIONS[1], greedy())[0].outputs
    monkeypatch.undo()
    calls.clear()
    with LLM(folder, devices="npu:0") as there:
        assert (there.chat(CONVERSATIONS[1], greedy())[0].outputs, calls) == (expected, {})


def test_the_doctor_compares_a_recurrent_model_with_graphs_and_without(monkeypatch):
    monkeypatch.setattr(verify, "_INPUTS", {"one image": verify._INPUTS["one image"]})
    monkeypatch.setattr(verify, "_NEW_TOKENS", 4)
    result = checks.run("npu:0", "family qwen3_5")
    assert (result["status"], result["detail"].count("graphs")) == ("passed", 2)
