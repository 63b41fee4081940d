"""Tiny models against plain transformers, by every log-probability."""

import pytest
import torch

from tests.support import tiny
from tests.support.arrivals import arriving_together
from tests.support.helpers import QWEN_IMAGE, greedy, noise, user, with_images
from tests.support.reference import assert_same_answer, reference
from vlm import LLM
from vlm.models.prompts import per_image

NEW_TOKENS = 12
EVERY_LOGPROB = greedy(NEW_TOKENS, logprobs=-1)
ENGINES = {
    "default": {},
    "reference kernels": {"kernels": "reference", "max_tokens_per_batch": 23, "block_size": 4},
    "portable kernels": {"kernels": "portable"},
    "no caches": {"disable_prefix_cache": True, "disable_encoder_cache": True, "max_tokens_per_batch": 7},
    "no chunks": {"disable_chunked_prefill": True, "max_tokens_per_batch": 16},
    "chunks inside images": {"max_tokens_per_batch": 5, "block_size": 3, "encoder_cache_size": 1},
    "one at a time": {"max_seqs_per_batch": 1, "block_size": 128},
}
CONVERSATIONS = [
    [user("No picture, 没有图片.")],
    [user(noise(1, 170, 110), "One picture.")],
    [user(noise(2, 170, 110), "One picture.")],
    [user(noise(1, 170, 110), "One picture, and another question.")],
    [user("First ", noise(1, 170, 110), " then ", noise(3, 40, 150), " and both?")],
    [user(noise(3, 40, 150), noise(3, 40, 150))],
]


def images_of(messages):
    return [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]


def check_conversations(folder, llm, options=None, **chat_options):
    plain = reference(folder)
    # The second round meets warm caches.
    for _ in range(2):
        results = llm.chat(CONVERSATIONS, EVERY_LOGPROB, **chat_options)
        for messages, result in zip(CONVERSATIONS, results, strict=True):
            inputs = plain.inputs(plain.chat_text(messages), images_of(messages), **options or {})
            assert_same_answer(result, inputs, plain.greedy(inputs, NEW_TOKENS))
    assert results[1].outputs[0].token_ids != results[2].outputs[0].token_ids


@pytest.fixture(params=["tiny_qwen", "tiny_smolvlm"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("settings", ENGINES.values(), ids=ENGINES)
def test_vision_models(folder, settings):
    with LLM(folder, **settings) as llm:
        check_conversations(folder, llm)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_pool_small_enough_to_preempt(folder, prefix_cache):
    plain, conversations = reference(folder), CONVERSATIONS[1:3] * 2
    with LLM(folder, max_cache_size=18 * 16 * 896, enable_prefix_cache=prefix_cache, encoder_cache_size=1) as llm:
        with arriving_together(len(conversations)):
            results = llm.chat(conversations, greedy(100, logprobs=-1))
        assert llm.stats().preemptions > 0
    for messages, result in zip(conversations, results, strict=True):
        inputs = plain.inputs(plain.chat_text(messages), images_of(messages))
        assert_same_answer(result, inputs, plain.greedy(inputs, 100))


def test_qwen2_vl(tmp_path):
    with LLM(tiny.make_qwen_vl(tmp_path, "qwen2_vl"), max_tokens_per_batch=17) as llm:
        check_conversations(tmp_path, llm)


def test_low_detail_is_no_splitting(tiny_smolvlm):
    with LLM(tiny_smolvlm) as llm:
        check_conversations(tiny_smolvlm, llm, {"do_image_splitting": False}, detail="low")


def test_processor_settings_reach_the_pixels(tiny_qwen, qwen_llm):
    check_conversations(tiny_qwen, qwen_llm)
    for ours, theirs in [
        ({"max_pixels": 112 * 112}, {"size": {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}}),
        ({"image_mean": [0.1, 0.2, 0.3]}, {"image_mean": [0.1, 0.2, 0.3]}),
        ({"resample": 0}, {"resample": 0}),
    ]:
        check_conversations(tiny_qwen, qwen_llm, theirs, mm_processor_kwargs=ours)


def test_a_prompt_that_ends_in_an_image(tiny_qwen, qwen_llm):
    plain, text, image = reference(tiny_qwen), "See <|vision_start|><|image_pad|>", noise(4, 60, 170)
    inputs = plain.inputs(text, [image])
    (result,) = qwen_llm.generate(with_images(text, image), greedy(1, logprobs=-1))
    assert_same_answer(result, inputs, plain.greedy(inputs, 1))


def test_the_comparison_notices_missing_mrope(tiny_qwen, monkeypatch):
    monkeypatch.setattr(per_image, "grid_positions", lambda *_: None)
    with LLM(tiny_qwen) as llm, pytest.raises(AssertionError):
        check_conversations(tiny_qwen, llm)


def test_prompt_logprobs_are_right_on_a_repeat_too(tiny_qwen):
    plain, text, image = reference(tiny_qwen), f"A {QWEN_IMAGE} and some text after it, to fill blocks.", noise(5)
    inputs = plain.inputs(text, [image])
    with torch.inference_mode():
        expected = plain.model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])
    with LLM(tiny_qwen, max_tokens_per_batch=13) as llm:
        for _ in range(2):
            (result,) = llm.generate(with_images(text, image), greedy(2, prompt_logprobs=1))
            first, *rest = result.prompt_logprobs
            assert first is None
            ours = [entry[token].logprob for token, entry in zip(result.prompt_token_ids[1:], rest, strict=True)]
            assert ours == pytest.approx(expected[:, 0].tolist(), abs=2e-4)


LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
TEXT_MODELS = {
    "llama, float32, biases": ("llama", {"dtype": torch.float32, "attention_bias": True, "mlp_bias": True}),
    "llama 3 rope, tied": (
        "llama",
        {
            "tie_word_embeddings": True,
            "rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "mistral, window": ("mistral", {"sliding_window": 9, "dtype": torch.float16}),
    "qwen2, one windowed layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3, yarn": ("qwen3", {"head_dim": 40, "rope_parameters": LLAMA3_ROPE | {"rope_type": "yarn", "factor": 32.0}}),
}


@pytest.mark.parametrize(("model_type", "options"), TEXT_MODELS.values(), ids=TEXT_MODELS)
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_text_models(tmp_path, model_type, options, kernels):
    plain = reference(tiny.make_text_model(tmp_path, model_type, **options))
    texts = ["A prompt that is a good deal longer than any window.", "A prompt that is a good bit shorter.", "x"]
    with LLM(tmp_path, kernels=kernels, max_tokens_per_batch=11, block_size=4) as llm:
        for text, result in zip(texts, llm.generate(texts, EVERY_LOGPROB), strict=True):
            assert_same_answer(result, plain.inputs(text), plain.greedy(plain.inputs(text), NEW_TOKENS))


def test_a_llama_saved_in_2023(old_llama):
    plain, text = reference(old_llama), "请把下面的句子 改写 ab 龘"
    with LLM(old_llama, tokenizer_mode="slow") as llm:
        result, with_start = llm.generate([text, "<s>" + text], EVERY_LOGPROB)
    assert_same_answer(result, plain.inputs(text), plain.greedy(plain.inputs(text), NEW_TOKENS))
    assert result.prompt_token_ids.count(1) == with_start.prompt_token_ids.count(1) == 1


def test_a_16_bit_dtype_rounds_the_weights_on_the_cpu(tmp_path):
    full = tiny.make_text_model(tmp_path / "full", "llama", torch.float32)
    rounded = reference(tiny.make_text_model(tmp_path / "rounded", "llama", torch.bfloat16))
    with LLM(full, dtype=torch.bfloat16) as llm:
        (result,) = llm.generate("Hello", EVERY_LOGPROB)
    assert_same_answer(result, rounded.inputs("Hello"), rounded.greedy(rounded.inputs("Hello"), NEW_TOKENS))
