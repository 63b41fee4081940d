"""Hands a prompt with a 17-tile image to another process, by socket and by shared memory."""

import os
import socket
import statistics
import time

import numpy as np

from vlm.launch.workers.channel import Channel
from vlm.launch.workers.shared_memory import Segment, create_segment
from vlm.models.prepared import EncoderInput, PlacedInput, PreparedPrompt

ROUNDS = 300


def answer(channel: Channel) -> None:
    """It replies once it has the prompt, and again once it has read every pixel, which a shared page may put off."""
    for _ in range(ROUNDS):
        prompt = channel.receive()
        channel.send(time.monotonic())
        total = sum(
            int(np.bitwise_xor.reduce(placed.input.arrays["pixels"].reshape(-1).view(np.uint64), None))
            for placed in prompt.encoder_inputs
        )
        del prompt
        channel.send(total)


def median_milliseconds(prompt: PreparedPrompt, shared: bool) -> list[float]:
    ours, theirs = socket.socketpair()
    descriptor = create_segment(2**30) if shared else None
    segment = None if descriptor is None else Segment(descriptor, "the segment")
    if (child := os.fork()) == 0:
        answer(Channel(theirs, incoming=segment))
        os._exit(0)
    channel, times = Channel(ours, outgoing=segment), []
    for _ in range(ROUNDS):
        start = time.monotonic()
        channel.send(prompt, lend_arrays=True)
        arrived = channel.receive()
        channel.receive()
        times.append((arrived - start, time.monotonic() - start))
    os.waitpid(child, 0)
    return [1000 * statistics.median(column) for column in zip(*times, strict=True)]


def main() -> None:
    tiles = np.random.default_rng(0).integers(0, 256, (17, 1, 512, 512, 3), dtype=np.uint8)
    inputs = (
        PlacedInput(EncoderInput.of_pixels(tile, np.ones((2, 3), np.float32), 64), 66 * i)
        for i, tile in enumerate(tiles)
    )
    prompt = PreparedPrompt(list(range(1150)), tuple(inputs))
    by_socket, shared = (median_milliseconds(prompt, shared) for shared in (False, True))
    print(f"{tiles.nbytes / 1e6:.1f} MB, median of {ROUNDS}")
    for name, slow, fast in zip(("handed over", "and read"), by_socket, shared, strict=True):
        print(f"{name}: socket {slow:.2f} ms, shared memory {fast:.2f} ms, {slow / fast:.1f}x")


if __name__ == "__main__":
    main()
