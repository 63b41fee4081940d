"""A quantised checkpoint answers as its own dequantised weights do in transformers, and stays small."""

import copy
import json
import sys
from functools import cache

import pytest
from safetensors.torch import load_file, save_file

from tests.models.test_quantisation import divergence
from tests.support import tiny
from tests.support.helpers import run_process
from tests.support.quantising import IN_DECODER, awq, compressed, fp8, gptq, packed
from tests.support.simulated import SimulatedCuda
from tests.support.sweep import LIMIT, Case
from vlm import LLM, SettingsError
from vlm.configs.settings import Settings
from vlm.models.loader import ModelLoader

PACKED = {
    "AWQ": awq(),
    "GPTQ": gptq(),
    "GPTQ, desc_act": gptq(desc_act=True),
    "GPTQ, 8 bits by channel": gptq(8, -1, layout="gptq_v2"),
    "FP8 by tensor": fp8(),
    "FP8 by block": fp8((48, 32)),
}
COMPRESSED = {
    "W4A16": {"group_size": 32},
    "W4A16_ASYM": {"group_size": 32},
    "W8A16": {"group_size": 32},
    "W8A8": {},
    "FP8": {},
    "FP8_DYNAMIC": {},
    "FP8_BLOCK": {"block_structure": [16, 32]},
}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return cache(lambda name: Case(tmp_path_factory.mktemp("whole"), name))


def error_of(whole, quantised, exact, **settings):
    case = copy.copy(whole)
    case.expect(exact)
    assert (case.expected[0][1] - whole.expected[0][1]).abs().max() > 1e-3, "the rounding must matter"
    case.folder = quantised
    description, error = case.run(**settings)
    assert f"{settings.get('route', 'fused')} route" in description
    return error


@pytest.mark.parametrize("scheme", PACKED.values(), ids=PACKED)
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_moe", "mixtral"])
def test_awq_gptq_and_fp8(case, name, scheme, tmp_path):
    assert error_of(case(name), *packed(case(name).folder, tmp_path, scheme)) < LIMIT


@pytest.mark.parametrize("scheme", ["AWQ", "GPTQ, desc_act", "GPTQ, 8 bits by channel", "FP8 by block"])
def test_they_run_in_integer_arithmetic_too(case, scheme, tmp_path):
    quantised, _ = packed(case("qwen3_vl").folder, tmp_path, PACKED[scheme])
    with LLM(quantised) as exact:
        assert 1e-7 < divergence(exact, quantised, quantization="w8a8") < 0.02


@pytest.mark.parametrize(
    ("preset", "quantization", "arithmetic"),
    [
        *[("FP8_DYNAMIC", name, "float8") for name in (None, "fp8", "checkpoint", "int4")],
        *[("FP8_DYNAMIC", name, None) for name in ("int8", "w8a8")],
        *[("W8A8", None, None), ("W8A8", "w8a8", "int8"), ("W8A16", "w8a8", None), ("W4A16", "fp8", None)],
    ],
)
def test_a_card_rounds_only_the_activations_that_a_checkpoint_was_made_for(
    tiny_text, tmp_path, monkeypatch, preset, quantization, arithmetic
):
    from compressed_tensors.quantization import preset_name_to_scheme

    groups = {"all": preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": groups}
    settings = Settings(str(packed(tiny_text, tmp_path, (fp8()[0], config))[0]), quantization=quantization)
    assert ModelLoader(settings).kernels(SimulatedCuda(), settings).byte_arithmetic == arithmetic


def test_fp8_without_its_arithmetic_is_int8_and_says_so(tiny_text, caplog):
    with LLM(tiny_text, quantization="fp8") as llm:
        assert "int8 weights" in llm._client.describe()
    assert "no FP8 arithmetic, so the weights are rounded to int8" in caplog.text


@pytest.mark.parametrize("preset", COMPRESSED)
def test_compressed_tensors(case, preset, tmp_path):
    whole = case("qwen3_vl")
    assert error_of(whole, *compressed(whole.folder, tmp_path, preset, **COMPRESSED[preset])) < LIMIT


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("GPTQ, desc_act", {"tensor_parallel_size": 2}),
        ("GPTQ, desc_act", {"kernels": "reference"}),
        ("FP8 by block", {"kernels": "reference"}),
        ("AWQ", {"route": "paged"}),
        ("FP8 by block", {"route": "plain"}),
    ],
    ids=str,
)
def test_splits_and_other_routes(case, scheme, settings, tmp_path):
    whole = case("qwen3_5_moe")
    assert error_of(whole, *packed(whole.folder, tmp_path, PACKED[scheme]), **settings) < LIMIT


