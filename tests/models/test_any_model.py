"""Models that need their own code, a package, an image or another checkpoint."""

import json
import os
import shutil
import sys

import pytest
import torch
import transformers

from tests.support.helpers import VLM, greedy, noise, run_process, user
from tests.support.recipes import RECIPES
from tests.support.reference import reference
from vlm import LLM, InputError, SettingsError
from vlm.models.fallback import tiny_models

OWN_CODE = """
import os, pathlib
from transformers import Qwen2Config, Qwen2ForCausalLM

pathlib.Path(os.environ["PROOF_OF_RUNNING"]).touch()

class MirrorConfig(Qwen2Config):
    model_type = "mirror"

class Mirror(Qwen2ForCausalLM):
    config_class = MirrorConfig

    def __init__(self, config):
        super().__init__(config)
        self.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)
"""


def edited(source, folder, **changes):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


def tiny(folder, name):
    tiny_models.make(folder, name, RECIPES[name])
    return folder


@pytest.fixture
def mirror(tiny_text, tmp_path, monkeypatch):
    monkeypatch.setenv("PROOF_OF_RUNNING", str(tmp_path / "ran"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "code.MirrorConfig", "AutoModelForCausalLM": "code.Mirror"}
    folder = edited(tiny_text, tmp_path / "mirror", model_type="mirror", architectures=["Mirror"], auto_map=classes)
    (folder / "code.py").write_text(OWN_CODE)
    return folder


def test_remote_code_runs_only_when_trusted(mirror, tiny_text, tmp_path, cli):
    refused = cli("generate", "Hi", "-m", mirror)
    assert (refused.code, "--trust-remote-code" in refused.err, (tmp_path / "ran").exists()) == (2, True, False)
    done = run_process(
        VLM,
        "generate",
        "Hi",
        "--raw",
        "-m",
        mirror,
        "--trust-remote-code",
        "--json",
        "--logprobs",
        0,
        "--max-tokens",
        3,
    )
    assert "plain route: it runs its own code" in done.stderr
    plain, token_ids = reference(tiny_text), reference(tiny_text).inputs("Hi")["input_ids"]
    for step in json.loads(done.stdout)["logprobs"]:
        assert step["id"] == plain.model(token_ids).logits[0, -1].argmin()
        token_ids = torch.cat((token_ids, torch.tensor([[step["id"]]])), dim=1)


def test_a_missing_package_is_named(mirror):
    (mirror / "code.py").write_text("import einops_of_nobody\n" + OWN_CODE)
    done = run_process(VLM, "generate", "Hi", "-m", mirror, "--trust-remote-code")
    assert (done.returncode, "pip install einops_of_nobody" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"model_type": "llava", "architectures": ["LlavaLlamaForCausalLM"], "mm_vision_tower": "clip"}, "llava-hf/"),
        (
            {"model_type": "internvl_chat", "architectures": ["InternVLChatModel"], "auto_map": {"AutoModel": "a.B"}},
            "-hf",
        ),
        ({"model_type": "multi_modality", "architectures": ["DeepseekVL"]}, "deepseek-community/"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "pip install gptqmodel"),
        ({"quantization_config": {"quant_method": "hqq"}}, "pip install hqq"),
    ],
)
def test_what_cannot_run_names_the_way_out(tiny_text, tmp_path, changes, advice):
    with pytest.raises(SettingsError, match=advice):
        LLM(edited(tiny_text, tmp_path / "model", **changes))


