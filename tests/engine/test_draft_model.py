"""A draft model, and recurrent layers under speculation, change how many steps an answer takes and nothing else."""

import math
from collections import Counter

import pytest

from tests.engine.test_speculation import FEW_TOKENS, SCHEMA
from tests.support import tiny
from tests.support.helpers import greedy, noise, user
from tests.support.recipes import RECIPES
from tests.support.simulated import simulate
from vlm import LLM
from vlm.configs.reading import read_keywords
from vlm.devices.cpu.kernels import CompiledKernels
from vlm.engine.draft_model import CachedDraftModel, DraftModel
from vlm.engine.speculation import Speculator
from vlm.engine.step_cost import StepCost
from vlm.models.fallback import tiny_models

ASKS = [[user("Tell me.")], [user("Tell me more, and more.")], [user(noise(1, 56, 84), "What?")]]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Five rows take as long as reading the weights, and a draft model's step a `share` of the model's."""
    observe, forward, calls = StepCost.observe, DraftModel.forward, Counter(share=0.1)

    def drafting(draft, batch, *rest):
        draft.cost.is_draft = True
        calls.update(passes=1, cost=math.hypot(5, batch.tokens) * calls["share"])
        return forward(draft, batch, *rest)

    def timed(cost, rows, _):
        observe(cost, rows, math.hypot(5, rows) / 1000 * (calls["share"] if hasattr(cost, "is_draft") else 1))

    monkeypatch.setattr(DraftModel, "forward", drafting)
    monkeypatch.setattr(StepCost, "observe", timed)
    monkeypatch.setattr(Speculator, "observe_host", lambda *_: None)
    return calls


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    tiny_models.make(folder := tmp_path_factory.mktemp("qwen3_5"), "qwen3_5", RECIPES["qwen3_5"])
    return folder


def answers(llm, params, asks=ASKS):
    return [result.outputs for result in llm.chat(asks, params)]


@pytest.mark.parametrize(
    "fields",
    [{"logprobs": 2}, {"temperature": 0.1, "seed": 5}, {"schema": SCHEMA, "temperature": 1, "seed": 1}],
    ids=["greedy", "sampled", "schema"],
)
@pytest.mark.parametrize("model", ["tiny_qwen", "recurrent"])
def test_answers_are_the_same(request, model, fields, caplog):
    """The model drafts for itself, so it is right on text, and often wrong where it misses an image."""
    folder = request.getfixturevalue(model)
    with LLM(folder, draft_model=folder, block_size=4) as drafting, LLM(folder, enable_speculation=False) as plain:
        for _ in range(2):  # the second time from the caches
            ours, theirs = (answers(llm, greedy(40, **fields)) for llm in (drafting, plain))
            assert [[one.token_ids for one in own] for own in ours] == [
                [one.token_ids for one in own] for own in theirs
            ]
            assert ours[0][0].cumulative_logprob == pytest.approx(theirs[0][0].cumulative_logprob, abs=1e-4)
        stats = drafting.stats()
    assert (stats.confirmed_tokens > 0, stats.kv_blocks_used) == (True, 0)
    assert stats.confirmed_tokens < stats.guessed_tokens or "seed" in fields
    assert "draft model" not in caplog.text


@pytest.mark.parametrize("model", ["tiny_text", "recurrent"])
@pytest.mark.parametrize(("most", "steps"), [(8, 36), (1, 66)])
def test_a_draft_that_is_always_right_saves_most_steps(request, model, most, steps):
    folder = request.getfixturevalue(model)
    with LLM(folder, draft_model=folder, num_speculative_tokens=most) as llm:
        answers(llm, greedy(120), ASKS[:1])
        assert llm.stats().steps <= steps


@pytest.mark.parametrize("keeps_every_state", [True, False])
def test_recurrent_layers_take_a_wrong_draft_back(recurrent, keeps_every_state, monkeypatch):
    monkeypatch.setattr(CompiledKernels, "keep_every_state", keeps_every_state)
    with LLM(recurrent, block_size=4) as drafting, LLM(recurrent, enable_speculation=False, block_size=4) as plain:
        for fields in (FEW_TOKENS | {"logprobs": 3}, FEW_TOKENS | {"temperature": 0.7, "seed": 5, "n": 2}):
            assert answers(drafting, greedy(90, **fields)) == answers(plain, greedy(90, **fields))
        assert 10 < drafting.stats().confirmed_tokens < drafting.stats().guessed_tokens


def test_a_draft_that_is_never_right_is_soon_left_alone_and_then_found_again(tiny_text, clock, monkeypatch):
    guesses, clock["share"] = DraftModel.guesses, 0.3
    with LLM(tiny_text, draft_model=tiny_text) as llm:
        with monkeypatch.context() as patches:
            patches.setattr(DraftModel, "guesses", lambda *given: [(0, rate) for _, rate in guesses(*given)])
            answers(llm, greedy(1000, no_repeat_ngram_size=2), ASKS[:1])
        assert clock["passes"] >= 2 and clock["cost"] < 0.03 * 5 * 1000
        before = llm.stats().steps
        answers(llm, greedy(3000), ASKS[1:2])
        assert llm.stats().steps - before < 2700


def test_a_model_that_is_no_faster_is_not_run(tiny_text, clock):
    clock["share"] = 1
    with LLM(tiny_text, draft_model=tiny_text) as llm:
        answers(llm, greedy(100), ASKS[:1])
    assert 0 < clock["passes"] < 10


def test_one_that_fails_loses_no_answer(tiny_text, text_llm, monkeypatch, caplog):
    monkeypatch.setattr(CachedDraftModel, "go_on", lambda *_: 1 / 0)
    with LLM(tiny_text, draft_model=tiny_text) as llm:
        assert answers(llm, greedy(20), ASKS[:2]) == answers(text_llm, greedy(20), ASKS[:2])
    assert caplog.text.count("The draft model failed") == 1


def test_one_that_cannot_be_used_says_why(tiny_text, old_llama, tmp_path, caplog):
    cases = {
        "tokenizer is not the model's": {"draft_model": old_llama},
        "speculation is off": {"draft_model": tiny_text, "num_speculative_tokens": 0},
        "paged route": {"draft_model": tiny_text, "route": "paged"},
        "config.json": {"draft_model": tmp_path},
    }
    for reason, settings in cases.items():
        caplog.clear()
        with LLM(tiny_text, **settings) as llm:
            assert answers(llm, greedy(2), ASKS[:1])[0][0].token_ids and "draft" not in llm._client.describe()
        assert "The draft model is not used" in caplog.text and reason in caplog.text


def test_other_engines_spellings(caplog):
    config = {"model": "small", "num_speculative_tokens": 3}
    assert read_keywords({"speculative_config": config}) == {"draft_model": "small", "num_speculative_tokens": 3}
    assert read_keywords({"speculative_model": "small"}) == {"draft_model": "small"}
    assert read_keywords({"speculative_config": '{"method": "ngram"}'}) == {"enable_speculation": True}
    assert read_keywords({"speculative_config": {"model": "[ngram]"}}) == {"enable_speculation": True}
    assert read_keywords({"speculative_config": {"method": "mtp"}}) == {"enable_speculation": True}
    assert read_keywords({"speculative_config": {"method": "mtp", "model": "aide"}}) == {"draft_model": "aide"}
    assert not any(read_keywords({"draft_model": "", "speculative_config": ""}).values()), "xLLM's way to say none"
    assert caplog.text == ""
    assert read_keywords({"speculative_config": config | {"method": "eagle3"}}) == {}
    assert "not by eagle3" in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("model", ["qwen2", "recurrent"])
def test_on_a_card_with_graphs(model, request, tmp_path, monkeypatch, caplog):
    simulate(monkeypatch)
    monkeypatch.setattr("vlm.devices.checks.trials._LONG", 80)
    monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 2)
    folder = tiny.make_text_model(tmp_path, model) if model == "qwen2" else request.getfixturevalue(model)
    settings = {"devices": "cuda", "dtype": "float16", "max_cache_size": "1MiB", "max_model_len": 128}
    with (
        LLM(folder, draft_model=folder, num_speculative_tokens=3, **settings) as llm,
        LLM(folder, enable_speculation=False, **settings) as plain,
    ):
        assert answers(llm, greedy(20), ASKS[:1]) == answers(plain, greedy(20), ASKS[:1])
        assert (llm.stats().steps < 12, caplog.text) == (True, "")