@pytest.mark.parametrize(
    ("name", "modules"),
    [("qwen3_vl", r"\.([qv]|up)_proj\.weight|lm_head|attn\.qkv\.weight|linear_fc\d\.weight"), ("idefics2", IN_DECODER)],
    ids=["any mix of modules", "under a tower of transformers'"],
)
def test_the_modules_that_a_checkpoint_leaves_out(case, name, modules, tmp_path):
    assert error_of(case(name), *packed(case(name).folder, tmp_path, awq(), modules)) < LIMIT


def test_verify_compares_with_the_dequantised_weights(case, cli, tmp_path):
    quantised, _ = packed(case("qwen3_vl").folder, tmp_path, awq())
    done = cli("verify", "-m", quantised, "--max-model-len", 1000, "--quantization", "awq", "--json")
    assert (done.code, json.loads(done.out)["largest_gap"] < 1e-3) == (0, True), done.err


ADDED_MEMORY = """
import gc, sys, psutil, vlm
def private():
    gc.collect()
    return psutil.Process().memory_full_info().uss
with vlm.LLM(sys.argv[1]) as first:
    first.generate("Hi", vlm.SamplingParams(max_tokens=2))
    before = private()
    with vlm.LLM(sys.argv[2], max_cache_size="16MiB") as llm:
        llm.generate("Hi", vlm.SamplingParams(max_tokens=2))
        print(private() - before)
"""


@pytest.mark.full
def test_four_bits_take_under_two_fifths_of_sixteen(tiny_text, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}
    whole = tiny.make_text_model(tmp_path / "whole", "qwen2", **sizes)
    quantised, _ = packed(whole, tmp_path, awq(128))
    done = run_process(sys.executable, "-c", ADDED_MEMORY, tiny_text, quantised)
    assert 0.25 < int(done.stdout) / (whole / "model.safetensors").stat().st_size < 0.4, done.stderr


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "aqlm"}, "quantised with aqlm"),
        ({"quant_method": "awq", "version": "gemv"}, "awq, with version gemv"),
        ({"quant_method": "gptq", "bits": 3}, "gptq, with bits 3"),
        ({"quant_method": "gptq", "bits": 4, "group_size": "many"}, "malformed"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name_without_the_weights(tiny_text, tmp_path, config, name):
    quantised, _ = packed(tiny_text, tmp_path, (fp8()[0], config))
    (quantised / "model.safetensors").unlink()
    with pytest.raises(SettingsError, match=name):
        LLM(quantised)


@pytest.mark.parametrize("damage", [lambda scales: None, lambda scales: scales[:, :-8].contiguous()])
def test_damaged_scales_name_their_module(case, tmp_path, damage):
    quantised, _ = packed(case("mixtral").folder, tmp_path, awq())
    weights, name = load_file(quantised / "model.safetensors"), "model.layers.1.self_attn.o_proj.scales"
    weights[name] = damage(weights[name])
    save_file({key: value for key, value in weights.items() if value is not None}, quantised / "model.safetensors")
    with pytest.raises(SettingsError, match=r"Cannot unpack model\.layers\.1\.self_attn\.o_proj"):
        LLM(quantised)
