"""How much the host asks of a device in a step, and how much memory a step takes. on_simulated_npu.py has Ascend's."""

import gc
import sys
import weakref
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import counting
from tests.support.recipes import RECIPES
from tests.support.simulated import Recorder, Recording, SimulatedCuda, simulate
from vlm import SamplingParams
from vlm.configs.settings import Settings
from vlm.core.requests import RawPrompt, Request
from vlm.devices import base
from vlm.devices.host import Memory
from vlm.devices.ranks import Ranks
from vlm.engine.engine import Engine
from vlm.frontend.processor import Processor
from vlm.models.fallback import tiny_models
from vlm.models.fallback.random_weights import write_small_files
from vlm.models.loader import ModelLoader
from vlm.models.loading.checkpoint import ShapeTrace
from vlm.models.model import Place
from vlm.models.native.source import NativeSource
from vlm.models.prepared import EncoderInput, PlacedInput

pytest.importorskip("triton", reason="Triton is for Linux only")
GIB = 2**30


@pytest.mark.parametrize(("device", "most"), [("cuda", 450), ("mps", 700)])
def test_a_decode_step_keeps_to_its_budget_at_any_batch_size(tmp_path, monkeypatch, device, most):
    simulate(monkeypatch)
    few, many = counting.decode_operations(tmp_path, device)
    assert 28 * 10 < few == many <= most


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "smolvlm", "gemma3"])
def test_every_warm_step_takes_a_few_launches_and_one_upload(tmp_path, monkeypatch, name):
    """The download of the tokens is free on the simulated card, so one launch is kept back for it."""
    simulate(monkeypatch)
    tiny_models.make(tmp_path, name, RECIPES[name])
    with patch("triton.runtime.interpreter.InterpretedFunction.run"), patch.object(Recorder, "record", unrecorded):
        found = counting.warm_launches(tmp_path, "cuda", Recording)
    assert sorted(found) == ["decode", "mixed", "prompt", "tower"]
    assert all(2 <= launches <= 9 and uploads == 1 for launches, uploads in found.values()), found


def unrecorded(*_):
    return lambda: Recording.replay(Recording())


def python_calls(work):
    calls = Counter()
    gc.disable()  # another test may have given it a callback
    sys.setprofile(lambda _, event, __: calls.update([event]))
    try:
        work()
    finally:
        sys.setprofile(None)
        gc.enable()
    return calls["call"] + calls["c_call"]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_p": 0.9, "presence_penalty": 1, "min_tokens": 30}])
def test_a_decode_steps_python_grows_only_with_its_grammars(tiny_text, fields, overlaps):
    def calls(sequences, grammars):
        limits = {"max_seqs_per_batch": 256, "max_tokens_per_batch": 1024, "block_size": 32}
        engine, add = counting.engine_of(
            Settings(str(tiny_text), enable_speculation=False, async_scheduling=overlaps, **limits)
        )
        for number in range(sequences):
            grammar = {"regex": "[a-z]{50}"} if number < grammars else {}
            add("a", SamplingParams(**{"temperature": 1, "ignore_eos": True} | fields | grammar))
        counts = [python_calls(engine.step) for _ in range(6)]
        assert engine.stats().running == engine.stats().largest_step_sequences == sequences
        return counts[-1]

    assert 100 < calls(4, 0) == calls(256, 0) < 1000
    assert calls(4, 2) == calls(256, 2) < calls(256, 4)


class ShapesOnly(ShapeTrace):
    is_cheap_to_keep = False

    def read(self, name, shape, rows=None, columns=None):
        return torch.empty(shape, device="meta")

    def experts(self, module, shape, own, is_down):
        count, inner, width = shape
        return [[torch.empty((width, inner) if is_down else (2 * inner, width), device="meta")]] * count

    def check_unchanged(self):
        pass


