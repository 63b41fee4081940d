"""NPUGraph, streams and events. A replay repeats the recorded calls on the same tensors and the same host values."""

from contextlib import contextmanager

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import device


class Stream:
    def wait_stream(self, other):
        pass


class Event:
    def record(self):
        self.replays = NPUGraph.replays

    def synchronize(self):
        device.calls["event"] += 1
        NPUGraph.finished = max(NPUGraph.finished, self.replays)


class _DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class NPUGraph:
    replays = finished = 0
    running = 0  # the number of its latest replay
    can_begin = True

    def __init__(self):
        self.graph_dispatch_mode = _DispatchMode()

    def pool(self):
        return (0, 1)

    def update(self, cpu_update_input):
        assert self.can_update, "it was not captured with auto_dispatch_capture"
        assert self.running <= NPUGraph.finished, "it may still be running"
        attending = [call[2] for call in self.calls if "npu_fused_infer_attention_score" in call[0].name()]
        for kwargs, changes in zip(attending, cpu_update_input, strict=True):
            assert all(len(lengths) == len(kwargs[name]) for name, lengths in changes.items())
            kwargs |= changes

    def replay(self):
        self.running = NPUGraph.replays = NPUGraph.replays + 1
        for function, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                if hasattr(old, "data_ptr") and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def graph(npu_graph, pool=None, stream=None, auto_dispatch_capture=False, capture_error_mode="global"):
    npu_graph.calls, npu_graph.can_update, device.overwritten[:] = [], auto_dispatch_capture, []
    if not NPUGraph.can_begin:  # the real one has entered its mode by then, and does not leave it
        npu_graph.graph_dispatch_mode.__enter__()
        raise RuntimeError("no stream is left")
    before = device.calls["read"], device.calls["upload"]
    device.recordings.append(npu_graph.calls)
    try:
        yield
    finally:
        device.recordings.pop()
        for tensor, earlier in reversed(device.overwritten):  # recording computes nothing on a real card
            tensor.copy_(earlier)
    assert (device.calls["read"], device.calls["upload"]) == before, "a graph cannot touch the host"
