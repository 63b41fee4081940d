"""Videos in Qwen's own form, from files and from frames that the caller has picked."""

import base64
import json
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from tests.support.helpers import encoded, greedy, noise
from tests.support.media import all_frames, write_video
from tests.support.recipes import RECIPES
from tests.support.reference import assert_same_answer
from vlm import LLM, InputError
from vlm.models.fallback import tiny_models

TEMPLATE = (
    "{% for p in messages[0].content %}"
    "{{ p.text if p.type == 'text' else '<vision_start><video><vision_end>' if p.type == 'video' "
    "else '<vision_start><image><vision_end>' }}{% endfor %} reply:"
)
FRAMES = [noise(seed, 128, 96) for seed in range(6)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        processor = tiny_models.make(folder, name, RECIPES[name] | {"template": TEMPLATE})
        side = 2 * processor.image_processor.patch_size
        stored = {"size": {"shortest_edge": 4 * side**2, "longest_edge": 40 * side**2}, "patch_size": side // 2}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(stored))
        return folder, processor, stored

    return make


def asking(video, *more, **timing):
    return [{"role": "user", "content": [{"type": "video", "video": video, **timing}, *more, "What happens?"]}]


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"])
@pytest.mark.parametrize("source", ["file", "frames"])
def test_a_video_and_an_image_equal_transformers(model, name, source, tmp_path):
    folder, images_only, stored = model(name)
    kind = transformers.Qwen2VLVideoProcessor if "qwen2" in name else transformers.Qwen3VLVideoProcessor
    processor = type(images_only)(images_only.image_processor, images_only.tokenizer, kind(**stored))
    if source == "file":
        path = write_video(tmp_path / "a.mp4", [noise(seed, 150, 90) for seed in range(45)], rate=10)
        frames, asked, options = all_frames(path), asking(path, FRAMES[0]), {"do_sample_frames": True, "fps": 2}
        metadata = {"total_num_frames": 45, "fps": 10.0, "duration": 4.5}
    else:
        frames, options = FRAMES, {"do_sample_frames": False}
        metadata = {"total_num_frames": 90, "fps": 10.0, "duration": 9.0, "frames_indices": [0, 9, 31, 50, 77, 89]}
        asked = asking((np.stack(FRAMES), metadata), FRAMES[0])
    asked[0]["content"][1] = {"type": "image", "image": FRAMES[0]}
    with LLM(folder, fps=2, max_tokens_per_batch=23, block_size=4) as llm:
        cold, warm = (llm.chat(asked, greedy(6, logprobs=-1))[0] for _ in range(2))
    media = {"videos": [np.stack(frames)], "images": [FRAMES[0]], "video_metadata": [metadata]}
    inputs = processor(text=[cold.prompt], **media, **options, return_tensors="pt")
    plain = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    output = plain.generate(
        **inputs, max_new_tokens=6, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )
    for result in (cold, warm):
        assert_same_answer(
            result, inputs, (output.sequences[0, -6:].tolist(), torch.cat(output.logits).log_softmax(-1))
        )
    assert warm.num_cached_tokens > len(warm.prompt_token_ids) - (9 if name == "qwen3_5" else 5)


@pytest.fixture(scope="module")
def qwen3(model):
    with LLM(model("qwen3_vl")[0]) as llm:
        yield llm


def test_every_way_to_give_frames_is_the_same_video(qwen3):
    times, jpegs = {"timestamps": [0, 0.5, 1, 1.5, 2, 2.5]}, [encoded(frame, "JPEG") for frame in FRAMES]
    pixels = np.stack(FRAMES)
    forms = [asking(FRAMES, **times), asking(pixels, fps=2), asking((torch.from_numpy(pixels), {"fps": 2}))]
    first, *others = qwen3.chat(forms, greedy(logprobs=1))
    raw = {"prompt": first.prompt, "multi_modal_data": {"video": (FRAMES, times)}}
    assert [one.outputs for one in (*others, *qwen3.generate(raw, greedy(logprobs=1)))] == [first.outputs] * 3
    text = qwen3.get_tokenizer().decode(first.prompt_token_ids).replace("<video>", "")
    assert text.startswith(
        "<0.2 seconds><vision_start><vision_end><1.2 seconds><vision_start><vision_end><2.2 seconds>"
    )
    uri = "data:video/jpeg;base64," + ",".join(base64.b64encode(jpeg).decode() for jpeg in jpegs)
    by_url = [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": uri}}, "What happens?"]}]
    listed, joined = qwen3.chat([asking(jpegs), by_url], greedy(logprobs=1))
    assert (joined.error, joined.outputs) == (None, listed.outputs)


def test_an_odd_frame_is_kept(qwen3):
    five, other_last = qwen3.chat([asking(FRAMES[:5]), asking([*FRAMES[:4], FRAMES[5]])], greedy(logprobs=1))
    assert (five.error, five.prompt_token_ids) == (None, other_last.prompt_token_ids)
    assert five.outputs != other_last.outputs


def test_the_same_frames_at_another_speed_share_no_positions(model):
    with LLM(model("qwen2_5_vl")[0], block_size=4) as llm:
        fast, slow = (llm.chat(asking(FRAMES, fps=rate), greedy(logprobs=1))[0] for rate in (4, 0.5))
        assert llm.stats().encoded_units == 3
        llm.reset_prefix_cache()
        assert fast.prompt_token_ids == slow.prompt_token_ids
        assert fast.outputs != slow.outputs == llm.chat(asking(FRAMES, fps=0.5), greedy(logprobs=1))[0].outputs


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (asking([]), "no frames"),
        (asking(FRAMES * 11), "over 64 frames"),
        (asking(FRAMES, timestamps=[0, 1]), "must be 6 of them"),
        (asking(FRAMES[:2], timestamps=[1, 0]), "in order"),
        (asking(FRAMES, fps=0), "times of the video's frames"),
        (asking([FRAMES[0], b"no picture"]), "not a"),
    ],
)
def test_bad_frames_name_their_cause(qwen3, messages, cause):
    with pytest.raises(InputError, match=cause):
        qwen3.chat(messages)
