"""Downloads from stand-ins for the Hugging Face Hub and ModelScope, on loopback."""

import hashlib
import json
import os
import sys
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.helpers import VLM, loopback_server, run_process
from vlm.configs.loader import load_settings

COMMIT = "c0ffee" + "0" * 34


class Hubs:
    """Offers the same repositories in both hubs' protocols, and notes which files are asked for."""

    def __init__(self):
        self.repositories, self.requests, self.fetched, self.environment = {}, 0, set(), {}

    def offer(self, name, folder, **more):
        self.repositories[name] = {path.name: path.read_bytes() for path in folder.iterdir()} | more

    def respond(self, handler):
        url, self.requests = urlsplit(handler.path), self.requests + 1
        name = next((name for name in self.repositories if f"/{name}/" in url.path), None)
        if not (files := self.repositories.get(name)):
            return handler.reply(404, X_Error_Code="RepoNotFound")
        sums = {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
        if f"/tree/{COMMIT}" in url.path:  # as some mirrors do
            return handler.reply(404)
        if "/tree/" in url.path:
            listing = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
        elif url.path.endswith("/repo/files"):
            entries = [{"Type": "blob", "Path": path, "Size": len(files[path]), "Sha256": sums[path]} for path in files]
            listing = {"Code": 200, "Success": True, "Data": {"Files": entries}}
        else:
            self.fetched.add(
                path := url.path.split("/", 5)[5] if "/resolve/" in url.path else parse_qs(url.query)["FilePath"][0]
            )
            return handler.reply(200, files[path], ETag=sums[path], X_Repo_Commit=COMMIT)
        return handler.reply(200, json.dumps(listing).encode(), Content_Type="application/json")

    def vlm(self, *arguments, **variables):
        return run_process(VLM, *arguments, env=self.environment | variables)


@pytest.fixture
def hubs(tmp_path):
    with loopback_server((stand_in := Hubs()).respond) as url:
        caches = {"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hub", "MODELSCOPE_CACHE": tmp_path / "scope"}
        stand_in.environment = os.environ | {name: str(path) for name, path in caches.items()}
        stand_in.environment |= {"HF_ENDPOINT": url, "MODELSCOPE_ENDPOINT": url}
        yield stand_in


def test_a_download_fetches_only_what_is_needed_and_only_once(tiny_qwen, hubs):
    needed = {path.name for path in tiny_qwen.iterdir()}
    hubs.offer("org/tiny", tiny_qwen, **dict.fromkeys(["pytorch_model.bin", "onnx/config.json", "modeling.py"], b"x"))

    def generate(prompt, model="org/tiny", **more):
        return hubs.vlm("generate", prompt, "-m", model, "--max-tokens", 2, **more)

    assert generate("far too long " * 100).returncode == 2
    assert hubs.fetched == needed - {"model.safetensors"}, "bad input is refused before the weights are fetched"
    offline = generate("Hi", HF_HUB_OFFLINE="1")
    assert (offline.returncode, "Cannot download 'org/tiny'" in offline.stderr) == (1, True)
    first = generate("Hi")
    assert (first.returncode, hubs.fetched) == (0, needed)
    assert "Downloading model.safetensors" in first.stderr
    requests = hubs.requests
    assert (generate("Hi").stdout, hubs.requests) == (first.stdout, requests)
    unknown = generate("Hi", "org/other")
    assert (unknown.returncode, unknown.stderr.count("\n")) == (2, 1)
    assert "Unknown model 'org/other'" in unknown.stderr


def test_pooling_files_are_added_to_a_cache_that_transformers_filled(hubs):
    pooling = {"modules.json": b"[]", "1_Pooling/config.json": b"{}"}
    usual = dict.fromkeys(["config.json", "tokenizer_config.json", "vocab.txt", "model.safetensors"], b'{"a": 1}')
    hubs.repositories["org/encoder"] = usual | pooling
    script = f"""
import huggingface_hub
from vlm.models.loading.files import ModelFiles
for name in {list(usual)}:
    huggingface_hub.hf_hub_download("org/encoder", name)
print(ModelFiles("org/encoder", None, False).with_pooling_files())
"""
    done = run_process(sys.executable, "-c", script, env=hubs.environment)
    assert {name: Path(done.stdout.strip(), name).read_bytes() for name in pooling} == pooling, done.stderr


def test_pull_from_modelscope_and_then_run_with_no_network(tiny_qwen, hubs, tmp_path, cli):
    hubs.offer("org/tiny-1.5", tiny_qwen)
    hubs.environment["VLLM_USE_MODELSCOPE"] = "True"
    pulled = hubs.vlm("pull", "org/tiny-1.5")
    assert (pulled.returncode, pulled.stderr.count("\n")) == (0, 1), pulled.stderr
    assert Path(pulled.stdout.strip()).is_relative_to(tmp_path / "scope")
    requests, question = hubs.requests, ["generate", "Hi", "--max-tokens", 4, "-m"]
    assert (hubs.vlm(*question, "org/tiny-1.5").stdout, hubs.requests) == (cli(*question, tiny_qwen).out, requests)
    unknown = hubs.vlm("pull", "org/other")
    assert (unknown.returncode, "ModelScope does not offer it" in unknown.stderr) == (2, True), unknown.stderr


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({"intermediate_size": 2**31}, 3, "To fit, use a model of up to"),
        ({"quantization_config": {"quant_method": "exl2"}}, 2, "quantised with exl2"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(tiny_text, hubs, changes, code, message):
    config = json.loads((tiny_text / "config.json").read_text()) | changes
    hubs.offer("org/tiny", tiny_text, **{"config.json": json.dumps(config).encode()})
    done = hubs.vlm("generate", "Hi", "-m", "org/tiny")
    assert (done.returncode, message in done.stderr, "model.safetensors" in hubs.fetched) == (code, True, False), (
        done.stderr
    )


def test_a_hub_id_gets_its_shipped_config():
    by_name = load_settings({"model": "paligemma2-3b"})
    by_id, without = (load_settings({"model": by_name.model.upper(), **more}) for more in ({}, {"config": "none"}))
    assert (by_id.prompt_format, by_id.sampling) == (by_name.prompt_format, by_name.sampling)
    assert (without.prompt_format, without.sampling) != (by_id.prompt_format, by_id.sampling)
