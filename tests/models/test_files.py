"""Model folders that are not in order, and downloads from a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import shutil
from urllib.parse import urlsplit

import pytest
import torch

from tests.support.helpers import VLM, loopback_server, run_process
from vlm import LLM, SettingsError

COMMIT = "c0ffee" + "0" * 34


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot read .*config.json"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "m.gguf"), "GGUF"),
        (lambda folder: cut_short(folder / "model.safetensors"), "model.safetensors.*download it again"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (lambda folder: edit_config(folder, model_type="nonsense"), "type 'nonsense'"),
        (lambda folder: edit_config(folder, quantization_config={"bits": 4}), "quantised"),
        (lambda folder: edit_config(folder, intermediate_size=99), r"gate_proj.weight as \[152, 96\]"),
        (lambda folder: edit_config(folder, num_hidden_layers=3, layer_types=None), "lack model.layers.2"),
    ],
)
def test_a_bad_folder_names_the_cause(tiny_text, tmp_path, damage, message):
    folder = shutil.copytree(tiny_text, tmp_path / "model")
    damage(folder)
    with pytest.raises(SettingsError, match=message):
        LLM(folder)


def test_pickles_may_hold_only_tensors_and_every_shard_is_needed(old_llama, tmp_path):
    folder = shutil.copytree(old_llama, tmp_path / "model")
    shard = folder / "pytorch_model-00002-of-00002.bin"
    torch.save(torch.load(shard) | {"extra": hashlib.sha256}, shard)
    with pytest.raises(SettingsError, match="more than tensors"):
        LLM(folder)
    shard.unlink()
    with pytest.raises(SettingsError, match=f"lacks {shard.name}"):
        LLM(folder)


def test_generation_config_supplies_stop_ids_and_sampling(tiny_text, text_llm, tmp_path):
    folder = shutil.copytree(tiny_text, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(200)), "temperature": 9.0}))
    with LLM(folder) as llm:
        outputs = [result.outputs[0] for result in llm.generate(["Hi"] * 20)]
    assert max(len(output.token_ids) for output in outputs) < 50
    assert len({output.token_ids[0] for output in outputs}) > 5


def test_a_download_fetches_only_what_is_needed_and_only_once(tiny_qwen, tmp_path):
    files = {path.name: path.read_bytes() for path in tiny_qwen.iterdir()}
    needed, asked = set(files), []
    files |= {"pytorch_model.bin": b"x", "onnx/config.json": b"x", "README.md": b"x", "modeling.py": b"x"}

    def respond(handler):
        path = urlsplit(handler.path).path
        asked.append(path)
        if path.startswith("/api/models/org/tiny/tree/"):
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            handler.reply(200, json.dumps(listing).encode())
        elif path.startswith("/org/tiny/resolve/"):
            data = files[path.split("/", 5)[5]]
            handler.reply(200, data, ETag=hashlib.sha256(data).hexdigest(), X_Repo_Commit=COMMIT)
        else:
            handler.reply(404, X_Error_Code="RepoNotFound")

    def fetched():
        return {path.split("/", 5)[5] for path in asked if "/resolve/" in path}

    with loopback_server(respond) as url:
        environment = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}

        def generate(prompt, model="org/tiny", **more):
            return run_process(VLM, "generate", prompt, "-m", model, "--max-tokens", 2, env=environment | more)

        assert generate("far too long " * 100).returncode == 2
        assert fetched() == needed - {"model.safetensors"}, "bad input is refused before the weights are fetched"
        offline = generate("Hi", HF_HUB_OFFLINE="1")
        assert (offline.returncode, "Cannot download 'org/tiny'" in offline.stderr) == (1, True)
        first = generate("Hi")
        assert (first.returncode, fetched()) == (0, needed)
        assert "Downloading model.safetensors" in first.stderr
        asked.clear()
        assert (generate("Hi").stdout, asked) == (first.stdout, [])
        unknown = generate("Hi", "org/other")
        assert (unknown.returncode, unknown.stderr.count("\n")) == (2, 1)
        assert "Unknown model 'org/other'" in unknown.stderr
