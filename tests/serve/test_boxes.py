"""Each family's boxes, in the pixels of the image as a viewer shows it."""

import json

import PIL.Image
import pytest

from tests.support.helpers import noise
from tests.support.server import CHAT, asking
from vlm.core.boxes import CONVENTIONS, View, find_boxes

CAT = [{"label": "cat", "box": [20, 20, 100, 40]}]


@pytest.mark.parametrize(
    ("model_type", "answer", "expected"),
    [
        ("qwen2_vl", "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,200),(500,400)<|box_end|>", CAT),
        ("qwen2_vl", "cat(100,200),(500,400)", CAT),
        ("qwen2_5_vl", '```json\n[{"bbox_2d": [40, 40, 200, 80], "label": "cat"}]\n```', CAT),
        ("qwen2_5_vl", '<points x1="40" y1="100" alt="eye">eye</points>', [{"label": "eye", "point": [20, 50]}]),
        ("qwen3_vl", '[{"bbox_2d": [100, 200, 500, 400], "label": "cat"}]', CAT),
        ("qwen3_5", '{"point_2d": [500, 500], "label": "eye"}', [{"label": "eye", "point": [100, 50]}]),
        ("gemma4", '[{"box_2d": [200, 100, 400, 500], "label": "cat"}]', CAT),
        ("glm4v", "cat: <|begin_of_box|>[100,200,500,400]<|end_of_box|>", CAT),
        ("internvl", "<ref>cat</ref><box>[[100, 200, 500, 400]]</box>", CAT),
        ("idefics3", "<cat><loc_50><loc_100><loc_250><loc_200>", CAT),
        ("qwen3_vl", 'The years [1990, 1991, 1992, 1993] {"bbox_2d": [1, 2, 3000, 4]} {"point": "x"}', []),
    ],
)
def test_each_convention(model_type, answer, expected):
    assert find_boxes(answer, View(CONVENTIONS[model_type], (200, 100), (400, 200))) == expected


def test_a_turned_and_resized_photo_in_a_job_and_on_the_server(rigged, cli, tmp_path):
    (exif := PIL.Image.Exif())[0x0112] = 6
    noise(0, 120, 60).save(photo := tmp_path / "a.jpg", exif=exif)  # the model sees 56 by 112
    order = 'SAY[[{"bbox_2d": [0, 56, 28, 112], "label": "<b>"} ]]'
    expected = {"boxes": [{"label": "<b>", "box": [0, 60, 30, 120]}], "image_size": [60, 120]}
    done = cli("generate", order, "--input", photo, "--server", rigged.url, "--report", tmp_path / "r.html")
    assert expected.items() <= json.loads(done.out).items()
    assert 'left:0.0%;top:50.0%;width:50.0%;height:50.0%"><b>&lt;b&gt;' in (tmp_path / "r.html").read_text()
    assert expected.items() <= rigged.ask(CHAT, messages=[asking(noise(0, 60, 120), order)])["choices"][0].items()
