"""Kernels and the engine on an accelerator: the one that `make test-device DEVICE=...` names, or else simulated ones.

test_ascend.py runs this file once more, on a simulated NPU.
"""

import json
import os
import re
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.arrivals import arriving_together
from tests.support.helpers import greedy, noise, user
from tests.support.quantising import fp8, packed
from tests.support.recipes import RECIPES
from tests.support.simulated import Recording, SimulatedCuda, simulate
from tests.support.sweep import Case
from vlm import LLM, DeviceError, SamplingParams
from vlm.configs.settings import Settings
from vlm.devices import reference, select
from vlm.devices.checks import choosing, trials
from vlm.devices.graphs import Graphs
from vlm.devices.layers import DeltaHeads, Heads, Shapes
from vlm.devices.paged import PlainAttention
from vlm.devices.quantised import GROUP, quantise
from vlm.devices.ranks import Ranks
from vlm.models.fallback import tiny_models

REAL = os.environ.get("TEST_DEVICE")
WIDE_HEADS = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}  # of 64, which every device fuses
SEEING = ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "smolvlm", "gemma3", "gemma4", "glm4v", "paddleocr_vl", "llava"]
SEEING += ["internvl", "mistral3"]
OPENING = "An opening that is long enough to fill even a block of the size that an NPU likes. " * 2
CONVERSATIONS = [
    [user("Short.")],
    [user(OPENING, noise(1, 170, 110), "One?")],
    [user(OPENING, noise(2), noise(1), "Two?")],
]


@pytest.fixture(params=[REAL] if REAL else ["cuda", "mps"])
def accelerator(request, monkeypatch):
    if not REAL:
        simulate(monkeypatch)
        # Both simulations take their time. test_triton.py and test_metal.py have the long sequences.
        monkeypatch.setattr(trials, "_LONG", 80)
        monkeypatch.setattr(trials, "_MANY", 2)
        if request.param == "cuda":
            pytest.importorskip("triton")
            monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 8)
    (device,) = select.select_devices(Settings(devices=request.param, cpu_fallback=False)).devices
    monkeypatch.setattr(type(device), "needs_own_process", False)  # some tests change or watch the engine
    device.activate(None)
    return device


def checked_kernels(device, shapes, **settings):
    settings = Settings(**{"dtype": "float16", "tune_kernels": False} | settings)
    kernels = device.kernels(settings, None)
    device.check_kernels(kernels, settings, replace(shapes, block_size=device.limits.block_size), Ranks())
    return kernels


def on(device, folder, **settings):
    usual = {"dtype": "float16", "max_seqs_per_batch": 4, "max_cache_size": "8MiB", "tune_kernels": not REAL}
    return LLM(folder, devices=str(device), cpu_fallback=False, **usual | settings)


@pytest.fixture(scope="module", params=["qwen", pytest.param("smolvlm", marks=() if REAL else pytest.mark.full)])
def folder(request, tmp_path_factory):
    make = tiny.make_qwen_vl if request.param == "qwen" else tiny.make_smolvlm
    return make(tmp_path_factory.mktemp(request.param), **WIDE_HEADS)


def assert_near_the_cpu(folder, prompts, results, tolerance):
    """Up to the first near tie that parts the two."""
    with LLM(folder) as cpu:
        for prompt, result in zip(prompts, results, strict=True):
            assert result.error is None
            (ours,) = result.outputs
            (theirs,) = cpu.chat(prompt, greedy(len(ours.token_ids), logprobs=-1))[0].outputs
            for step, (got, due) in enumerate(zip(ours.logprobs, theirs.logprobs, strict=True)):
                assert [e.logprob for e in got.values()] == pytest.approx([due[i].logprob for i in got], abs=tolerance)
                if ours.token_ids[step] != theirs.token_ids[step]:
                    break


