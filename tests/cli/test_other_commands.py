import json
from random import Random

import yaml

import vlm
from tests.support.helpers import SMOLVLM
from vlm.configs.settings import Settings
from vlm.core.requests import Request
from vlm.devices.cpu.library import compiled_versions
from vlm.models.architecture import read_architecture
from vlm.models.files import ModelFiles
from vlm.models.processor import Processor
from vlm.runners.bench.workloads import WORKLOADS


def test_version_and_bare_command(cli):
    assert cli("--version").out == f"vlm {vlm.__version__}\n"
    bare = cli()
    assert (bare.code, bare.out, "Commands:" in bare.err) == (2, "", True)
    assert "generate" in cli("generat").err


def test_devices(cli):
    found = json.loads(cli("devices", "--json").out)
    cpu = found["devices"][-1]
    assert (cpu["device"], cpu["kernels"]) == ("cpu", (*compiled_versions(), "reference")[0])
    assert 0 < cpu["free_bytes"] <= cpu["total_bytes"]
    table = cli("devices").out
    assert cpu["kernels"] in table
    assert all(reason in table for reason in found["missing"].values())


def test_models(cli):
    assert {row["name"] for row in json.loads(cli("models", "--json").out)} > {"qwen2.5-vl-7b", "smolvlm-256m"}
    assert SMOLVLM in cli("models").out
    resolved = yaml.safe_load(cli("models", "qwen2.5-vl-7b").out)
    assert (resolved["processor"], resolved["engine"]["enable_prefix_cache"]) == ({"max_pixels": 1003520}, True)
    assert "did you mean 'qwen2.5-vl-7b'" in cli("models", "qwen2.5-vl").err


def test_bench_does_the_same_work_as_transformers(cli, tiny_smolvlm):
    done = cli("bench", "-m", tiny_smolvlm, "--beside", "transformers", "--seed", 0, "--json")
    rows = {row["name"]: row for row in json.loads(done.out)["workloads"]}
    work = {"single": (1, 128), "rewrite": (32, 2048), "ask": (16, 512), "caption": (4, 128), "agent": (4, 64)}
    assert {name: (row["requests"], row["new_tokens"]) for name, row in rows.items()} == work
    assert all(row["transformers"]["same_answers"] == row["requests"] for row in rows.values())


def test_bench_on_a_text_model(cli, tiny_text):
    assert [line.split()[0] for line in cli("bench", "-m", tiny_text).out.splitlines()[1:3]] == ["single", "rewrite"]
    assert "text model" in cli("bench", "-m", tiny_text, "-w", "caption").err
    assert "did you mean 'single'" in cli("bench", "-w", "singel").err


def test_the_workloads_have_their_documented_sizes_and_never_repeat():
    files = ModelFiles(SMOLVLM, None, False)
    processor, random = Processor(files, read_architecture(files, Settings()), Settings()), Random(0)

    def prepared(name):
        return [processor.prepare(Request("", prompt)).prompt for prompt in WORKLOADS[name].make(random)[:2]]

    first, second = (prompt.token_ids for prompt in prepared("rewrite"))
    assert (len(first), [a == b for a, b in zip(first, second, strict=True)].index(False)) == (92, 60)
    keys = [placed.unit.key for _ in range(2) for prompt in prepared("caption") for placed in prompt.units]
    assert len(set(keys)) == len(keys) == 4 * 5