def test_a_broken_torchvision_stops_only_the_models_that_need_it(tiny_qwen, tmp_path):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    (tmp_path / "torchvision-0.28.0.dist-info").mkdir()
    (tmp_path / "torchvision-0.28.0.dist-info/METADATA").write_text("Name: torchvision\nVersion: 0.28.0\n")
    needy = tiny(tmp_path / "needy", "vipllava")
    (needy / "processor_config.json").write_text('{"processor_class": "PixtralProcessor"}')
    script = f"from vlm import LLM; LLM({str(tiny_qwen)!r}); print('fine'); LLM({str(needy)!r})"
    done = run_process(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.stdout == "fine\n"
    assert "installed but does not import (operator torchvision::nms does not exist)" in done.stderr


def test_damaged_weights_on_transformers_own_routes(tmp_path):
    weights = tiny(tmp_path, "gemma") / "model.safetensors"
    with pytest.raises(SettingsError, match=r"lack model\.layers\.2"):
        LLM(edited(tmp_path, tmp_path / "deeper", num_hidden_layers=3))
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(SettingsError, match="download it again"):
        LLM(tmp_path)


def test_a_model_that_needs_an_image_and_has_no_template(tmp_path, caplog):
    (tiny(tmp_path, "paligemma") / "chat_template.jinja").unlink()
    with LLM(tmp_path) as llm:
        without, black = llm.chat([[user("caption en")], [user(noise(0).point(lambda _: 0), "caption en")]], greedy())
    assert (without.outputs, without.prompt) == (black.outputs, "caption en")
    assert ("needs an image" in caplog.text, "'bare' is a guess" in caplog.text) == (True, True)


def test_images_settings_and_typed_markers_with_the_models_own_processor(tmp_path):
    with LLM(tiny(tmp_path, "internvl"), route="paged") as llm:

        def tokens(*parts, **options):
            (result,) = llm.chat([user(*parts)], greedy(1), **options)
            assert result.error is None
            return result.usage.prompt_tokens

        wide = noise(1, 200, 100)
        usual = tokens(wide, "x")
        assert tokens(wide, "x", detail="low") == tokens(wide, "x", mm_processor_kwargs={"max_patches": 1}) == usual - 8
        assert tokens(wide, "<context_image><start_image>") == usual - 1 + len("<context_image><start_image>")
        assert llm.stats().encoded_units == 2, "another question shares the image's features"
        for bad in ({"max_patches": 10**6}, {"size": {"height": 10**6}}, {"do_resize": False}):
            with pytest.raises(InputError, match="processor setting"):
                tokens(wide, mm_processor_kwargs=bad)
        with pytest.raises(InputError, match="cut into an image"):
            llm.embed([user(wide, "x")], truncate_prompt_tokens=9)


@pytest.mark.parametrize("route", ["paged", "plain"])
def test_pooling_scores_sampling_and_grammar_on_every_route(tiny_qwen, qwen_llm, route):
    messages, params = (
        [user(noise(1), "What is this?")],
        greedy(9, temperature=1, seed=2, n=2, prompt_logprobs=0, regex="[a-z]*"),
    )
    with LLM(tiny_qwen, route=route, max_tokens_per_batch=11) as llm:
        (ours,), (theirs,) = llm.chat(messages, params), qwen_llm.chat(messages, params)
        assert ours.outputs == theirs.outputs
        scores = [[e.logprob for step in r.prompt_logprobs[1:] for e in step.values()] for r in (ours, theirs)]
        assert scores[0] == pytest.approx(scores[1], abs=2e-4)
        torch.testing.assert_close(*(e.encode(messages)[0].outputs.data for e in (llm, qwen_llm)), atol=2e-4, rtol=0)


def test_a_text_encoder_embeds_as_sentence_transformers_does():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat.", "A dog sat on a mat.", "Rain.", "word " * 400]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    states = transformers.AutoModel.from_pretrained(name)(**inputs)[0] * inputs["attention_mask"][..., None]
    with LLM(name) as llm:
        ours = torch.stack([result.outputs.data for result in llm.embed(texts, truncate_prompt_tokens=-1)])
        with pytest.raises(InputError, match="embedding model"):
            llm.generate("Hi")
    torch.testing.assert_close(ours, torch.nn.functional.normalize(states.sum(1)), atol=1e-5, rtol=0)
