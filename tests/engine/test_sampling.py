"""Sampling through the API, against transformers' logits and its own logits processors."""

import math
import random
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.arrivals import arriving_together
from tests.support.helpers import greedy
from tests.support.reference import reference
from vlm import LLM, InputError, SamplingParams
from vlm.core.sampling import resolve_sampling
from vlm.devices.sampling import by_histograms, by_sorting
from vlm.engine import sampler

PROMPT = "Once upon a time"


def answer(llm, params, prompt=PROMPT):
    return llm.generate(prompt, params)[0].outputs[0]


def expected_distribution(logits, temperature, min_p=0, top_k=0, top_p=1):
    scores = logits[None] / temperature
    scores = transformers.MinPLogitsWarper(min_p)(None, scores)
    scores = transformers.TopKLogitsWarper(top_k or len(logits))(None, scores)
    return transformers.TopPLogitsWarper(float(top_p))(None, scores).softmax(-1)[0]


@given(
    st.integers(0, 1000),
    st.sampled_from([0.3, 1, 4]),
    st.sampled_from([0, 0.001, 0.1]),
    st.sampled_from([0, 1, 7, 700]),
    st.sampled_from([1, 0.95, 0.5, 0.001]),
    st.sampled_from([by_sorting, by_histograms]),
)
def test_a_uniform_number_maps_to_the_filtered_distribution(seed, temperature, min_p, top_k, top_p, cut_off):
    logits = 2 * torch.randn(1500, generator=torch.Generator().manual_seed(seed))
    fields = {"temperature": temperature, "min_p": min_p, "top_k": top_k, "top_p": top_p}
    sampling, uniforms = (
        resolve_sampling(SamplingParams(**fields), {}, {}),
        [0, 1 - 2**-24, *torch.linspace(0, 1, 41)[1:-1]],
    )
    count, filters = len(uniforms), torch.tensor([sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p])
    rows = ((logits - logits.max()).repeat(count, 1), logits.argmax().repeat(count), filters.repeat(count, 1))
    tokens = sampler.draw(*rows, torch.tensor(uniforms), True, top_k, cut_off)
    expected = expected_distribution(logits, **fields)
    for uniform, token in zip(uniforms, tokens, strict=True):
        assert expected[token] > 0
        assert expected[:token].sum() - 1e-4 <= uniform <= expected[: token + 1].sum() + 1e-4


def test_draws_follow_the_models_distribution(text_llm, tiny_text):
    plain, fields = reference(tiny_text), {"temperature": 0.7, "top_k": 6, "top_p": 0.9}
    expected = expected_distribution(plain.greedy(plain.inputs(PROMPT), 1)[1][0], **fields)
    results = text_llm.generate(
        [PROMPT] * 16, [SamplingParams(n=128, max_tokens=1, seed=i, **fields) for i in range(16)]
    )
    counts = Counter(output.token_ids[0] for result in results for output in result.outputs)
    assert set(counts) == set(expected.nonzero()[:, 0].tolist())
    assert all(abs(count / 2048 - expected[token]) < 0.04 for token, count in counts.items())


def test_penalties_and_bias_apply_in_order_and_leave_logprobs_raw(text_llm, tiny_text):
    plain, bias = reference(tiny_text), {40: 4.0, 41: 3.5, 42: -100.0}
    fields = {"repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": -0.8, "logit_bias": bias}
    ours = answer(text_llm, greedy(40, logprobs=0, **fields))
    prompt = plain.tokenizer.encode(PROMPT)
    with torch.inference_mode():
        rows = plain.model(torch.tensor([prompt + ours.token_ids])).logits[0, len(prompt) - 1 : -1]
    for index, (row, token) in enumerate(zip(rows, ours.token_ids, strict=True)):
        assert ours.logprobs[index][token].logprob == pytest.approx(float(row.log_softmax(-1)[token]), abs=1e-4)
        assert ours.logprobs[index][token].rank == int((row > row[token]).sum()) + 1
        scores, before = [z + bias.get(i, 0) for i, z in enumerate(row.tolist())], ours.token_ids[:index]
        for seen in {*prompt, *before}:
            scores[seen] *= 1 / 1.3 if scores[seen] > 0 else 1.3
        for seen, count in Counter(before).items():
            scores[seen] -= 0.3 * count - 0.8
        assert token == scores.index(max(scores))
    assert ours.cumulative_logprob == pytest.approx(
        sum(e[t].logprob for e, t in zip(ours.logprobs, ours.token_ids, strict=True))
    )
    for name in fields:
        assert answer(text_llm, greedy(40, **fields | {name: None})).token_ids != ours.token_ids, name


def test_a_seeded_request_is_the_same_alone_and_in_a_crowd(text_llm, tiny_text):
    seeded = SamplingParams(temperature=1.2, top_p=0.9, seed=7, n=2, max_tokens=30, logprobs=0)
    (alone,) = text_llm.generate(PROMPT, seeded)
    choose = random.Random(0)
    crowd = [greedy(40, temperature=choose.random(), top_k=choose.randrange(9), seed=seed) for seed in range(9)]
    with LLM(tiny_text, max_tokens_per_batch=9, max_cache_size=12 * 16 * 896) as llm, arriving_together(10):
        among = llm.generate([f"Other {i}" for i in range(9)] + [PROMPT], [*crowd, seeded])[-1]
        assert llm.stats().preemptions
    assert among.outputs == alone.outputs
    assert alone.outputs[0].token_ids != alone.outputs[1].token_ids
    unseeded = SamplingParams(temperature=1.2, max_tokens=30, ignore_eos=True)
    assert answer(text_llm, unseeded).token_ids != answer(text_llm, unseeded).token_ids


