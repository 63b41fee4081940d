import base64
import json
from fractions import Fraction

import numpy as np
import pypdfium2
import pytest
from PIL import ImageOps

from tests.support.helpers import greedy, noise, user
from tests.support.media import all_frames, number_of, numbered, pdf, write_video
from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.inputs.decode import decode_image
from vlm.inputs.sources import open_media
from vlm.inputs.video import read_clip

PICTURES = [numbered(number) for number in range(100)]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a 猫:1.MP4", PICTURES[:30])


def seen(source, fps=1, max_frames=64, **settings):
    settings = Settings(**settings)
    clip = read_clip(open_media(source, settings, expects_video=True), settings, fps, max_frames)
    return clip, [decode_image(frame, settings) for frame in clip.frames]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mov", "mpeg4"),
        ("a.mkv", "libx264"),
        ("a.webm", "libvpx"),
        ("a.avi", "mpeg4"),
        ("a.ts", "libx264"),
        ("a.flv", "flv"),
        ("a.wmv", "wmv2"),
        ("b.avi", "libx264"),
        ("a.mpg", "mpeg2video"),
    ],
)
def test_the_frames_are_spread_over_the_video(tmp_path, caplog, name, codec):
    path = write_video(tmp_path / name, PICTURES, rate=25, codec=codec)
    for source in (path, path.read_bytes()):
        clip, pictures = seen(source)
        assert list(map(number_of, pictures)) == [0, 33, 66, 99]
        assert (*clip.timestamps, clip.duration) == pytest.approx([0, 1.32, 2.64, 3.96, 4], abs=0.05)
    assert list(map(number_of, seen(path, fps=1000, max_frames=500)[1])) == list(range(100))
    assert not caplog.text


def test_a_long_video_loses_its_first_and_last_second(tmp_path):
    assert list(map(number_of, seen(write_video(tmp_path / "a.mp4", PICTURES), max_frames=3)[1])) == [10, 50, 90]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_phone_video_is_turned_upright_and_mirrored_back(tmp_path, rotation, mirrored):
    stored = [(ImageOps.mirror(one) if mirrored else one).rotate(-rotation, expand=True) for one in PICTURES[5:15]]
    (picture,) = seen(write_video(tmp_path / "a.mp4", stored, rotation=rotation, mirrored=mirrored))[1]
    assert (picture.size, number_of(picture)) == ((64, 48), 5)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize(("stored", "shape"), [((32, 48), Fraction(2)), ((64, 24), Fraction(1, 2))])
def test_pixels_that_are_not_square(tmp_path, name, stored, shape):
    path = write_video(tmp_path / name, [one.resize(stored) for one in PICTURES[5:15]], pixel_shape=shape)
    (picture,) = seen(path)[1]
    assert (picture.size, number_of(picture)) == ((64, 48), 5)
    with pytest.raises(InputError, match="max_image_pixels"):
        seen(path, max_image_pixels=64 * 47)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_screen_recording_is_sampled_by_time(tmp_path, name):
    ticks = [*range(20), *range(20, 100, 10)]
    clip, pictures = seen(write_video(tmp_path / name, [PICTURES[tick] for tick in ticks], ticks=ticks))
    assert np.diff(clip.timestamps) == pytest.approx([clip.timestamps[1]] * (len(pictures) - 1), abs=0.05)
    assert clip.timestamps[-1] > 8.9
    shown = [max(tick for tick in ticks if tick <= 10 * time + 1e-3) for time in clip.timestamps]
    assert list(map(number_of, pictures)) == shown


@pytest.mark.parametrize(
    ("name", "codec", "damaged", "expected"),
    [("a.avi", "mjpeg", {0, 29}, [1, 14, 28]), ("b.mov", "mjpeg", {14}, [0, 15, 29]), ("c.mp4", "libx264", {0}, None)],
)
def test_a_damaged_frame_gives_way_to_its_neighbour(tmp_path, caplog, name, codec, damaged, expected):
    numbers = list(map(number_of, seen(write_video(tmp_path / name, PICTURES[:30], codec=codec, damaged=damaged))[1]))
    assert numbers == (expected or [12, numbers[1], 29]) and numbers[1] in (14, 15)  # 12 is the next key frame
    assert caplog.text.count("nearest good frame") == len(damaged)
    with pytest.raises(InputError, match="damaged"):
        seen(write_video(tmp_path / name, PICTURES[:30], codec=codec, damaged=range(30)))


