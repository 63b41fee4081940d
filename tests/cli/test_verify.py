import json

import pytest

from vlm.configs.settings import Settings
from vlm.models.fallback import random_weights
from vlm.models.loader import ModelLoader
from vlm.models.prompts import per_image


def test_verify_passes_and_says_what_it_skipped(cli, old_llama):
    done = cli("verify", "-m", old_llama)
    assert (done.code, "Passed: top-1 agreement 100.0%" in done.out, "Skipped one image" in done.out) == (0, True, True)


def test_verify_fails_on_wrong_positions(cli, tiny_qwen, monkeypatch):
    monkeypatch.setattr(per_image, "grid_positions", lambda *_: None)
    done = cli("verify", "-m", tiny_qwen, "--json")
    report = json.loads(done.out)
    assert (done.code, report["passed"]) == (1, False)
    assert [row["largest_gap"] > 0.1 for row in report["inputs"]] == [False, True, True]
    assert report["top1_agreement"] < 1


def test_verify_does_not_fall_back_to_the_cpu(cli, tiny_qwen):
    assert cli("verify", "-m", tiny_qwen, "-d", "npu:7").code == 3


def test_random_weights_beside_transformers(cli, tiny_smolvlm):
    flags = ["--random-weights", "--layers", 1, "-w", "batch,caption", "--beside", "transformers", "--json"]
    report = json.loads(cli("bench", "-m", tiny_smolvlm, *flags).out)
    assert "random-" in report["engine"]
    assert [row["peers"]["transformers"]["answers"] for row in report["workloads"]] == [32, 4]


@pytest.mark.parametrize(("size", "billions"), [("7B", 8.29), ("3B", 3.75)])
def test_the_built_in_shapes_have_the_real_models_size(tmp_path, size, billions):
    random_weights.write_small_files(Settings(model=f"Qwen/Qwen2.5-VL-{size}-Instruct"), tmp_path, ["some text"])
    assert round(ModelLoader(Settings(model=str(tmp_path))).source.weight_counts().total / 1e9, 2) == billions