def test_a_seed_draws_the_numbers_that_earlier_releases_drew(tiny_text, monkeypatch):
    drawn, draw = [], sampler.draw

    def watched(logits, likeliest, filters, uniforms, *rest):
        drawn.extend(uniforms.tolist())
        return draw(logits, likeliest, filters, uniforms, *rest)

    monkeypatch.setattr(sampler, "draw", watched)
    with LLM(tiny_text, enable_speculation=False) as llm:
        answer(llm, SamplingParams(temperature=1, seed=7, max_tokens=300, ignore_eos=True), "a")
    stream = random.Random("7/0")
    assert drawn == torch.tensor([stream.random() for _ in range(300)]).tolist()


def test_the_engines_seed_makes_a_run_repeatable(tiny_text):
    def run(seed):
        with LLM(tiny_text, seed=seed) as llm:
            return [result.outputs[0].token_ids for result in llm.generate([PROMPT] * 2, greedy(20, temperature=1))]

    first, second = run(0)
    assert [first, second] == run(0) != run(1)
    assert first != second


def test_eos_min_tokens_and_ignore_eos(text_llm):
    eos = text_llm.get_tokenizer().eos_token_id
    eager = {"logit_bias": {eos: 100}, "max_tokens": 6}
    stopped = answer(text_llm, SamplingParams(**eager))
    assert (stopped.token_ids, stopped.text, stopped.finish_reason, stopped.stop_reason) == ([eos], "", "stop", None)
    last_allowed = answer(text_llm, SamplingParams(min_tokens=5, **eager))
    assert (last_allowed.token_ids.index(eos), last_allowed.finish_reason) == (5, "stop")
    ignored = answer(text_llm, SamplingParams(ignore_eos=True, skip_special_tokens=False, **eager))
    assert (ignored.text, ignored.finish_reason) == ("<|im_end|>" * 6, "length")


def test_stop_strings_and_ids(text_llm):
    letters = text_llm.get_tokenizer().encode("abcdefghijklmnopqrstuvwxyz")
    fields = {"allowed_token_ids": letters, "frequency_penalty": 2}
    whole = answer(text_llm, greedy(20, **fields))
    stop = whole.text[6:9]
    assert whole.text.index(stop) == 6
    cut = answer(text_llm, greedy(20, stop=["0", stop], **fields))
    assert (cut.text, cut.token_ids, cut.stop_reason) == (whole.text[:6], whole.token_ids[:9], stop)
    assert "".join(text_llm.stream(PROMPT, greedy(20, stop=stop, **fields))) == cut.text
    assert answer(text_llm, greedy(20, stop=stop, include_stop_str_in_output=True, **fields)).text == whole.text[:9]
    assert answer(text_llm, greedy(20, stop=stop, min_tokens=10, **fields)).text == whole.text
    assert answer(text_llm, greedy(8, stop=stop, **fields)).text == whole.text[:8], "held text is given in the end"
    stop_id = whole.token_ids[3]
    by_id, end = answer(text_llm, greedy(20, stop_token_ids=[stop_id], **fields)), whole.token_ids.index(stop_id)
    assert (by_id.text, by_id.token_ids[-1], by_id.stop_reason) == (whole.text[:end], stop_id, stop_id)
    avoided = answer(text_llm, greedy(20, bad_words=[stop], **fields)).text
    assert avoided[:8] == whole.text[:8]
    assert stop not in avoided
    silent = answer(text_llm, greedy(20, detokenize=False, **fields))
    assert (silent.text, silent.token_ids) == ("", whole.token_ids)


def test_ruling_out_every_token_fails_that_request_alone(text_llm):
    eos = text_llm.get_tokenizer().eos_token_id
    bad, good = text_llm.generate([PROMPT] * 2, [SamplingParams(allowed_token_ids=[eos], min_tokens=1), greedy()])
    assert isinstance(bad.error, InputError)
    assert (bad.outputs[0].finish_reason, good.outputs[0].finish_reason) == ("error", "length")


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_non_finite_logits_fail_that_request_alone(tiny_text, text_llm, tmp_path, poison, kernels):
    plain = reference(tiny_text)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_text)
    model.get_input_embeddings().weight.data[plain.tokenizer.encode("~")] = poison
    model.save_pretrained(tmp_path)
    with LLM(tmp_path, tokenizer=tiny_text, kernels=kernels) as llm:
        for params in (greedy(3), greedy(3, temperature=1, seed=0), greedy(3, prompt_logprobs=0)):
            bad, good = llm.generate(["a ~ b", PROMPT], params)
            assert "not finite" in str(bad.error)
            assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [])
            assert good.outputs[0].token_ids == answer(text_llm, params).token_ids
