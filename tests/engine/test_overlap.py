"""Steps that start before the last one's tokens are read must give what steps in turn give."""

import pytest

from tests.support.arrivals import arriving_together
from tests.support.helpers import greedy, noise, user
from tests.support.sweep import LIMIT, Case
from vlm import LLM, SamplingParams
from vlm.engine import scores
from vlm.engine.runner import ModelRunner

OPENING = "An opening that several of these share. "
PLAIN = [
    greedy(30, logprobs=2),
    greedy(1),
    greedy(25, repetition_penalty=1.4, frequency_penalty=0.5, presence_penalty=0.3),
    SamplingParams(temperature=1.3, top_p=0.9, seed=3, n=2, max_tokens=40, stop=["a", "e"], min_tokens=4),
    greedy(17, logit_bias={70: 1.5}, allowed_token_ids=list(range(60, 90)), stop_token_ids=[70]),
]
ON_THE_HOST = [greedy(12, bad_words=["abc"]), SamplingParams(regex="[a-f]{9}", seed=1), greedy(5, prompt_logprobs=1)]


@pytest.fixture
def ahead(monkeypatch):
    """The steps that started on a token which the host had not seen, and whether that was a grammar's."""
    steps, forward = [], ModelRunner.forward

    def watched(runner, step, *rest):
        if rows := (-1 - step.batch.token_ids[step.batch.token_ids < 0]).tolist():
            steps.append(any(step.batch.sequences[row].grammar for row in rows))
        return forward(runner, step, *rest)

    monkeypatch.setattr(ModelRunner, "forward", watched)
    return steps


def answers(folder, params, **settings):
    prompts = [[user(OPENING, noise(index % 2, 56, 56), f"Question {index}")] for index in range(len(params))]
    with LLM(folder, block_size=4, enable_speculation=False, **settings) as llm, arriving_together(len(params)):
        results = llm.chat(prompts, params)
        return [(result.error, result.outputs, result.prompt_logprobs) for result in results], llm.stats()


@pytest.mark.parametrize("params", [PLAIN, PLAIN + ON_THE_HOST])
@pytest.mark.parametrize(
    "settings", [{}, {"max_tokens_per_batch": 9, "max_model_len": 112, "max_cache_size": "400KiB"}]
)
def test_every_kind_of_request_gets_the_same_answer(tiny_qwen, ahead, params, settings):
    expected, _ = answers(tiny_qwen, params, **settings)
    assert not ahead
    ours, stats = answers(tiny_qwen, params, async_scheduling=True, **settings)
    assert ours == expected
    assert (len(ahead) >= 15, any(ahead)) == (True, params is not PLAIN)
    assert stats.kv_blocks_used == 0
    assert stats.preemptions or not settings or params is PLAIN


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_states_and_windows(tmp_path, ahead, name):
    assert Case(tmp_path, name).run(async_scheduling=True)[1] < LIMIT
    assert ahead


def test_an_answer_is_in_the_prefix_cache_for_the_next_turn(tiny_text):
    with LLM(tiny_text, async_scheduling=True, block_size=4) as llm:
        (first,) = llm.generate("Hello", greedy(20))
        token_ids = first.prompt_token_ids + first.outputs[0].token_ids
        assert llm.generate({"prompt_token_ids": token_ids}, greedy(1))[0].num_cached_tokens == 24


def test_a_fault_that_shows_only_when_a_step_is_read_loses_nothing(tiny_qwen, monkeypatch):
    (expected, _), download, reads = answers(tiny_qwen, PLAIN), scores.download, []

    def brittle(tensor):
        reads.append(1)
        return (lambda: 1 / 0) if len(reads) in (1, 6) else download(tensor)

    monkeypatch.setattr(scores, "download", brittle)
    assert answers(tiny_qwen, PLAIN, async_scheduling=True)[0] == expected


def test_where_it_cannot_apply_it_says_so(tiny_text, caplog):
    with LLM(tiny_text, async_scheduling=True, route="paged"):
        assert "async_scheduling has no effect on the paged route" in caplog.text