class Tracked(TorchDispatchMode):
    """Counts the bytes of the meta tensors that are alive."""

    def __init__(self):
        super().__init__()
        self.sizes, self.used, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (one.untyped_storage() for one in tree_leaves(result) if getattr(one, "is_meta", False)):
            if storage._cdata not in self.sizes:
                self.sizes[storage._cdata] = storage.nbytes()
                self.used += storage.nbytes()
                self.peak = max(self.peak, self.used)
                weakref.finalize(storage, self.free, storage._cdata)
        return result

    def free(self, key):
        self.used -= self.sizes.pop(key)


def on_meta(name, folder, monkeypatch, total, tracked):
    """A model of a real shape on a card of `total` bytes, with CUDA's kernels."""

    class Card(SimulatedCuda):
        torch_device = torch.device("meta")

        def dtypes(self):
            return ("bfloat16",)

        def memory(self):
            return Memory(total - tracked.used, total)

    monkeypatch.setattr(NativeSource, "_checkpoint", lambda _: ShapesOnly())
    monkeypatch.setattr(base, "choose_operations", counting.first_candidates)
    monkeypatch.setattr("vlm.engine.scores.download", lambda tensor: lambda: torch.ones(tensor.shape))
    write_small_files(Settings(name), folder, ["a"])
    settings, card = Settings(str(folder), enforce_eager=True, tune_kernels=False), Card()
    loader = ModelLoader(settings)
    kernels = loader.kernels(card, settings)
    card.check_kernels(kernels, settings, loader.source.shapes(16, Ranks()), Ranks())
    model = loader.source.load([Place(card, kernels)], Ranks())
    return SimpleNamespace(model=model, processor=Processor(loader), card=card, settings=settings)


def picture(side, patch):
    pixels, tokens = np.zeros((1, side, side, 3), np.uint8), side // (2 * patch)
    return replace(EncoderInput.of_pixels(pixels, np.ones((2, 3), np.float32), tokens**2), grid=(1, tokens, tokens))


def test_a_pass_of_qwens_tower_keeps_to_its_budget(tmp_path, monkeypatch):
    model = on_meta("Qwen/Qwen2.5-VL-7B-Instruct", tmp_path, monkeypatch, 80 * GIB, Tracked()).model
    with counting.counted() as count, torch.inference_mode():
        model.encode([picture(1008, 14)])
    assert 32 * 8 < count.total <= 450


@pytest.mark.parametrize(
    ("name", "patch", "total"), [("Qwen2.5-VL-7B-Instruct", 14, 22 * GIB), ("Qwen3-VL-30B-A3B-Instruct", 16, 64 * GIB)]
)
def test_a_full_step_with_the_largest_image_fits_what_was_planned(tmp_path, monkeypatch, caplog, name, patch, total):
    with counting.counted(), Tracked() as tracked:
        loaded = on_meta(f"Qwen/{name}", tmp_path, monkeypatch, total, tracked)
        settings = replace(loaded.settings, max_memory_utilization=1)  # so that only the plan keeps any memory free
        engine = Engine(
            loaded.model,
            loaded.processor.grammars,
            loaded.processor.context,
            [loaded.card],
            settings,
            Ranks(),
            None,
            lambda _: None,
        )
        at_rest = tracked.peak = tracked.used
        params = SamplingParams(temperature=1, top_p=0.9, top_k=50, presence_penalty=1, ignore_eos=True, logprobs=1)
        requests = [loaded.processor.prepare(Request("", RawPrompt("a"), params)).start()[0] for _ in range(256)]
        image = picture(3584, patch)
        prompt = replace(
            requests[-1].prompt, token_ids=[5] * (image.tokens + 1), encoder_inputs=(PlacedInput(image, 0),)
        )
        for request in (*requests[:-1], replace(requests[-1], prompt=prompt)):
            engine.add(request)
        for _ in range(3):
            engine.step()
    stats = engine.stats()
    assert (stats.largest_step_sequences, stats.largest_step_tokens, stats.encoded_units) == (256, 8192, 1)
    assert (total - at_rest) / 3 < tracked.peak - at_rest <= total - at_rest, "it fits, and wastes no more than twice"
    assert "may not have" not in caplog.text
