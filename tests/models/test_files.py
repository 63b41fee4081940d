"""Model folders that are not in order."""

import hashlib
import json
import shutil

import pytest
import torch

from vlm import LLM, SettingsError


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
