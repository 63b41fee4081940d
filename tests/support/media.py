"""Videos and PDFs, as the tests' inputs."""

import io
from fractions import Fraction

import av
import numpy as np
import PIL.Image


def numbered(number, size=(64, 48)):
    """A picture that tells its number even after compression, and which way is up."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for bit in range(8):
        pixels[size[1] // 2 :, bit * size[0] // 8 : (bit + 1) * size[0] // 8] = 255 * (number >> bit & 1)
    pixels[: size[1] // 2, :, 0] = 255
    return PIL.Image.fromarray(pixels)


def number_of(picture):
    row = np.asarray(picture)[-8, :, 1]
    return sum(int(row[(2 * bit + 1) * len(row) // 16] > 128) << bit for bit in range(8))


def write_video(
    path,
    pictures,
    rate=10,
    codec="libx264",
    rotation=0,
    mirrored=False,
    pixel_shape=None,
    ticks=(),
    damaged=(),
    **options,
):
    """`ticks` are the pictures' times, in frames. The packets in `damaged` are zeroed."""
    with av.open(str(path), "w", "mpegts" if "mpegts_m2ts_mode" in options else None, options) as container:
        stream = container.add_stream(codec, rate=rate, options={"g": "12"})
        stream.width, stream.height = pictures[0].size
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        if pixel_shape:
            stream.codec_context.sample_aspect_ratio = pixel_shape
        frames = list(map(av.VideoFrame.from_image, pictures))
        for frame, tick in zip(frames, ticks, strict=False):
            frame.pts, frame.time_base = tick, Fraction(1, rate)
        for number, packet in enumerate([packet for frame in (*frames, None) for packet in stream.encode(frame)]):
            if number in damaged:
                packet.update(bytes(packet.size))
            container.mux(packet)
    return path


def all_frames(path):
    with av.open(str(path)) as container:
        return [frame.to_image() for frame in container.decode(video=0)]


def pdf(*pictures):
    file = io.BytesIO()
    pictures[0].save(file, "PDF", save_all=True, append_images=pictures[1:], resolution=150)
    return file.getvalue()
