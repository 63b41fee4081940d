"""Importing this makes `cuda` a card that takes no time, for host_step.py. All of the host's own work still runs.

Kernels and graphs do nothing, and every sequence "samples" the tokens of a script. A worker imports it by unpickling
its device. It also fits the release dba745c, whose sampler is no graph: there, its launches are left out too.
"""

import json
import os
import time
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
from triton.runtime.interpreter import InterpretedFunction

from vlm.devices import base, graphs, select, transfer
from vlm.devices.cuda.device import Cuda
from vlm.devices.host import Memory
from vlm.engine.engine import Engine
from vlm.engine.sampler import Sampler
from vlm.models.native import model

STEPS = Path(os.environ["STUB_CARD_STEPS"])
SCRIPT = np.array(json.loads(Path(os.environ["STUB_CARD_SCRIPT"]).read_text()))


def nothing(*_, **__) -> None:
    pass


class StubCard(Cuda):
    torch_device = torch.device("cpu")
    make_current = release_memory = nothing
    count = classmethod(lambda _: 1)
    warm_up = nothing

    def can_hold(self, *_):
        return True

    def activate(self, _):
        torch.set_num_threads(1)  # an upload is a plain copy here, for which no pool of threads would wake on a card

    def name(self):
        return "stub"

    def capability(self):
        return (9, 0)

    def memory(self):
        return Memory(2**33, 2**33)

    def capacity(self):
        return 2**33

    def _recorder(self):
        return self

    def record(self, *_):
        return nothing

    __call__ = record


def stub_this_version() -> None:
    def choose(kernels, candidates, *_):
        vars(kernels).update({name: versions[0].given({}) for name, versions in candidates.items()})

    def scripted(sampler, logits, samples, recorded=None, sample=Sampler.__call__):
        wait, table = nothing if recorded is None else sample(sampler, logits, samples, recorded), sampler.table
        tokens = SCRIPT[(samples.lengths - table.prompt_lengths[samples.rows]) % len(SCRIPT)]
        return lambda: (wait(), (tokens, {}))[1]

    base.choose_operations, Sampler.__call__, graphs._RUNS_BEFORE_RECORDING = choose, scripted, 0


def stub_dba745c() -> None:
    from vlm.devices.operations import Operations

    def choose(candidates, *_):
        return Operations(**{name: versions[0][1] for name, versions in candidates.items()}), {}

    def scripted(sampler, *_):
        return torch.from_numpy(SCRIPT[[sequence.generated for sequence in sampler.sequences]])

    base.choose_operations, Sampler.__call__ = choose, scripted


def timed(engine, step=Engine.step, steps=[]) -> None:  # noqa: B006
    """Notes each step's sequences, and its time on this thread and in this process, and writes them at the end."""
    stats, start = engine.scheduler.stats, np.array([time.thread_time(), time.process_time()])
    before, prompt_tokens = stats.generated_tokens, stats.prompt_tokens
    step(engine)
    if stats.prompt_tokens == prompt_tokens:
        steps.append((stats.generated_tokens - before, *([time.thread_time(), time.process_time()] - start).tolist()))
    if not engine.scheduler.has_work:
        with STEPS.open("a") as file:
            file.writelines(f"{json.dumps(steps.pop())}\n" for _ in range(len(steps)))


select.KINDS["cuda"], transfer.HOST_TYPES, InterpretedFunction.run, Engine.step = StubCard, (), nothing, timed
model._Output.logits = lambda _, tokens, **__: torch.zeros(len(tokens), 1)
stub_this_version() if hasattr(graphs, "Graphs") else stub_dba745c()
