"""Adapters against peft: alone, several in one batch, over quantised weights, and through every entrance."""

import json
import shutil
from types import SimpleNamespace

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import make_adapter
from tests.support.helpers import ROOT, SMOLVLM, greedy, noise, user
from tests.support.quantising import gptq, packed
from tests.support.recipes import RECIPES
from tests.support.reference import assert_same_answer, reference
from tests.support.server import asking, serving
from vlm import LLM, InputError, LoRARequest, SettingsError
from vlm.models.fallback import tiny_models

PICTURE = noise(1, 170, 110)
MESSAGES = [user("An opening that fills a block. ", PICTURE, "What is this?")]
CONFIGS = {
    "everything": {},
    "queries": {"r": 9, "target_modules": ["q_proj", "down_proj"], "use_rslora": True, "alpha_pattern": {"q_proj": 3}},
    "tower": {"target_modules": ["qkv", "attn.proj"], "rank_pattern": {"qkv": 2}, "modules_to_save": ["merger.ln_q"]},
    "ends": {"target_modules": ["embed_tokens", "lm_head"]},
}


@pytest.fixture(scope="module")
def adapters(tiny_qwen, tmp_path_factory):
    made = {}
    for seed, (name, config) in enumerate(CONFIGS.items()):
        folder = tmp_path_factory.mktemp(name)
        made[name] = SimpleNamespace(folder=folder, peft=make_adapter(tiny_qwen, folder, seed, **config))
    return made


def assert_as_peft(result, plain, picture=PICTURE, **options):
    inputs = plain.inputs(result.prompt, [picture], **options)
    assert_same_answer(result, inputs, plain.greedy(inputs, len(result.outputs[0].token_ids)), tolerance=5e-4)


@pytest.mark.parametrize(
    "settings", [{}, {"kernels": "reference"}, {"tensor_parallel_size": 2}, {"enable_shm": True}], ids=str
)
def test_several_adapters_and_the_base_model_in_one_batch(tiny_qwen, adapters, settings):
    modules, names = {name: one.folder for name, one in adapters.items()}, [None, *adapters]
    with LLM(tiny_qwen, lora_modules=modules, max_tokens_per_batch=90, **settings) as llm:
        for is_warm in (False, True):
            chosen = [name and LoRARequest(name) for name in names]
            results = llm.chat([MESSAGES] * len(names), greedy(12, logprobs=5), lora_request=chosen)
            for name, result in zip(names, results, strict=True):
                assert_as_peft(result, adapters[name].peft if name else reference(tiny_qwen))
                assert (result.num_cached_tokens > 0) == is_warm
        assert len({tuple(result.outputs[0].token_ids) for result in results}) == len(names)
        assert llm.stats().largest_step_sequences == len(names)
        assert llm.stats().encoded_units == 4, "the one that leaves the tower alone shares the base model's features"
        with pytest.raises(InputError, match="everything"):
            llm.chat(MESSAGES, lora_request=LoRARequest("everythin"))


@pytest.mark.parametrize("route", ["fused", "paged", "plain"])
@pytest.mark.parametrize("name", CONFIGS)
def test_one_adapter_on_every_route(tiny_qwen, adapters, name, route):
    with LLM(tiny_qwen, lora=adapters[name].folder, route=route) as llm:
        assert_as_peft(llm.chat(MESSAGES, greedy(logprobs=5))[0], adapters[name].peft)


def test_vllms_lora_request_names_its_path(tiny_qwen, adapters):
    with LLM(tiny_qwen, enable_lora=True, max_lora_rank=64, max_loras=2) as llm:
        for number, name in enumerate(("tower", "queries", "tower"), start=1):
            request = LoRARequest(name, number, str(adapters[name].folder))
            assert_as_peft(llm.chat(MESSAGES, greedy(logprobs=5), lora_request=request)[0], adapters[name].peft)
        with pytest.raises(SettingsError, match="no adapter folder"):
            llm.chat(MESSAGES, lora_request=LoRARequest("lost", 9, "./nowhere"))
        assert_as_peft(llm.chat(MESSAGES, greedy(logprobs=5))[0], reference(tiny_qwen))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "gemma3", "glm_ocr", "internvl", "llava", "paddleocr_vl"])
