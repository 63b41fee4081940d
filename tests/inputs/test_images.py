import base64
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import encoded, loopback_server, noise
from vlm import InputError
from vlm.configs.settings import Settings
from vlm.inputs.decode import decode_image
from vlm.inputs.sources import open_media

PICTURE = noise(0, 12, 8)
PNG = encoded(PICTURE)
BASE64 = base64.b64encode(PNG).decode()
WHITE, RED, BLUE = [255, 255, 255], [200, 30, 30], [30, 30, 200]
HEIC = Path(__file__).with_name("red_left_blue_right.heic")


def seen(source, **settings):
    picture = decode_image(open_media(source, Settings(**settings)), Settings(**settings))
    assert picture.mode == "RGB"
    return np.asarray(picture)


def halves():
    picture = PIL.Image.new("RGB", (64, 32), tuple(RED))
    picture.paste(tuple(BLUE), (32, 0, 64, 32))
    return picture


def assert_halves(pixels, left=RED, right=BLUE, tolerance=6):
    assert pixels.shape == (32, 64, 3)
    assert np.abs(pixels[16, [8, 56]].astype(int) - [left, right]).max() <= tolerance


def test_every_way_to_name_an_image(tmp_path):
    path, pipe, array = tmp_path / "猫 100% #1.JPG", tmp_path / "pipe", np.asarray(PICTURE)
    path.write_bytes(PNG)
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=(PNG,), daemon=True).start()
    sources = [
        *(path, str(path), path.as_uri(), f"file://{path}", f"file://localhost{path}", pipe),
        *(f"data:image/png;base64,{BASE64}", f"DATA:image/jpeg;charset=utf-8;base64,{BASE64}"),
        *(BASE64, base64.encodebytes(PNG).decode(), base64.urlsafe_b64encode(PNG).decode().rstrip("=")),
        *(PNG, bytearray(PNG), io.BytesIO(PNG), PICTURE),
        *(array, array / 255, array.astype(np.int64), torch.tensor(array).permute(2, 0, 1)),
    ]
    for source in sources:
        assert np.array_equal(seen(source), array), str(source)[:60]
    assert_halves(seen(base64.b64encode(encoded(halves(), "JPEG")).decode()))  # it begins with '/', like a path


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"])
def test_formats(format):
    assert_halves(seen(encoded(halves(), format)))


def test_heic():
    assert_halves(seen(HEIC))  # stored on its side, with a rotation


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize(
    ("orientation", "stored_as"),
    [
        (2, "FLIP_LEFT_RIGHT"),
        (3, "ROTATE_180"),
        (5, "TRANSPOSE"),
        (6, "ROTATE_90"),
        (7, "TRANSVERSE"),
        (8, "ROTATE_270"),
    ],
)
def test_exif_rotation(format, orientation, stored_as):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    data = encoded(halves().transpose(PIL.Image.Transpose[stored_as]), format, exif=exif)
    assert_halves(seen(data))
    assert_halves(seen(PIL.Image.open(io.BytesIO(data))))


def test_a_broken_exif_block_does_not_hide_the_picture():
    assert_halves(seen(encoded(halves(), "JPEG", exif=b"Exif\0\0broken")))


def test_transparency_of_every_kind_is_white():
    alpha = PIL.Image.new("L", (64, 32), 255)
    alpha.paste(0, (32, 0, 64, 32))
    rgba, palette = halves(), halves().quantize(2)
    rgba.putalpha(alpha)
    hidden = palette.getpixel((60, 0))
    for source in [
        *(encoded(rgba, format, lossless=True) for format in ("PNG", "WEBP", "TIFF", "AVIF")),
        *(encoded(palette, format, transparency=hidden) for format in ("PNG", "GIF")),
        *(
            encoded(halves(), transparency=tuple(BLUE)),
            encoded(rgba.quantize(2)),
            rgba.convert("RGBa"),
            np.asarray(rgba),
        ),
    ]:
        assert_halves(seen(source), right=WHITE)
    grey, deep = (
        halves().convert("L"),
        PIL.Image.fromarray(np.repeat([[81 * 257] * 32 + [5] * 32], 32, 0).astype(np.uint16)),
    )
    for source in [
        *(encoded(rgba.convert("LA")), rgba.convert("LA").convert("La")),
        *(encoded(grey, transparency=grey.getpixel((60, 0))), encoded(deep, transparency=5)),
    ]:
        assert_halves(seen(source), [81] * 3, WHITE)
    assert seen(PIL.Image.new("RGBA", (1, 1), (0, 0, 0, 128))).tolist() == [[[127] * 3]]


