"""Counts what the host asks of a device: torch's operations, and launches of Triton and Metal kernels."""

from contextlib import contextmanager
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import metal, tiny
from vlm import SamplingParams
from vlm.configs.settings import Settings
from vlm.core.requests import RawPrompt, Request
from vlm.devices import base, select
from vlm.devices.operations import Operations
from vlm.devices.ranks import Ranks
from vlm.launch.assembly import build_engine
from vlm.models.loader import ModelLoader

_FREE = ("empty", "new_empty", "empty_like", "_unsafe_view", "lift_fresh", "promote_types")  # they launch nothing


class Count(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        first = args[0] if args else None
        # Some operations are views only where they can be.
        may_copy = name in ("reshape", "flatten", "contiguous", "to", "type_as")
        copied = may_copy and _storage(result) != _storage(first)
        self.total += copied if may_copy else not (function.is_view or name in _FREE)
        return result


def _storage(tensor):
    return tensor.untyped_storage()._cdata


@contextmanager
def counted():
    """Kernels count as one each, and are not run."""
    from triton.runtime.interpreter import InterpretedFunction

    count = Count()

    def launch(*_, **__):
        count.total += 1

    with patch.object(InterpretedFunction, "run", launch), patch.object(metal, "call", launch), count:
        yield count


def first_candidates(candidates, *_):
    """Stands in for the start-up check, which other tests run."""
    chosen = {name: versions[0] for name, versions in candidates.items()}
    return Operations(**{name: one[1] for name, one in chosen.items()}), {name: one[0] for name, one in chosen.items()}


def engine_of(settings):
    """An engine that the caller steps, on this thread."""
    loader, (device,) = ModelLoader(settings), select.select_devices(settings).devices
    processor = loader.processor()
    with patch.object(base, "choose_operations", first_candidates):
        return build_engine(loader, processor, settings, [device], Ranks(), lambda *_: None), processor


def decode_operations(folder, device):
    """Of a 28-layer decode step without graphs, with penalties and top-p: at 4 sequences, and at 256."""
    tiny.make_qwen_vl(folder, hidden_size=128, num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=28)
    fields = {"enforce_eager": True, "max_seqs_per_batch": 256, "max_tokens_per_batch": 512, "max_model_len": 16}
    settings = Settings(str(folder), devices=device, dtype="float16", max_memory_utilization=1, **fields)
    params = SamplingParams(temperature=1, top_p=0.9, repetition_penalty=1.1, presence_penalty=1, ignore_eos=True)
    totals = []
    with patch.object(type(select.select_devices(settings).devices[0]), "memory", lambda _: base.Memory(2**33, 2**33)):
        for sequences in (4, 256):
            engine, processor = engine_of(settings)
            for index in range(sequences):
                engine.add(processor.prepare(Request(str(index), RawPrompt("a"), params)))
            # Without the kernels the logits mean nothing, so every row is given a token.
            with patch("vlm.engine.sampler._NOT_FINITE", 0), patch("vlm.engine.sampler._DEAD_END", 0):
                for _ in range(3):
                    with counted() as count:
                        engine.step()
            assert engine.stats().running == engine.stats().largest_step_sequences == sequences
            totals.append(count.total)
    return totals