def test_every_linear_layer_of_a_family_over_quantised_weights(name, tmp_path, cli):
    tiny_models.make(tmp_path / "whole", name, RECIPES[name])
    quantised, exact = packed(tmp_path / "whole", tmp_path, gptq(desc_act=True))
    make_adapter(exact, tmp_path / "adapter")
    done = cli("verify", "-m", quantised, "--lora", tmp_path / "adapter", "--max-model-len", 1000, "--json")
    assert (done.code, json.loads(done.out or "{}").get("largest_gap", 1) < 1e-3) == (0, True), done.err + done.out


def test_a_real_smolvlm_equals_peft(tmp_path):
    import PIL.Image

    plain, photo = make_adapter(SMOLVLM, tmp_path, spread=0.1), PIL.Image.open(ROOT / "inputs/photos/cat.jpg")
    with LLM(SMOLVLM, lora_modules={"own": tmp_path}) as llm:
        asked = [[user(photo, "What is this?")]] * 2
        base, own = llm.chat(asked, greedy(logprobs=5), detail="low", lora_request=[None, LoRARequest("own")])
    assert_as_peft(own, plain, photo, do_image_splitting=False)
    assert abs(base.outputs[0].cumulative_logprob - own.outputs[0].cumulative_logprob) > 0.05


def with_tensors(**more):
    def change(folder):
        path = folder / "adapter_model.safetensors"
        save_file({name: x for name, x in (load_file(path) | more).items() if x is not None}, path)

    return change


def with_config(**more):
    def change(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | more))

    return change


LAYER = "base_model.model.model.language_model.layers"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_tensors(**{f"{LAYER}.7.mlp.up_proj.lora_A.weight": torch.ones(4, 96)}), "layers.7.* would not use"),
        (with_tensors(**{f"{LAYER}.0.mlp.down_proj.lora_A.weight": torch.ones(9, 64)}), "another base model"),
        (with_tensors(**{f"{LAYER}.0.mlp.down_proj.lora_B.weight": None}), "without its other half"),
        (with_config(use_dora=True), "use_dora"),
        (with_config(peft_type="IA3"), "IA3"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "no adapter_model.safetensors"),
    ],
)
@pytest.mark.parametrize("route", ["fused", "paged"])
def test_an_adapter_that_would_not_apply_whole_is_refused(tiny_qwen, adapters, tmp_path, change, cause, route):
    change(folder := shutil.copytree(adapters["queries"].folder, tmp_path / "adapter"))
    with pytest.raises(SettingsError, match=cause):
        LLM(tiny_qwen, lora=folder, route=route)


def test_an_adapter_for_another_model_is_refused(tiny_text, adapters):
    with pytest.raises(SettingsError, match="was trained on"):
        LLM(tiny_text, lora=adapters["queries"].folder)
    with pytest.raises(SettingsError, match="give that as --lora"):
        LLM(adapters["queries"].folder)


def test_a_server_offers_each_adapter_as_a_model(tiny_qwen, adapters, cli, tmp_path):
    names, options = ["tower", "queries"], {"max_tokens": 6, "temperature": 0}
    expected = {}
    for name in names:
        with LLM(tiny_qwen, lora=adapters[name].folder) as llm:
            expected[name] = llm.chat([user(PICTURE, "What?")], greedy(6, ignore_eos=False))[0].outputs[0].text
    assert expected["tower"] != expected["queries"]
    PICTURE.save(tmp_path / "a.png")
    modules = [
        f"tower={adapters['tower'].folder}",
        json.dumps({"name": "queries", "path": str(adapters["queries"].folder)}),
    ]
    with serving(tiny_qwen, "--enable-lora", "--lora-modules", *modules) as server:
        assert {model.id for model in server.openai.models.list()} > set(names)
        for name in names:
            answer = server.openai.chat.completions.create(model=name, messages=[asking(PICTURE, "What?")], **options)
            assert (answer.model, answer.choices[0].message.content) == (name, expected[name])
            flags = ["--server", server.url, "-m", name, "--max-tokens", 6, "--temperature", 0, "--json"]
            done = cli("generate", "What?", "--image", tmp_path / "a.png", *flags)
            assert json.loads(done.out)["text"] == expected[name]
        with pytest.raises(openai.NotFoundError, match="tower"):
            server.openai.chat.completions.create(model="towre", messages=[asking("What?")], **options)
    rows = [{"id": name, "prompt": "What?", "image": "a.png", "model": name} for name in names]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["-m", tiny_qwen, "--max-tokens", 6, "--temperature", 0, "--lora-modules", *modules]
    done = cli("generate", "--input", tmp_path / "rows.jsonl", *flags)
    assert {row["id"]: row["text"] for row in map(json.loads, done.out.splitlines())} == expected
