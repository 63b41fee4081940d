"""How fast the front end prepares JPEGs for a card, beside Pillow's bare decode and resize, on one core and on all.

The model is Qwen2.5-VL's small files with no weights, and its replica answers each request at once.
"""

import argparse
import io
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import PIL.Image

from vlm import SamplingParams
from vlm.configs.settings import Settings
from vlm.core.events import Finished
from vlm.core.requests import ChatPrompt, Media, Message, Request
from vlm.devices.host import share_heaps
from vlm.inputs.samples import SAMPLE_PHOTOS

_SIZE, _RESIZED, _PHOTOS, _ROUNDS = (1024, 768), (1036, 756), 50, 21


def write_photos(folder: Path, count: int, size: tuple[int, int] = _SIZE) -> None:
    """Writes photos that all differ, so that no cache helps."""
    sources, random = [PIL.Image.open(path).convert("RGB") for path in SAMPLE_PHOTOS.values()], Random(0)
    folder.mkdir()
    for number in range(count):
        source, (left, top, right, bottom) = random.choice(sources), (random.uniform(0, 50) for _ in range(4))
        box = (left, top, source.width - right, source.height - bottom)
        source.resize(size, box=box).save(folder / f"{number:03}.jpg", quality=90)


def bare(photos: list[bytes], threads: int) -> None:
    def prepare(photo: bytes) -> None:
        PIL.Image.open(io.BytesIO(photo)).resize(_RESIZED, PIL.Image.Resampling.BICUBIC)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(prepare, photos))


def measure(scratch: Path, threads: int) -> None:
    """For each line of its input, prints the rates of the front end and of Pillow."""
    from vlm.engine.output import StepOutput
    from vlm.frontend.dispatcher import Dispatcher
    from vlm.frontend.processor import Processor
    from vlm.launch.messages import Ready
    from vlm.models.loader import ModelLoader

    class Replica:
        def send(self, order):
            ended = {key: None for request in order.requests for key in request.sequences}
            answers.submit(dispatcher.on_report, self, StepOutput(ended=ended))

    def front_end(photos: list[bytes], _: int) -> None:
        done = threading.Semaphore(0)

        def listen(event):
            if isinstance(event, Finished):
                errors.append(event.error)
                done.release()

        for number, photo in enumerate(photos):
            prompt = ChatPrompt((Message("user", (Media(photo, "photo"), "Describe this photo.")),))
            dispatcher.submit(Request(str(number), prompt, SamplingParams()), listen)
        for _ in photos:
            done.acquire()

    share_heaps()  # as every command does
    answers, errors = ThreadPoolExecutor(1), []
    dispatcher = Dispatcher(Processor(ModelLoader(Settings(str(scratch / "model")))), threads, 256, shares_cores=False)
    dispatcher.on_report(Replica(), Ready(SimpleNamespace(relative_speed=1, device="cpu"), None))
    photos = [path.read_bytes() for path in sorted(scratch.glob("photos/*"))]
    for _ in sys.stdin:
        rates = []
        for work in (front_end, bare):
            began = time.perf_counter()
            work(photos, threads)
            rates.append(len(photos) / (time.perf_counter() - began))
        if any(errors):
            sys.exit(str(next(filter(None, errors))))
        print(*rates, flush=True)


def one_round(child: subprocess.Popen) -> list[float]:
    print(file=child.stdin, flush=True)
    return list(map(float, child.stdout.readline().split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    if (given := parser.parse_args().measure) is not None:
        return measure(Path(given[0]), int(given[1]))
    from vlm.models.fallback.random_weights import write_small_files
    from vlm.runners.bench.workloads import sample_texts

    cores = sorted(os.sched_getaffinity(0))
    with TemporaryDirectory() as name:
        (model := Path(name, "model")).mkdir()
        write_small_files(Settings("Qwen/Qwen2.5-VL-7B-Instruct"), model, sample_texts())
        write_photos(Path(name, "photos"), _PHOTOS)
        children = {}
        for count in sorted({1, len(cores)}):
            os.sched_setaffinity(0, cores[:count])  # which the child keeps
            command = [sys.executable, __file__, "--measure", name, str(count)]
            children[count] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        # The machine's speed drifts, so all four take turns, and ratios are taken within a round.
        rounds = np.array([list(map(one_round, children.values())) for _ in range(1 + _ROUNDS)])[1:]
        for child in children.values():
            child.communicate()
    print("| Cores | Photos a second | Pillow alone | Share | Against one core | Pillow's |\n" + "|---" * 6 + "|")
    for count, rates in zip(children, rounds.transpose(1, 0, 2), strict=True):
        (ours, theirs), (gain, their_gain) = np.median(rates, axis=0), np.median(rates / rounds[:, 0], axis=0)
        share = np.median(rates[:, 0] / rates[:, 1])
        print(f"| {count} | {ours:.1f} | {theirs:.1f} | {share:.0%} | {gain:.2f}x | {their_gain:.2f}x |")
    return None


if __name__ == "__main__":
    main()
