"""CLIP and SigLIP against plain transformers, and vlm search over what they embed."""

import json
from pathlib import Path

import PIL.Image
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tests.support.helpers import ROOT, noise

WORDS = ["[UNK]", "a", "red", "cat", "bicycle", "<end>"]


def make_dual(folder, family):
    layers = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = layers | {
        "vocab_size": 6,
        "max_position_embeddings": 8,
        "eos_token_id": 5,
        "bos_token_id": 0,
        "pad_token_id": 5,
    }
    vision = layers | {"image_size": 32, "patch_size": 16}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 5)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<end>"
    ).save_pretrained(folder)
    side = {"height": 32, "width": 32}
    stored = {
        "image_processor_type": f"{'CLIP' if family == 'clip' else 'Siglip'}ImageProcessor",
        "size": side,
        "crop_size": side,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(stored))
    return folder


@torch.inference_mode()
def cosines(name, phrase, paths):
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    length = model.config.text_config.max_position_embeddings
    ids = tokenizer([phrase], padding="max_length", max_length=length, return_tensors="pt")["input_ids"]
    images = AutoImageProcessor.from_pretrained(name, backend="pil")(
        list(map(PIL.Image.open, paths)), return_tensors="pt"
    )
    output = model(input_ids=ids, **images)
    return dict(zip((path.name for path in paths), (output.image_embeds @ output.text_embeds[0]).tolist(), strict=True))


def ranked(done):
    assert done.code == 0, done.err
    return {row["id"]: row["score"] for row in map(json.loads, done.out.splitlines())}


@pytest.mark.parametrize(("family", "index"), [("clip", "v.jsonl"), ("siglip", "v.parquet"), ("siglip", "v.csv")])
def test_a_phrase_and_a_picture(cli, tmp_path, monkeypatch, family, index):
    monkeypatch.chdir(tmp_path)
    model, paths = make_dual(tmp_path / "model", family), [Path(f"photos/{seed}.png") for seed in range(3)]
    Path("photos").mkdir()
    for seed, path in enumerate(paths):
        noise(seed, 4 + seed, 3).save(path)
    Path("photos/bad.png").write_text("no")
    done = cli("embed", "-m", "model", "--input", "photos", "-o", index)
    assert (done.code, "trained for embeddings" in done.err) == (1, False)
    found, expected = ranked(cli("search", "a red cat", "--index", index, "--json")), cosines(model, "a red cat", paths)
    assert found == pytest.approx(expected, abs=1e-4)
    assert list(found) == sorted(expected, key=expected.get, reverse=True)
    assert cli("search", "-i", paths[1], "--index", index, "--top", 1).out == "1.png\t1.0000\n"
    assert "not both together" in cli("embed", "-m", model, "--input", paths[0], "-p", "a cat").err


def test_a_model_that_was_not_trained_for_it_warns(cli, tiny_text):
    assert "useless for search" in cli("embed", "-m", tiny_text, "--input", "-", stdin=b"Hello").err


@pytest.mark.parametrize(
    ("line", "cause"),
    [('{"id": "a", "text": "b"}', "has no embedding"), ('{"embedding": [1]}', "which model"), ("", "no embeddings")],
)
def test_a_file_that_is_no_index(cli, tmp_path, line, cause):
    (tmp_path / "v.jsonl").write_text(line)
    done = cli("search", "a", "--index", tmp_path / "v.jsonl")
    assert (done.code, cause in done.err) == (2, True)


@pytest.mark.full
def test_real_siglip(cli, tmp_path):
    photos, index = ROOT / "inputs/photos", tmp_path / "v.jsonl"
    cli("embed", "-m", "siglip", "--input", photos, "-o", index)
    for phrase, best in (("A cup of Coffee, on a table!", "coffee.jpg"), ("a launch pad", "rocket.jpg")):
        found = ranked(cli("search", phrase, "--index", index, "--json"))
        expected = cosines("google/siglip-base-patch16-224", phrase, sorted(photos.glob("*.jpg")))
        assert (next(iter(found)), found) == (best, pytest.approx(expected, abs=1e-4))
