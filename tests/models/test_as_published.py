"""Faults and habits of published checkpoints, rebuilt on tiny ones, and `vlm verify --shapes-only`."""

import json
import os
import shutil

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.helpers import SMOLVLM, VLM, greedy, noise, run_process, user
from tests.support.quantising import gptq, packed
from tests.support.recipes import RECIPES
from vlm import LLM
from vlm.configs.settings import Settings
from vlm.models.fallback import tiny_models
from vlm.models.fallback.config import read_config
from vlm.models.loader import ModelLoader
from vlm.models.loading.files import ModelFiles


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def build(name, folder):
    tiny_models.make(folder, name, RECIPES[name])
    return folder


def test_an_embedding_too_large_for_one_tensor_gives_the_same_answer(tmp_path, monkeypatch):
    folder, answers = build("gemma4", tmp_path), []
    for largest in (2**31, 3000):
        monkeypatch.setattr("vlm.devices.kernels._LARGEST_TABLE", largest)
        with LLM(folder, kernels="reference") as llm:
            answers.append(llm.chat([user(noise(0), "Hi")], greedy(logprobs=0))[0].outputs[0])
    assert answers[1].token_ids == answers[0].token_ids
    assert answers[1].cumulative_logprob == pytest.approx(answers[0].cumulative_logprob, abs=1e-3)


def test_a_turn_with_only_a_call_has_no_content(tiny_qwen):
    template = "{% for m in messages %}{{ m.content if m.content is string else m.content[0].text }}"
    template += "{{ m.tool_calls[0].function.arguments if m.tool_calls }}"
    template += "{{ '[closed]' if m.tool_calls and m.content }}{% endfor %}"
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [user("Hi"), {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "7"}]
    with LLM(tiny_qwen, chat_template=template) as llm:
        assert llm.chat(turns, greedy(1))[0].prompt == "Hi{}7"


def test_glms_wrapper_is_left_out_of_an_answer(cli, tiny_text, tmp_path):
    folder = shutil.copytree(tiny_text, tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(marks := ["<answer>", "<|begin_of_box|>", "<|end_of_box|>"])
    backend.save(str(folder / "tokenizer.json"))
    for mark in marks:
        flags = ["Hi", "-m", folder, "--max-tokens", 1, "--allowed-token-ids", backend.token_to_id(mark), "--json"]
        assert [json.loads(cli("generate", *flags, *raw).out)["text"] for raw in ([], ["--raw"])] == ["", mark]


def test_mistrals_wrong_pattern_is_mended(tmp_path):
    folder = tiny.make_text_model(tmp_path, "mistral")
    edit(folder / "tokenizer_config.json", lambda config: config | {"tokenizer_class": "PreTrainedTokenizerFast"})

    def merged(stored):
        vocabulary = stored["model"]["vocab"]
        vocabulary["aB"] = vocabulary.pop("Ā")
        vocabulary |= {f"filler{number}": 1000 + number for number in range(100_000)}  # a small one is left alone
        return stored | {"model": stored["model"] | {"merges": [["a", "B"]]}}

    edit(folder / "tokenizer.json", merged)
    lengths = []
    for version in ("5.0.0", "4.50.0"):  # its own rule parts words at a capital
        edit(folder / "config.json", lambda config, version=version: config | {"transformers_version": version})
        lengths.append(len(ModelLoader(Settings(model=str(folder))).prompt_parts[0].encode("aB")))
    assert lengths == [1, 2]


def test_a_flat_glm_config_reaches_transformers_whole(tmp_path):
    flat = {"model_type": "glm4v", "hidden_size": 128, "num_attention_heads": 4, "partial_rotary_factor": 0.5}
    (tmp_path / "config.json").write_text(
        json.dumps(flat | {"rope_scaling": {"type": "default", "mrope_section": [2, 3, 3]}})
    )
    text = read_config(ModelFiles(str(tmp_path), None, False), Settings(route="plain")).pretrained.text_config
    assert (text.hidden_size, text.rope_parameters["partial_rotary_factor"]) == (128, 0.5)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "gemma4", "llava_next"])
def test_shapes_only_passes_a_whole_checkpoint(cli, tmp_path, name):
    done = cli("verify", "--shapes-only", build(name, tmp_path))
    assert (done.code, [line[:2] for line in done.out.splitlines()]) == (0, ["ok"] * 4), done.out + done.err


def test_shapes_only_takes_a_quantised_checkpoint(cli, tiny_qwen, tmp_path):
    assert cli("verify", "--shapes-only", packed(tiny_qwen, tmp_path, gptq())[0]).code == 0


def test_shapes_only_names_each_fault_without_the_weights(cli, tiny_text, tmp_path):
    folder = shutil.copytree(tiny_text, tmp_path / "model")
    tensors = load_file(path := folder / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors | {"model.norm.weight": torch.ones(3)}, path)
    path.write_bytes(path.read_bytes()[: 8 + int.from_bytes(path.read_bytes()[:8], "little")])
    done = cli("verify", "--shapes-only", folder, "--chat-template", "{{ raise_exception('No') }}", "--json")
    failed = {row["name"]: row["detail"] for row in json.loads(done.out)["checks"] if not row["passed"]}
    assert (done.code, list(failed)) == (1, ["tensors", "template"])
    assert all(part in failed["tensors"] for part in ("up_proj.weight is missing", "norm.weight is [3]"))


@pytest.mark.full
def test_shapes_only_downloads_no_weights(tmp_path):
    done = run_process(VLM, "verify", "--shapes-only", SMOLVLM, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)})
    assert (done.returncode, list(tmp_path.rglob("*.safetensors"))) == (0, []), done.stdout + done.stderr