def test_a_camcorders_file(tmp_path):
    path = write_video(tmp_path / "00001.MTS", PICTURES, rate=25, mpegts_m2ts_mode="1")
    assert list(map(number_of, seen(path)[1])) == [0, 33, 66, 99]


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("b.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_video_that_is_cut_short_is_refused(tmp_path, name, options):
    data = write_video(tmp_path / name, [noise(i, 64, 48) for i in range(60)], **options).read_bytes()
    with pytest.raises(InputError, match="truncated or damaged"):
        seen(data[: len(data) // 2])


def test_other_refusals_name_their_cause(clip, tmp_path):
    with pytest.raises(InputError, match="not an MP4"):
        seen(f"ffconcat version 1.0\nfile '{clip}'".encode())
    with pytest.raises(InputError, match="max_video_size"):
        seen(clip, max_video_size=100)
    with pytest.raises(InputError, match="max_image_pixels"):
        seen(clip, max_image_pixels=100)
    assert len(seen(clip, max_image_size=100)[1]) == 3


def test_a_model_sees_the_frames_with_their_times(qwen_llm, clip):
    frames = all_frames(clip)
    spelt = user("\nVideo frame at 0.0 s: ", frames[0], "\nVideo frame at 1.4 s: ", frames[14])
    spelt["content"] += user("\nVideo frame at 2.9 s: ", frames[29], "\n", "What?")["content"]
    uri = "data:video/mp4;base64," + base64.b64encode(clip.read_bytes()).decode()
    parts = [{"type": "video_url", "video_url": {"url": uri}}, {"type": "image_url", "image_url": {"url": uri}}]
    parts += [{"type": "video", "path": str(clip)}, {"type": "file", "file": {"file_data": uri}}]
    asked = [[{"role": "user", "content": [part, "What?"]}] for part in parts]
    expected, *results = qwen_llm.chat([[spelt], *asked], greedy(logprobs=1), detail="low")
    assert [(r.prompt_token_ids, r.outputs) for r in results] == [(expected.prompt_token_ids, expected.outputs)] * 4
    (fewer,) = qwen_llm.chat(asked[0], greedy(), mm_processor_kwargs={"max_frames": 2})
    assert fewer.prompt.count("Video frame") == 2
    with pytest.raises(InputError, match="from 1 to 64"):
        qwen_llm.chat(asked[0], mm_processor_kwargs={"max_frames": 65})


def test_the_flags_and_jobs(cli, tiny_smolvlm, clip):
    def tokens(*flags):
        done = cli("generate", "-m", tiny_smolvlm, "--max-tokens", 1, "--json", *flags)
        return json.loads(done.out)["usage"]["prompt_tokens"]

    one, three, six = (tokens("--video", clip, *flags) for flags in (["--max-frames", 1], [], ["--fps", 2]))
    assert (six - one) * 2 == (three - one) * 5 > 0
    assert tokens("--input", clip.parent, "--report", clip.with_name("page.html")) == three
    assert clip.with_name("page.html").read_text().count("<img") == 1
    assert "needs chat messages" in cli("generate", "<image>", "--raw", "--video", clip, "-m", tiny_smolvlm).err


def test_a_pdf_in_a_file_part_is_its_pages(qwen_llm):
    def asking(data, **more):
        return [{"role": "user", "content": [{"type": "file", "file": {"file_data": data, **more}}, "Total?"]}]

    document = pdf(noise(1, 100, 150), noise(2, 150, 100))
    pages = [page.render(scale=150 / 72).to_pil() for page in pypdfium2.PdfDocument(document)]
    assert not np.array_equal(*pages)
    bare = base64.b64encode(document).decode()
    asked = [[user(*pages, "Total?")], asking(bare), asking(f"data:application/pdf;base64,{bare}")]
    expected, *results = qwen_llm.chat(asked, greedy(logprobs=1))
    assert [result.outputs for result in results] == [expected.outputs] * 2
    for messages, cause in [
        (asking(document[:200], filename="bill.pdf"), "bill.pdf: it is truncated"),
        (asking(None, file_id="file-1"), "file_id"),
        (asking(pdf(*[noise(0, 8, 8)] * 65)), "65 images"),
    ]:
        with pytest.raises(InputError, match=cause):
            qwen_llm.chat(messages)