def test_grey_palette_cmyk_and_deep_images():
    for source in [
        encoded(halves().convert("CMYK"), "JPEG"),
        encoded(halves().convert("CMYK"), "TIFF"),
        halves().quantize(2),
    ]:
        assert_halves(seen(source))
    assert_halves(seen(encoded(halves().convert("LAB"), "TIFF")), tolerance=16)  # 8-bit Lab is coarse
    levels = np.repeat([[50] * 32 + [200] * 32], 32, axis=0)
    for values, format in [
        (levels.astype(np.uint8), "JPEG"),
        ((levels * 257).astype(np.uint16), "PNG"),
        ((levels * 257).astype(">u2"), "TIFF"),
        ((levels * 257).astype(np.int32), "TIFF"),
        ((levels / 255).astype(np.float32), "TIFF"),
    ]:
        assert_halves(seen(encoded(PIL.Image.fromarray(values), format)), [50] * 3, [200] * 3, tolerance=1)
    assert_halves(seen(encoded(PIL.Image.fromarray(levels > 100), "TIFF", compression="group4")), [0] * 3, WHITE)


def test_later_frames_are_not_dropped_silently(tmp_path, caplog):
    halves().save(tmp_path / "scan.tif", save_all=True, append_images=[noise(1)])
    assert_halves(seen(tmp_path / "scan.tif"))
    assert "only the first is used" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("no/such/photo.jpg", "no/such/photo.jpg: No such file"),
        ("x" * 300 + ".jpg", "too long"),
        ("", "empty"),
        (b"", "it is empty"),
        (".", "a folder"),
        (b"%PDF-1.7", "a PDF"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"just text", "not a JPEG, PNG"),
        (PNG[:20], "truncated"),
        (PNG[:200], "truncated"),
        (encoded(noise(1), "JPEG")[:1500], "truncated"),
        (HEIC.read_bytes()[:-20], "truncated"),
        ("data:image/png;base64,@@@", "not valid base64"),
        ("s3://bucket/photo.jpg", "only http"),
        (np.zeros((2, 3, 4, 5)), "shape"),
        (np.zeros((0, 9, 3)), "no pixels"),
        (np.full((9, 9), np.nan), "finite"),
        (17, "not int"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else type(value).__name__,
)
def test_bad_images_name_their_cause(source, message):
    with pytest.raises(InputError, match=message):
        seen(source)


def test_a_picture_that_is_not_read_yet_may_be_given_many_times_at_once(tmp_path):
    noise(1, 900, 900).save(tmp_path / "large.png")
    expected = seen(tmp_path / "large.png")
    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            assert all(
                (pixels == expected).all() for pixels in pool.map(seen, [PIL.Image.open(tmp_path / "large.png")] * 4)
            )


def test_limits(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    for source in (tmp_path / "a.png", PNG, BASE64, io.BytesIO(PNG)):
        with pytest.raises(InputError, match=r"100 bytes.*max_image_size"):
            seen(source, max_image_size=100)
    for source in (PNG, PICTURE, np.asarray(PICTURE)):
        with pytest.raises(InputError, match=r"12x8.*max_image_pixels"):
            seen(source, max_image_pixels=95)
    with pytest.raises(InputError, match="200,000,000 pixels"):
        seen(b"P5 90000 90000 255 ")  # from its header alone


@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "TIFF"]), st.integers(0, 300), st.binary(min_size=1, max_size=4))
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_a_picture_or_an_input_error(format, offset, damage):
    data = bytearray(encoded(PICTURE, format))
    data[offset : offset + len(damage)] = damage
    try:
        assert seen(data, max_image_pixels=10**6).size
    except InputError as error:
        assert str(error).startswith("Cannot read")


def test_urls():
    def respond(handler):
        if handler.path == "/moved":
            handler.reply(302, Location="/photo")
        elif handler.path == "/photo":
            handler.reply(200 if handler.headers["User-Agent"] else 403, PNG)
        elif handler.path in ("/endless", "/slow"):
            handler.reply(Content_Length=None)
            for _ in range(100):
                handler.wfile.write(b"x" * (1 if handler.path == "/slow" else 1000))
                time.sleep(0.05 if handler.path == "/slow" else 0)
        else:
            handler.reply(404)

    with loopback_server(respond) as url:
        assert np.array_equal(seen(f"{url}/moved"), np.asarray(PICTURE))
        for path, settings, message in [
            ("gone", {}, "404"),
            ("photo", {"max_image_size": 99}, "max_image_size"),
            ("endless", {"max_image_size": 9999}, "max_image_size"),
            ("slow", {"fetch_timeout": 0.3}, "fetch_timeout"),
        ]:
            with pytest.raises(InputError, match=message):
                seen(f"{url}/{path}", **settings)
