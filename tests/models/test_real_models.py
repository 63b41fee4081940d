"""Real weights against plain transformers. Split images take minutes on a CPU, so they wait for `make test-full`."""

import threading
from functools import cache

import PIL.Image
import psutil
import pytest
import transformers

from tests.support.arrivals import arriving_together
from tests.support.helpers import SMOLVLM, greedy, user, wait_until
from tests.support.media import all_frames, write_video
from tests.support.reference import assert_same_answer, reference
from vlm import LLM
from vlm.inputs.samples import SAMPLE_PHOTOS

NEW_TOKENS = 24
BLOCK_BYTES = 16 * 30 * 2 * 3 * 64 * 4
PHOTOS = {name: PIL.Image.open(path).convert("RGB") for name, path in SAMPLE_PHOTOS.items()}
PHOTOS["wide cat"] = PHOTOS["cat"].crop((0, 80, 451, 190))  # five tiles
PHOTOS["wide coffee"] = PHOTOS["coffee"].crop((0, 100, 600, 250))
UNSPLIT = [("What is the capital of France?",), ("cat", "What is this?"), ("rocket", "What is this?")]
UNSPLIT += [("cat", "rocket", "What do these two pictures show?")]
SPLIT = [("wide cat", "What is this?"), ("wide coffee", "What is this?"), ("wide cat", "wide coffee", "Compare them.")]


def conversation(parts):
    return [user(*(PHOTOS.get(part, part) for part in parts))]


@cache
def expected(model, parts, split):
    plain = reference(model)
    images = [PHOTOS[part] for part in parts if part in PHOTOS]
    inputs = plain.inputs(plain.chat_text(conversation(parts)), images, do_image_splitting=split)
    return inputs, plain.greedy(inputs, NEW_TOKENS)


def check(llm, cases, split, model=SMOLVLM):
    results = llm.chat(list(map(conversation, cases)), greedy(NEW_TOKENS, logprobs=5), detail=None if split else "low")
    for parts, result in zip(cases, results, strict=True):
        assert_same_answer(result, *expected(model, parts, split), tolerance=2e-3)
    return results


def test_smolvlm_with_no_one_and_two_images():
    with LLM(SMOLVLM, max_tokens_per_batch=50) as llm:  # chunks end inside the images
        france, cat, rocket, _ = check(llm, UNSPLIT, split=False)
        assert llm.stats().encoded_units == 2
        assert all(result.num_cached_tokens >= 64 for result in check(llm, UNSPLIT, split=False)[1:])
    assert "Paris" in france.outputs[0].text
    assert "cat" in cat.outputs[0].text.lower()
    assert cat.outputs[0].text != rocket.outputs[0].text


def test_smolvlm_in_a_pool_small_enough_to_preempt():
    with LLM(SMOLVLM, max_cache_size=13 * BLOCK_BYTES, enable_speculation=False) as llm, arriving_together(2):
        check(llm, UNSPLIT[1:3], split=False)  # both prompts fit, and both answers do not
        assert llm.stats().preemptions > 0
        check(llm, UNSPLIT, split=False)


ENGINES = {
    "default": {},
    "no caches": {"disable_prefix_cache": True, "disable_encoder_cache": True},
    "no chunks": {"disable_chunked_prefill": True},
    "chunks inside images": {"max_tokens_per_batch": 37, "block_size": 8},
    "reference kernels": {"kernels": "reference"},
}


@pytest.mark.full
@pytest.mark.parametrize("settings", ENGINES.values(), ids=ENGINES)
def test_smolvlm_matrix(settings):
    with LLM(SMOLVLM, **settings) as llm:
        check(llm, UNSPLIT, split=False)
        first, second, _ = check(llm, SPLIT, split=True)
    assert first.outputs[0].text != second.outputs[0].text


@pytest.mark.full
def test_split_images_in_a_pool_small_enough_to_preempt():
    with LLM(SMOLVLM, max_cache_size=45 * BLOCK_BYTES) as llm, arriving_together(2):
        check(llm, SPLIT[:2], split=True)  # both prompts fit, and both answers do not
        assert llm.stats().preemptions > 0
        check(llm, SPLIT, split=True)


@pytest.mark.full
def test_a_whole_photo_split_into_rows_and_columns():
    with LLM(SMOLVLM) as llm:
        check(llm, [("cat", "Describe this image.")], split=True)
        assert llm.stats().encoded_units == 13


