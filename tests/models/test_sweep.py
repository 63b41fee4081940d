"""Tiny checkpoints of every listed model type against transformers, and what goes wrong without each mechanism."""

import runpy
from functools import cache

import pytest

from tests.support.helpers import ROOT, noise
from tests.support.recipes import CONFIGS, RECIPES
from tests.support.sweep import LIMIT, Case
from vlm import VlmError
from vlm.configs.model_config import shipped_configs
from vlm.models.fallback import paged, paged_attention, plain, routes, whole_prompt
from vlm.models.fallback.tiny_models import HAS_TORCHVISION
from vlm.models.native import model as native

ONE_FOR_EACH_MECHANISM = (
    "idefics3 qwen3_vl qwen3_vl_moe qwen3_5 gemma2 gemma3 gemma4 paligemma llava mllama florence2 gpt2"
)
ENCODERS = {"minilm", "ms-marco-minilm", "siglip"}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return cache(lambda name: Case(tmp_path_factory.mktemp("sweep"), name))


def listed(name):
    return pytest.param(name, marks=() if name in ONE_FOR_EACH_MECHANISM.split() else pytest.mark.sweep)


@pytest.mark.parametrize("name", list(map(listed, RECIPES)))
def test_parity(case, name):
    assert HAS_TORCHVISION or not RECIPES[name].get("needs_torchvision"), (
        "make test-full has an environment with torchvision"
    )
    description, error = case(name).run()
    assert f"{RECIPES[name]['route']} route" in description
    assert error < LIMIT


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_vl", {"route": "paged"}),
        ("qwen3_vl", {"route": "plain"}),
        ("qwen3_vl", {"kernels": "reference"}),
        ("qwen3_vl", {"tensor_parallel_size": 2}),
        ("gemma3", {"route": "paged", "tensor_parallel_size": 2, "enable_shm": True, "kernels": "reference"}),
        ("qwen3_5", {"route": "paged", "max_cache_size": "40KiB"}),
        *[(name, {"route": "paged"}) for name in ("gemma3", "gemma4", "qwen3_vl_moe")],
        ("mllama", {"max_cache_size": "56KiB"}),
    ],
    ids=str,
)
def test_other_routes_splits_and_small_pools(case, name, settings):
    description, error = case(name).run(**settings)
    assert f"{settings.get('route', RECIPES[name]['route'])} route" in description
    assert error < LIMIT


def test_the_sweep_covers_every_listed_type():
    types = {name.split()[0] for name in RECIPES}
    assert types >= routes.PAGED_WRAPPERS
    assert all(name in types or name.partition("_text")[0] in types for name in routes.PAGED_DECODERS)


def _without_argument(owner, method, name):
    original = getattr(owner, method)
    return owner, method, lambda *args, **kwargs: original(*args, **kwargs | {name: None})


def _without_deepstack(images, hidden, place=paged.ImageRows.place):
    place(images, hidden)


def _without_decoder_input(name, run=paged.run_to_decoder):
    def without(model, handler, **inputs):
        return run(model, lambda forward, **given: handler(forward, **given | {name: given[name] * 0}), **inputs)

    return paged, "run_to_decoder", without


def _without_input(name, on_device=plain.on_device):
    return plain, "on_device", lambda inputs, kernels: on_device(inputs | {name: inputs[name] * 0}, kernels)


REMOVALS = {
    "deepstack, fused": ("qwen3_vl", native.ImageRows, "place", _without_deepstack),
    "deepstack, paged": ("qwen3_vl_moe", paged.ImageRows, "place", _without_deepstack),
    "M-RoPE": ("qwen3_vl_moe", whole_prompt.WholePromptPreprocessor, "_rope_positions", lambda *_: None),
    "per-layer inputs": ("gemma4", *_without_decoder_input("per_layer_inputs")),
    "sliding windows": ("gemma3", paged_attention.PagedAttentionAdapter, "_window", lambda *_: None),
    "soft caps": ("gemma2", *_without_argument(paged_attention.PagedAttentionAdapter, "attend", "softcap")),
    "images that see ahead": ("gemma3", paged_attention.PagedAttentionAdapter, "_reach", lambda *_: None),
    "a prompt that sees ahead": ("paligemma", paged_attention.PagedAttentionAdapter, "_reach", lambda *_: None),
    "bidirectional spans": ("gemma3", paged.PagedModel, "bidirectional_spans", lambda *_: []),
    "recurrent state": (
        "qwen3_5",
        paged_attention.PagedAttentionAdapter,
        "_mix",
        lambda _, forward, hidden_states, **__: forward(hidden_states),
    ),
    "cross-attention": ("mllama", *_without_input("cross_attention_mask")),
    "the encoder's input": ("florence2", *_without_input("pixel_values")),
}


@pytest.mark.parametrize("mechanism", REMOVALS)
def test_each_mechanism_is_needed(case, monkeypatch, mechanism):
    name, owner, attribute, stand_in = REMOVALS[mechanism]
    route = "auto" if "fused" in mechanism or RECIPES[name]["route"] == "plain" else "paged"
    monkeypatch.setattr(paged, "_PROBE_TOLERANCE", dict.fromkeys(paged._PROBE_TOLERANCE, 1e9))
    monkeypatch.setattr(owner, attribute, stand_in)
    # In a batch, arrival times would decide where prompts are cut. With small blocks, an image that is cut could
    # read a block that is not there yet, and so crash in place of giving wrong logits.
    assert case(name).run(route=route, max_seqs_per_batch=1, block_size=128)[1] > 10 * LIMIT


def test_a_model_that_pages_wrongly_falls_back_and_says_why(case, monkeypatch, caplog):
    monkeypatch.setattr(*REMOVALS["recurrent state"][1:])
    description, error = case("qwen3_5").run(route="paged")
    assert ("plain route" in description, error < LIMIT) == (True, True)
    assert "logits differ" in caplog.text


def test_an_unknown_attention_argument_falls_back(case, caplog):
    description, error = case("gpt_oss").run(route="paged")
    assert ("plain route" in description, error < LIMIT) == (True, True)
    assert "its attention takes" in caplog.text


def test_tokens_that_see_ahead_unannounced_are_an_error(case, monkeypatch):
    monkeypatch.delitem(routes.LOOKAHEAD, "gemma3")
    with pytest.raises(VlmError, match="see later ones"):
        case("gemma3").run(route="paged")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "config"), [(name, one) for name, listed in CONFIGS.items() for one in listed.split()]
)
def test_each_shipped_config_suits_its_type(case, cli, name, config, tmp_path):
    noise(1).save(tmp_path / "image.png")
    question = ["--image", tmp_path / "image.png"] if case(name).has_vision else ["Hello"]
    done = cli(
        "generate", *question, "-m", case(name).folder, "--config", config, "--max-model-len", 1000, "--max-tokens", 2
    )
    assert (done.code, "guess" in done.err) == (0, False), done.err


@pytest.mark.parametrize("name", ["gemma3", "florence2", "paligemma", "mllama"])
def test_verify_works_on_any_route(case, cli, name):
    done = cli("verify", "-m", case(name).folder, "--max-model-len", 1000)
    assert done.code == 0, done.err + done.out


def test_the_docs_table_and_the_configs_follow_the_sweep():
    assert runpy.run_path(str(ROOT / "scripts/model_table.py"))["page"]() == (ROOT / "docs/models.md").read_text()
    assert {one for listed in CONFIGS.values() for one in listed.split()} == set(shipped_configs()) - ENCODERS
