"""The host's time for a decode step of 256 sequences on CUDA's code path. Run: python benchmarks/host_step.py

It needs no GPU. The layers are a graph whose replay does nothing, and the vocabulary is tiny, so what is left is the
host's own work. On a card, it runs while the step before is still being computed.
"""

import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import pytest
import torch

from tests.support import counting, simulated, tiny
from vlm import SamplingParams
from vlm.configs.settings import Settings
from vlm.core.requests import RawPrompt, Request
from vlm.devices.host import Memory
from vlm.devices.operations import Operations
from vlm.devices.stack import TensorStack
from vlm.engine.engine import Engine
from vlm.engine.pending import PendingResult
from vlm.engine.runner import ModelRunner
from vlm.engine.scheduler import Scheduler
from vlm.models.native.model import NativeModel

SEQUENCES, CONTEXT, STEPS = 256, 1000, 200
PARTS = {
    "Token ids, positions and block tables": [(NativeModel, "prepare")],
    "The sampler's settings, with penalties and top-p": [(PendingResult, "prepare")],
    "Scheduling and batching": [(Scheduler, "schedule"), (Scheduler, "run_ahead"), (ModelRunner, "_model_inputs")],
    "Reading tokens, detokenising and stop checks": [(PendingResult, "wait"), (Scheduler, "update")],
    "The whole step, with the tiny model's own arithmetic": [(Engine, "step")],
}
spent: dict[str, float] = defaultdict(float)


def timed(name: str, function):
    def run(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        spent[name] += time.perf_counter() - start
        return result

    return run


def main() -> None:
    torch.set_num_threads(1)  # the arithmetic stands in for a card, and should not take the host's other core
    patch = pytest.MonkeyPatch()
    simulated.simulate(patch)
    patch.setattr(simulated.SimulatedCuda, "memory", lambda _: Memory(2**32, 2**32))
    patch.setattr(simulated.SimulatedCuda, "_recorder", lambda _: lambda warm_up, work: lambda spans: None)
    patch.setattr(TensorStack, "_run", lambda _, inputs, *rest: inputs.hidden)
    patch.setattr("vlm.devices.cuda.top_p.cut_off", lambda weights, shares: shares * 0)
    patch.setattr("vlm.devices.cuda.elementwise.add_and_norm", Operations().norm)
    with TemporaryDirectory() as folder:
        tiny.make_qwen_vl(Path(folder), max_position_embeddings=2048)
        engine, processor = counting.engine_of(Settings(folder, devices="cuda", dtype="float32"))
    fields = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.05, "max_tokens": 1000, "ignore_eos": True}
    for index in range(SEQUENCES):
        prompt = RawPrompt(f"{index:<{CONTEXT - index}}")
        engine.add(processor.prepare(Request(str(index), prompt, SamplingParams(**fields))))
    while engine.scheduler.waiting:
        engine.step()
    for name, methods in PARTS.items():
        for owner, method in methods:
            patch.setattr(owner, method, timed(name, getattr(owner, method)))
    steps = []
    for _ in range(STEPS):
        spent.clear()
        engine.step()
        steps.append(dict(spent))
    assert engine.stats().running == SEQUENCES, engine.stats()
    for name in PARTS:
        print(f"{name}: {median(step[name] for step in steps) * 1000:.2f} ms")


if __name__ == "__main__":
    main()