@pytest.mark.full
def test_granite_docling():
    model = "ibm-granite/granite-docling-258M"
    with LLM(model) as llm:
        check(llm, [("cat", "Convert this page to docling.")], split=False, model=model)
        check(llm, [("wide coffee", "Convert this page to docling.")], split=True, model=model)


@pytest.mark.full
def test_smolvlm2():
    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    with LLM(model) as llm:
        check(llm, UNSPLIT, split=False, model=model)


@pytest.mark.full
def test_smolvlm2_watches_a_video(tmp_path):
    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    pictures = [PHOTOS[name].resize((320, 240)) for name in ("cat", "rocket") for _ in range(15)]
    path, question = write_video(tmp_path / "clip.mp4", pictures), "What animal is at the start?"
    with LLM(model) as llm:
        (result,) = llm.chat(
            [{"role": "user", "content": [{"type": "video", "path": path}, question]}], greedy(logprobs=5)
        )
    # The words that transformers' processor writes, which the sweep compares on the processor itself.
    text = "<|im_start|>User: You are provided the following series of three frames from a 0:00:03 [H:MM:SS] video.\n"
    text += "".join(f"\nFrame from 00:0{second}:<image>" for second in range(3))
    frames = [all_frames(path)[number] for number in (0, 14, 29)]
    inputs = reference(model).inputs(
        f"{text}\n\n{question}<end_of_utterance>\nAssistant:", frames, do_image_splitting=False
    )
    assert_same_answer(result, inputs, reference(model).greedy(inputs, 8), tolerance=2e-3)
    assert "cat" in result.outputs[0].text.lower()


@pytest.mark.sweep
def test_a_video_is_read_as_by_transformers_own_video_processor(tmp_path, monkeypatch):
    from transformers import video_processing_utils as loading

    # It has a PyAV reader, but no setting that chooses it.
    load = loading.load_video
    monkeypatch.setattr(loading, "is_torchcodec_usable", lambda **_: True)
    monkeypatch.setattr(loading, "load_video", lambda path, backend, **rest: load(path, backend="pyav", **rest))
    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    pictures = [PHOTOS[name].resize((320, 240)) for name in ("cat", "rocket") for _ in range(15)]
    parts = [
        {"type": "video", "path": str(write_video(tmp_path / "clip.mp4", pictures))},
        {"type": "text", "text": "What is it?"},
    ]
    messages = [{"role": "user", "content": [{"type": "text", "text": "Look."}, *parts]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = transformers.AutoProcessor.from_pretrained(model).apply_chat_template(messages, **options)
    with LLM(model) as llm:
        (result,) = llm.chat(messages, greedy(logprobs=1))
    # torchvision's resizing differs a little from Pillow's.
    assert_same_answer(result, inputs, reference(model).greedy(inputs, 8), tolerance=0.05)


@pytest.mark.full
def test_smollm2():
    model, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "Name three rivers."}]
    plain = reference(model)
    inputs = plain.inputs(plain.chat_text(messages))
    with LLM(model) as llm:
        (result,) = llm.chat(messages, greedy(64, logprobs=5))
    assert_same_answer(result, inputs, plain.greedy(inputs, 64), tolerance=2e-3)


@pytest.mark.full
@pytest.mark.parametrize("enable_shm", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_smolvlm_on_two_devices(ranks, enable_shm):
    with LLM(SMOLVLM, devices="cpu:0,cpu:1", tensor_parallel_size=ranks, enable_shm=enable_shm) as llm:
        check(llm, UNSPLIT, split=False)
        if enable_shm:
            threading.Timer(1, psutil.Process().children()[-1].kill).start()
            check(llm, UNSPLIT * 4, split=False)
            wait_until(lambda: llm.stats().restarts == 1)


@pytest.mark.full
@pytest.mark.parametrize("route", ["paged", "plain"])
def test_smolvlm_on_the_other_routes(route):
    with LLM(SMOLVLM, route=route, max_tokens_per_batch=50) as llm:
        check(llm, UNSPLIT, split=False)


@pytest.mark.full
def test_gpt2():
    model, text = "openai-community/gpt2", "The longest river in Europe is"
    inputs = reference(model).inputs(text)
    with LLM(model, max_tokens_per_batch=4) as llm:
        (result,) = llm.generate(text, greedy(48, logprobs=5))
    assert_same_answer(result, inputs, reference(model).greedy(inputs, 48), tolerance=2e-3)
