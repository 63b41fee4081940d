"""Speculation changes how many steps an answer takes, and nothing else."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import QWEN_IMAGE, greedy, noise, with_images
from vlm import LLM
from vlm.engine.proposers import NgramProposer
from vlm.engine.runner import ModelRunner
from vlm.engine.sampler import Sampler
from vlm.engine.speculation import Speculator
from vlm.engine.step_cost import StepCost

PROMPTS = ["abcabcabcabcab", "one two, one two, one", with_images(f"{QWEN_IMAGE} aaaa", noise(1, 56, 84))]
FEW_TOKENS = {"allowed_token_ids": [70, 71, 72]}  # so that a random model repeats itself
SCHEMA = {
    "type": "object",
    "properties": {"a_rather_long_name": {"type": "boolean"}, "another_long_name": {"enum": ["first", "second"]}},
    "required": ["a_rather_long_name", "another_long_name"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True)
def step_seconds(monkeypatch):
    """The cost model learns from this clock, not the machine's: five rows take as long as reading the weights."""
    observe, clock = StepCost.observe, SimpleNamespace(ridge=5, observe=StepCost.observe)

    def timed(cost, rows, seconds):
        assert seconds > 0
        observe(cost, rows, math.hypot(clock.ridge, rows) / 1000)

    monkeypatch.setattr(StepCost, "observe", timed)
    monkeypatch.setattr(
        Speculator, "observe_host", lambda self, _, rows, seen=Speculator.observe_host: seen(self, 5e-4, rows)
    )
    return clock


@pytest.fixture(scope="module")
def engines(tiny_qwen):
    with (
        LLM(tiny_qwen, enable_speculation=True, block_size=4) as drafting,
        LLM(tiny_qwen, enable_speculation=False, block_size=4) as plain,
    ):
        yield drafting, plain


@pytest.mark.parametrize(
    "fields",
    [
        FEW_TOKENS | {"logprobs": 3},
        FEW_TOKENS | {"temperature": 0.7, "seed": 5, "n": 2, "top_p": 0.9, "logprobs": 1},
        FEW_TOKENS | {"frequency_penalty": 0.05, "repetition_penalty": 1.1},
        {"allowed_token_ids": list(range(70, 76)), "no_repeat_ngram_size": 5, "bad_words": ["FG"], "min_tokens": 60},
        {"regex": "(ab){9}STOP(ab){9}", "stop": ["TO"]},
        {"schema": SCHEMA, "temperature": 1, "seed": 1},
    ],
    ids=["greedy", "sampled", "penalised", "banned", "stopped", "schema"],
)
def test_answers_and_logprobs_are_the_same_to_the_bit(engines, fields):
    drafting, plain = engines
    before = drafting.stats().confirmed_tokens
    ours, expected = ([result.outputs for result in llm.generate(PROMPTS, greedy(90, **fields))] for llm in engines)
    assert ours == expected
    assert drafting.stats().confirmed_tokens > before
    assert plain.stats().guessed_tokens == drafting.stats().kv_blocks_used == 0


def test_text_that_repeats_takes_few_steps_and_text_that_does_not_wastes_few_rows(tiny_text):
    with LLM(tiny_text, enable_speculation=True) as llm:
        llm.generate("x", greedy(300, allowed_token_ids=[70]))
        repeating = llm.stats()
        llm.generate("x", greedy(300, temperature=50, seed=0))
        assert llm.stats().guessed_tokens - repeating.guessed_tokens < 100
    assert repeating.generated_tokens == 300 > 2 * repeating.steps


def test_the_engine_drafts_more_on_a_machine_where_rows_are_cheap(tiny_text, step_seconds):
    def drafted(ridge):
        step_seconds.ridge = ridge
        with LLM(tiny_text, enable_speculation=True) as llm:
            for _ in range(4):  # steps of many sizes, to learn from
                llm.generate("x", greedy(40, allowed_token_ids=[70]))
            before = llm.stats().guessed_tokens
            llm.generate("x", greedy(100, temperature=50, seed=0, **FEW_TOKENS))
            return llm.stats().guessed_tokens - before

    assert drafted(60) > 2 * drafted(2)


def test_a_step_is_sampled_once_however_many_drafts_it_has(engines, monkeypatch):
    (drafting, _), calls, sample = engines, [], Sampler.__call__
    monkeypatch.setattr(Sampler, "__call__", lambda *given: (calls.append(given[2].depths.max()), sample(*given))[1])
    before = drafting.stats().steps
    drafting.generate("x", greedy(90, regex="(ab){40}", presence_penalty=0.1, logprobs=1))
    assert len(calls) == drafting.stats().steps - before and max(calls) > 3


def test_steps_overlap_while_nothing_is_drafted(tiny_qwen, engines, monkeypatch):
    overlapped, forward = [], ModelRunner.forward

    def noting(runner, step, *rest):
        overlapped.append(bool((step.batch.token_ids < 0).any()))
        return forward(runner, step, *rest)

    asks = [greedy(90, allowed_token_ids=[70]), greedy(90, temperature=50, seed=0), greedy(90, **FEW_TOKENS)]
    expected = [engines[1].generate(PROMPTS, params) for params in asks]
    monkeypatch.setattr(ModelRunner, "forward", noting)
    with LLM(tiny_qwen, async_scheduling=True, block_size=4) as llm:
        steps = []
        for params, results in zip(asks, expected, strict=True):
            overlapped.clear()
            assert [one.outputs for one in llm.generate(PROMPTS, params)] == [one.outputs for one in results]
            steps.append((len(overlapped), sum(overlapped)))
    assert steps[0][0] < 45 and steps[1][1] > 70


def test_a_large_batch_is_left_alone(engines):
    drafting, _ = engines
    before = drafting.stats().guessed_tokens
    drafting.generate("x", greedy(40, allowed_token_ids=[70], n=16, temperature=1))
    assert drafting.stats().guessed_tokens == before


@given(st.lists(st.integers(0, 200_000), min_size=14, max_size=40, unique=True), st.integers(1, 12))
def test_a_copy_is_expected_to_go_on(source, copied):
    proposer = NgramProposer(source)
    for token_id in source[:copied]:
        proposer.observe(token_id)
    tokens, chances = zip(*proposer.propose(), strict=True)
    assert list(tokens) == (source * 2)[copied : copied + len(tokens)]
    assert list(chances) == sorted(chances, reverse=True)


@pytest.mark.parametrize("slow", [0, 1, 20])
def test_one_slow_step_hardly_changes_the_estimate(slow, step_seconds):
    cost = StepCost()
    for step in range(22):
        step_seconds.observe(cost, 1, 5 if step == slow else 0.01)
    assert cost.seconds(1) == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("ridge", [3, 30])
def test_the_cost_of_a_row_is_learnt_from_the_steps(ridge, step_seconds):
    cost = StepCost()
    for step in range(50):
        step_seconds.observe(cost, 1 + step % 6, math.hypot(ridge, 1 + step % 6) / 1000)
    assert cost.ridge == pytest.approx(ridge)