@pytest.mark.parametrize(
    "shapes",
    [
        Shapes(200, Heads(7, 1, 128), 0, True, 80),
        Shapes(576, Heads(3, 3, 64), 0, False, 72, delta_heads=DeltaHeads(2, 4, 32, 32, 4), has_stacks=True),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_fast_operation_passes_the_start_up_check(accelerator, shapes, dtype, caplog):
    if dtype not in accelerator.dtypes():
        pytest.skip(f"{accelerator.name()} has no {dtype}")
    kernels = checked_kernels(accelerator, shapes, dtype=dtype)
    assert (caplog.text, kernels.dtype) == ("", getattr(torch, dtype))
    assert kernels.operation_names["attention"] == accelerator.kernel_names()[0]


def test_the_engine_matches_the_cpu(accelerator, folder, caplog):
    replays = Recording.replays
    with on(accelerator, folder, max_tokens_per_batch=150) as llm:
        results = llm.chat(CONVERSATIONS, greedy(5, logprobs=5))
        assert sum(result.num_cached_tokens for result in results) >= 128
    assert caplog.text == ""
    assert (Recording.replays > replays) == isinstance(accelerator, SimulatedCuda)
    assert_near_the_cpu(folder, CONVERSATIONS, results, 0.06)


@pytest.mark.parametrize(
    "accelerator", [REAL] if REAL else ["mps", pytest.param("cuda", marks=pytest.mark.full)], indirect=True
)
def test_windows_and_head_norms(accelerator, tmp_path):
    options = {"head_dim": 64, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    tiny.make_text_model(tmp_path, "qwen3", **options)
    prompts, replays = [[user("Longer than the window is.")], [user("x")]], Recording.replays
    with on(accelerator, tmp_path, enforce_eager=True, max_tokens_per_batch=20) as llm:
        results = llm.chat(prompts, greedy(4, logprobs=5))
    assert Recording.replays == replays
    assert_near_the_cpu(tmp_path, prompts, results, 0.06)


@pytest.mark.parametrize("kernels", ["sdpa", "reference"])
def test_the_simpler_kernels_with_every_kind_of_sampling(accelerator, folder, kernels):
    penalties = {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.2, "min_tokens": 2}
    params = [
        greedy(6, temperature=0.8, top_p=0.9, seed=1, prompt_logprobs=1, **penalties),
        greedy(6, temperature=1.2, top_k=5, min_p=0.01, seed=2, logit_bias={5: 3}, allowed_token_ids=list(range(99))),
        SamplingParams(regex="[a-f]{6}", temperature=1, seed=3),
    ]
    with on(accelerator, folder, dtype="float32", kernels=kernels) as llm, LLM(folder) as cpu:
        ours, theirs = ([r.outputs[0].token_ids for r in engine.chat(CONVERSATIONS, params)] for engine in (llm, cpu))
        assert ours == theirs
        ours, theirs = (engine.embed(CONVERSATIONS[1])[0].outputs.data for engine in (llm, cpu))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("accelerator", [REAL or "cuda"], indirect=True)
def test_recorded_sampling_gives_what_eager_sampling_does(accelerator, folder):
    params = [
        SamplingParams(temperature=1, top_p=0.9, top_k=40, seed=1, max_tokens=7, presence_penalty=1, ignore_eos=True),
        SamplingParams(temperature=1, seed=2, regex="[a-f]{6}", logit_bias={70: 1}),
    ]
    answers = []
    for is_eager in (True, False):
        with on(accelerator, folder, enforce_eager=is_eager) as llm, arriving_together(2):
            answers.append([result.outputs[0].token_ids for result in llm.generate(["a", "b"], params)])
    assert answers[0] == answers[1]
    assert len(set(answers[0][0])) > 3


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("qwen2_5_vl",) else pytest.param(name, marks=() if REAL else pytest.mark.full)
        for name in SEEING
    ],
)
@pytest.mark.parametrize("accelerator", [REAL or "cuda"], indirect=True)
def test_replays_on_other_images_and_prompts_match_the_cpu(accelerator, name, tmp_path, monkeypatch, caplog):
    """The images differ in shape and the prompts in length, but not in their padded sizes."""
    if RECIPES[name].get("needs_torchvision") and not tiny_models.HAS_TORCHVISION:
        pytest.skip("transformers needs torchvision to make this model")
    tiny_models.make(tmp_path, name, RECIPES[name], head_size=64)
    fewer = {"mm_processor_kwargs": {"max_soft_tokens": 70}} if name == "gemma4" else {}
    caplog.clear()
    replayed, run = Counter(), Graphs.run

    def watched(graphs, key, work):
        replayed[graphs._name] += (key, *graphs._staging.layout) in graphs._recorded
        run(graphs, key, work)

    monkeypatch.setattr(Graphs, "run", watched)
    monkeypatch.setattr("vlm.devices.graphs._RUNS_BEFORE_RECORDING", 0)
    prompts = [[user(noise(seed, *size), "x" * seed)] for seed, size in enumerate([(56, 112), (84, 56), (112, 56)], 1)]
    with on(accelerator, tmp_path, enable_prefix_cache=False, max_model_len=2048, **fewer) as llm:
        results = [llm.chat(prompt, greedy(2, logprobs=5))[0] for prompt in prompts]
    records_prompts = accelerator.kind == "cuda" or name not in ("qwen3_5", "gemma3", "gemma4")
    assert (caplog.text, replayed["The vision tower runs"] > 0, replayed["Prompts run"] > 0) == (
        "",
        True,
        records_prompts,
    )
    assert_near_the_cpu(tmp_path, prompts, results, 0.25 if "moe" in name else 0.08)


@pytest.mark.parametrize("accelerator", [REAL or pytest.param("cuda", marks=pytest.mark.full)], indirect=True)
def test_mixed_steps_pooling_and_prompt_scores_in_graphs(accelerator, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm.devices.graphs._RUNS_BEFORE_RECORDING", 0)
    folder, prompts = tiny.make_text_model(tmp_path, "qwen2", **WIDE_HEADS), ["a", "b" * 21, "c" * 9]
    params = [greedy(4, temperature=1, seed=1), greedy(2, prompt_logprobs=0), greedy(3, temperature=1, top_k=5, seed=2)]
    found = []
    for is_eager in (True, False):
        with on(accelerator, folder, enforce_eager=is_eager, max_tokens_per_batch=7) as llm:
            with arriving_together(3):
                results = llm.generate(prompts, params)
            scores = [next(iter(one.values())).logprob for one in results[1].prompt_logprobs[1:]]
            found.append(([one.outputs[0].token_ids for one in results], scores, llm.embed("d" * 10)[0].outputs.data))
    assert found[0][0] == found[1][0]
    torch.testing.assert_close(found[0][1:], found[1][1:], atol=0.02, rtol=0)


@pytest.mark.parametrize(("mode", "format"), [("w8a8", "int8"), ("fp8", "float8")])
@pytest.mark.parametrize("name", ["qwen2", pytest.param("qwen3_moe", marks=() if REAL else pytest.mark.full)])
@pytest.mark.parametrize("accelerator", [REAL or "cuda"], indirect=True)
def test_8_bit_arithmetic(accelerator, tmp_path, name, mode, format, caplog):
    if format not in accelerator.byte_formats():
        pytest.skip(f"{accelerator.name()} has no {format} arithmetic")
    tiny_models.make(tmp_path, name, RECIPES[name], head_size=64)
    with on(accelerator, tmp_path, quantization=mode, max_model_len=64, enforce_eager=True) as llm:
        results, (facts,) = llm.chat(CONVERSATIONS[:1], greedy(3, logprobs=5)), llm._client.engines()
    assert (caplog.text, facts.precision, facts.operations["scaled_linear"]) == (
        "",
        mode,
        accelerator.kernel_names()[0],
    )
    assert_near_the_cpu(tmp_path, CONVERSATIONS[:1], results, 0.3 if mode == "w8a8" else 1.2)
    with pytest.raises(AssertionError):  # or it was never rounded
        assert_near_the_cpu(tmp_path, CONVERSATIONS[:1], results, 0.02)


@pytest.mark.parametrize("accelerator", [REAL or pytest.param("cuda", marks=pytest.mark.full)], indirect=True)
def test_an_fp8_checkpoint_computes_in_fp8_unless_told_not_to(accelerator, tmp_path, caplog):
    if "float8" not in accelerator.byte_formats():
        pytest.skip(f"{accelerator.name()} has no FP8 arithmetic")
    quantised, exact = packed(tiny.make_text_model(tmp_path / "m", "qwen2", **WIDE_HEADS), tmp_path, fp8((48, 64)))
    for name, precision, tolerance in ((None, "fp8", 0.8), ("int8", "float16", 0.06)):
        with on(accelerator, quantised, quantization=name, max_model_len=64, enforce_eager=True) as llm:
            results = llm.chat(CONVERSATIONS[:1], greedy(2, logprobs=5))
            assert (llm._client.engines()[0].precision, caplog.text) == (precision, "")
        assert_near_the_cpu(exact, CONVERSATIONS[:1], results, tolerance)


@pytest.mark.parametrize("accelerator", [REAL or "mps"], indirect=True)
def test_verify_passes(accelerator, folder, cli):
    done = cli(
        "verify", "-m", folder, "-d", accelerator, "--max-cache-size", "8MiB", "--max-seqs-per-batch", 4, "--json"
    )
    report = json.loads(done.out)
    assert (done.code, report["passed"], len(report["inputs"])) == (0, True, 3)
    assert report["largest_gap"] > 1e-4, "it did run in 16 bits"
    assert report["devices"][0]["operations"]["attention"] == accelerator.kernel_names()[0]


def test_a_wrong_operation_is_replaced_by_the_next(accelerator, monkeypatch, caplog):
    class ForgetsOldKeys(PlainAttention):
        def __call__(self, q, cache, tables, scale, window):
            return super().__call__(q, cache, tables, scale, window or trials._LONG - 40)

    def gate_and_up_swapped(x):
        return reference.swiglu(x.roll(x.shape[-1] // 2, -1))

    def raises(*_):
        raise OSError("libatb.so: cannot open shared object file")

    wrong = {"attention": ForgetsOldKeys, "swiglu": gate_and_up_swapped, "norm": raises, "kv_write": lambda *_: None}
    monkeypatch.setattr(accelerator, "kernel_names", lambda: ("wrong", "sdpa", "reference"))
    monkeypatch.setattr(
        accelerator,
        "_fused_operations",
        lambda *_: {name: [choosing.Candidate("wrong", v)] for name, v in wrong.items()},
    )
    kernels = checked_kernels(accelerator, Shapes(64, Heads(4, 2, 64), 0))
    assert (kernels.name, kernels.operation_names["attention"]) == ("sdpa + reference", "sdpa")
    assert len(caplog.records) == 4
    assert "libatb.so" in caplog.text
    monkeypatch.setattr(choosing, "_TOLERANCE", {torch.float16: 0})
    with pytest.raises(DeviceError, match=r"norm \(reference\) failed its check"):
        checked_kernels(accelerator, Shapes(64, Heads(4, 2, 64), 0))


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl_moe", "qwen3_5", "gemma2", "mllama"])
@pytest.mark.parametrize("accelerator", [REAL or "mps"], indirect=True)
def test_other_routes_and_mechanisms(accelerator, name, tmp_path):
    settings = {"devices": str(accelerator), "cpu_fallback": False, "dtype": "float32", "max_cache_size": "8MiB"}
    description, error = Case(tmp_path, name).run(**settings)
    assert f"{RECIPES[name]['route']} route" in description
    assert error < 2e-3


@pytest.mark.parametrize("route", ["paged", "plain"])
@pytest.mark.parametrize("accelerator", [REAL or "mps"], indirect=True)
def test_layers_spread_over_the_accelerator_and_the_cpu(accelerator, folder, route, monkeypatch):
    monkeypatch.setattr("vlm.models.fallback.placing.spread", lambda *_: [0, 1])
    settings = {"dtype": "float16", "max_cache_size": "8MiB", "tensor_parallel_size": 2, "route": route}
    with LLM(folder, devices=f"{accelerator},cpu", **settings) as llm:
        results = llm.chat(CONVERSATIONS, greedy(5, logprobs=5))
    assert_near_the_cpu(folder, CONVERSATIONS, results, 0.1)


def with_rounded_weights(folder, target, bits):
    """A float32 copy whose language model holds the very values that quantisation leaves."""
    weights = load_file(shutil.copytree(folder, target) / "model.safetensors")
    for name, weight in weights.items():
        is_head = name == "lm_head.weight"
        if is_head or (name.endswith("_proj.weight") and "vis" not in name and "connector" not in name):
            own_bits = 8 if is_head else bits
            weights[name] = quantise(weight, own_bits, weight.shape[1] if own_bits == 8 else GROUP).weights()
    save_file({name: weight.float().contiguous() for name, weight in weights.items()}, target / "model.safetensors")
    return target


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("accelerator", [REAL or "mps"], indirect=True)
def test_quantisation(accelerator, folder, bits, tmp_path):
    with on(accelerator, folder, quantization=f"int{bits}") as llm:
        results = llm.chat(CONVERSATIONS, greedy(3, logprobs=5))
    assert_near_the_cpu(with_rounded_weights(folder, tmp_path / "rounded", bits), CONVERSATIONS, results, 0.06)
    if bits == 4:
        with pytest.raises(AssertionError):  # or it was never quantised
            assert_near_the_cpu(folder, CONVERSATIONS, results, 0.06)


@pytest.mark.parametrize("accelerator", [REAL or pytest.param("cuda", marks=pytest.mark.full)], indirect=True)
def test_an_fp8_cache_holds_nearly_twice_the_tokens(accelerator, tmp_path):
    if not accelerator.has_fp8_cache:
        pytest.skip(f"{accelerator} has no FP8 cache")
    folder, prompts = tiny.make_text_model(tmp_path, "qwen2", **WIDE_HEADS), [[user(OPENING)]]
    with on(accelerator, folder, kv_cache_dtype="fp8", enforce_eager=True) as llm:
        results, blocks = llm.chat(prompts, greedy(3, logprobs=5)), llm.stats().kv_blocks
    assert blocks == 2**23 // (2 * 2 * 2 * (64 + 4) * accelerator.limits.block_size)
    assert_near_the_cpu(folder, prompts, results, 0.5)
    with pytest.raises(AssertionError):  # or it was never rounded
        assert_near_the_cpu(folder, prompts, results, 0.02)


@pytest.mark.parametrize(("name", "dtype"), [("qwen2_5_vl", "float16"), ("gemma3", "float32")])
@pytest.mark.parametrize("accelerator", [REAL or "mps"], indirect=True)
def test_auto_keeps_out_of_float16_what_would_overflow_in_it(accelerator, tmp_path, monkeypatch, name, dtype):
    monkeypatch.setattr(type(accelerator), "dtypes", lambda _: ("float32", "float16"))
    tiny_models.make(tmp_path, name, RECIPES[name])
    weights = load_file(tmp_path / "model.safetensors")
    for key in [key for key in weights if re.search(r"(visual.blocks|language_model.*layers).1.mlp.down_proj.w", key)]:
        weights[key] *= 1e5 if ("visual" in key) == (name == "qwen2_5_vl") else 1
    save_file(weights, tmp_path / "model.safetensors")
    with on(accelerator, tmp_path, dtype="auto") as auto, on(accelerator, tmp_path) as half:
        results, described = auto.chat(CONVERSATIONS[1:], greedy(2, logprobs=5)), auto._client.describe()
        assert all("not finite" in str(result.error) for result in half.chat(CONVERSATIONS[1:], greedy(2)))
    assert dtype in described.rpartition("kernels")[2]
    assert_near_the_cpu(tmp_path, CONVERSATIONS[1:], results, 0.06)
