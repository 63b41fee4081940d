"""CUDA's and MPS's code on CPU tensors: Triton in its interpreter, Metal as C++, and graphs recorded call by call."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.support import flash, metal
from vlm.devices import graphs, select, transfer
from vlm.devices.cuda.device import Cuda
from vlm.devices.host import Memory
from vlm.devices.mps.device import Mps


def simulate(monkeypatch):
    """Makes the names cuda and mps mean the simulated devices."""
    monkeypatch.setattr(select, "KINDS", select.KINDS | {"cuda": SimulatedCuda, "mps": SimulatedMps})
    monkeypatch.setattr(transfer, "HOST_TYPES", ())  # so that uploads are joined, and nothing is read early
    monkeypatch.setattr(torch.mps, "compile_shader", metal.compile_shader)
    flash.install()


class _OnCpu:
    torch_device, needs_own_process = torch.device("cpu"), False  # the simulation is this process's

    @classmethod
    def count(cls):
        return 1

    def name(self):
        return "simulated"

    def memory(self):
        return Memory(2**25, 2**25)

    def capacity(self):
        return 2**25

    def activate(self, threads):
        pass

    def make_current(self):
        pass

    def release_memory(self):
        pass


class SimulatedMps(_OnCpu, Mps):
    pass


class SimulatedCuda(_OnCpu, Cuda):
    def dtypes(self):
        return ("float32", "float16")  # the interpreter's bfloat16 arithmetic is wrong

    def capability(self):
        return (8, 9)

    def stopwatch(self):
        return None  # the interpreter's times mean nothing

    def _recorder(self):
        return Recorder()


class Recorder(graphs.Recorder):
    def warm_up(self, work):
        work()

    def record(self, work, staging):
        from triton.runtime.interpreter import InterpretedFunction

        recording, launch = Recording(), InterpretedFunction.run

        def record_launch(*args, **kwargs):
            recording.calls.append((launch, args, kwargs, None))
            with _disable_current_modes():
                recording.save(args)
                launch(*args, **kwargs)

        InterpretedFunction.run = record_launch
        try:
            with undoing() as recording.save, recording:
                work()
        finally:
            InterpretedFunction.run = launch
        return recording.replay


@contextmanager
def undoing():
    """Yields a function that saves tensors, to be restored at the end: recording computes nothing on a real card."""
    saved = []
    try:
        yield lambda arguments: saved.extend((x, x.clone()) for x in tree_leaves(arguments) if torch.is_tensor(x))
    finally:
        for tensor, before in reversed(saved):
            if not torch.equal(tensor, before):
                tensor.copy_(before)


class Recording(TorchDispatchMode):
    """Like a CUDA graph, a replay repeats the same calls on the same tensors, and runs none of the Python between."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in ("item", "_local_scalar_dense", "is_nonzero", "lift_fresh"), "a graph cannot touch the host"
        if function._schema.is_mutable or function.namespace == "c10d":
            self.save((args[:1], (kwargs or {}).get("out")))
        result = function(*args, **kwargs or {})
        if "empty" not in name:
            self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        Recording.replays += 1
        for function, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(new, torch.ScriptObject):  # a collective
                    new.wait()
                elif old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
