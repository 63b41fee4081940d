import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import vlm
from tests.support.helpers import QWEN_IMAGE, encoded, greedy, noise, user, with_images
from vlm import LLM, ArgumentParser, InputError, SamplingParams, VlmError
from vlm.configs.loader import load_settings


def test_the_public_names():
    assert all(getattr(vlm, name) for name in vlm.__all__)
    assert (vlm.VLM, vlm.RequestParams) == (LLM, SamplingParams)


def test_ids_count_on_and_results_keep_their_order(tiny_text):
    with LLM(model=tiny_text) as llm:
        first = llm.generate(["a", "bb", "ccc"], [greedy(30), greedy(1), greedy(9)])
        with pytest.raises(InputError):
            llm.generate(["fine", ""])
        assert llm.generate([]) == []
        second = llm.generate(prompt_token_ids=[[5, 6], [7]], sampling_params=greedy(2))
    assert [(r.request_id, r.prompt, r.usage.completion_tokens) for r in first] == [
        ("0", "a", 30),
        ("1", "bb", 1),
        ("2", "ccc", 9),
    ]
    assert [(r.request_id, r.prompt_token_ids, r.finished, r.status) for r in second] == [
        ("3", [5, 6], True, None),
        ("4", [7], True, None),
    ]


def test_every_message_shape_means_the_same(qwen_llm):
    picture = noise(0)
    uri = "data:image/png;base64," + base64.b64encode(encoded(picture)).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": uri, "detail": "auto"}},
        {"type": "image_url", "image_url": uri},
        {"type": "image_pil", "image_pil": picture},
        {"type": "image", "url": uri},
    ]
    results = qwen_llm.chat([[{"role": "user", "content": [part, "Hi"]}] for part in parts], greedy())
    (raw,) = qwen_llm.generate(with_images(results[0].prompt, picture), greedy())
    assert all(result.outputs == raw.outputs for result in results)
    assert "".join(qwen_llm.stream([user(picture, "Hi")], greedy())) == raw.outputs[0].text


def test_a_file_that_changed_is_not_answered_from_the_cache(qwen_llm, tmp_path):
    path, answers = tmp_path / "same-name.png", []
    for seed in (1, 2):
        noise(seed).save(path)
        answers.append(qwen_llm.chat([user(path, "What is this?")], greedy())[0].outputs)
    assert answers[0] != answers[1] == qwen_llm.chat([user(noise(2), "What is this?")], greedy())[0].outputs


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (with_images(QWEN_IMAGE, "gone.jpg"), "gone.jpg: No such file"),
        (with_images(QWEN_IMAGE, encoded(noise(0))[:500]), "truncated"),
        (with_images(QWEN_IMAGE * 2, noise(0)), r"2 <\|image_pad\|> markers for 1 image"),
        (with_images("no marker", noise(0)), "0 .* for 1 image"),
        (QWEN_IMAGE, "1 .* for 0 images"),
        (with_images(QWEN_IMAGE * 65, *[b""] * 65), "65 images, and the limit is 64"),
        (with_images(QWEN_IMAGE, noise(0, 8000, 20)), "8000x20.*aspect ratio"),
        ({"prompt": "x", "multi_modal_data": {"audio": "a.wav"}}, "'audio'"),
        ({"promt": "x"}, "did you mean 'prompt'"),
        ({"prompt_token_ids": [1, 320]}, "token id 320"),
        ("x" * 2000, "needs 2,000 tokens.*holds 1,024"),
        ("x" * 10**7, "needs at least"),
        ("\udc80", "not valid Unicode"),
        (None, "not NoneType"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_all_prompts_are_checked_before_any_runs(qwen_llm, prompt, message):
    steps = qwen_llm.stats().steps
    with pytest.raises(InputError, match=f"^Prompt 1: .*{message}"):
        qwen_llm.generate(["fine", prompt])
    assert qwen_llm.stats().steps == steps


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one message"),
        ([{"role": "robot", "content": "x"}], "role must be"),
        ([{"role": "user"}], "no content"),
        ([{"role": "user", "content": "x", "images": ["a.jpg"]}], "image_url part"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "not supported"),
        ([{"role": "user", "content": [{"type": "image"}]}], "has no image"),
        ([user(noise(0))], "is a text model"),
    ],
)
def test_bad_messages(text_llm, messages, message):
    with pytest.raises(InputError, match=message):
        text_llm.chat(messages)


def test_limits_on_sampling(text_llm):
    for fields, message in [
        ({"n": 129}, "limit is 128"),
        ({"logit_bias": {999: 1}}, "logit_bias has the token id 999"),
    ]:
        with pytest.raises(InputError, match=message):
            text_llm.generate("x", SamplingParams(**fields))


def test_closing_a_stream_cancels_it(text_llm):
    pieces = text_llm.stream("x", greedy(1000))
    next(pieces)
    pieces.close()
    text_llm.generate("y", greedy(1))
    assert (text_llm.stats().running, text_llm.stats().kv_blocks_used) == (0, 0)


def test_threads_can_share_one_llm(text_llm):
    prompts = [f"Prompt {i}" for i in range(12)]
    with ThreadPoolExecutor(6) as pool:
        apart = list(pool.map(lambda prompt: text_llm.generate(prompt, greedy(20))[0].outputs, prompts))
    assert apart == [result.outputs for result in text_llm.generate(prompts, greedy(20))]


def test_finish_or_forgetting_ends_the_engine(tiny_text):
    def engines():
        return sum(thread.name == "vlm-engine" for thread in threading.enumerate())

    before, llm = engines(), LLM(tiny_text)
    assert engines() == before + 1
    llm.finish()
    llm.finish()
    LLM(tiny_text).generate("x", greedy(1))
    assert engines() == before
    with pytest.raises(VlmError, match="finished"):
        llm.generate("x")


def test_argument_parser(capsys):
    parser = ArgumentParser()
    assert set(vars(parser.parse_args([])).values()) == {None}
    words = "--max_num_seqs 4 --devices=npu:0 --disable_prefix_cache --enable-chunked-prefill false -tp 1 --enable_shm"
    settings = load_settings(vars(parser.parse_args(words.split())), {})
    assert (settings.max_seqs_per_batch, settings.devices) == (4, "npu:0")
    assert (settings.enable_prefix_cache, settings.enable_chunked_prefill) == (False, False)
    assert (settings.enable_shm, settings.tensor_parallel_size) == (True, 1)
    assert "--disable-prefix-cache" in parser.format_help()
    for words, message in [("--block_sise 1", "did you mean --block-size"), ("--block_size x", "whole number")]:
        with pytest.raises(SystemExit, match="2"):
            parser.parse_args(words.split())
        assert message in capsys.readouterr().err
