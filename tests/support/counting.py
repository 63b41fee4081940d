"""Counts what the host asks of a device: torch's operations, and launches of Triton and Metal kernels."""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.support import metal, tiny
from tests.support.helpers import noise
from vlm import SamplingParams
from vlm.configs.settings import Settings
from vlm.core.requests import ChatPrompt, Media, Message, RawPrompt, Request
from vlm.devices import base, select, transfer
from vlm.devices.ranks import Ranks
from vlm.frontend.processor import Processor
from vlm.launch.assembly import build_engine
from vlm.models.loader import ModelLoader

SEND, PINNED = transfer.StagingBuffer._send, transfer._pinned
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


def first_candidates(kernels, candidates, *_):
    """Stands in for the start-up check, which other tests run."""
    for operation, (candidate, *_) in candidates.items():
        setattr(kernels, operation, candidate.given({}))
        kernels.operation_names[operation] = candidate.name


def engine_of(settings):
    """An engine that the caller steps, on this thread, and a function that gives it a prompt."""
    loader, (device,) = ModelLoader(settings), select.select_devices(settings).devices
    processor = Processor(loader)
    with patch.object(base, "choose_operations", first_candidates):
        engine = build_engine(loader, processor.grammars, settings, [device], Ranks(), lambda _: None)
    return engine, lambda text, params: engine.add(*processor.prepare(Request("", RawPrompt(text), params)).start())


def decode_operations(folder, device):
    """Of a 28-layer decode step without graphs, with penalties and top-p: at 4 sequences, and at 256."""
    tiny.make_qwen_vl(folder, hidden_size=128, num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=28)
    fields = {"enforce_eager": True, "max_seqs_per_batch": 256, "max_tokens_per_batch": 512, "max_model_len": 16}
    settings = Settings(str(folder), devices=device, dtype="float16", max_memory_utilization=1, **fields)
    params = SamplingParams(temperature=1, top_p=0.9, repetition_penalty=1.1, presence_penalty=1, ignore_eos=True)
    totals = []
    with patch.object(type(select.select_devices(settings).devices[0]), "memory", lambda _: base.Memory(2**33, 2**33)):
        for sequences in (4, 256):
            engine, add = engine_of(settings)
            for _ in range(sequences):
                add("a", params)
            # Without the kernels the logits mean nothing, so every row is given a token.
            with patch("vlm.engine.sampler._NOT_FINITE", 0), patch("vlm.engine.sampler._DEAD_END", 0):
                for _ in range(3):
                    with counted() as count:
                        engine.step()
            assert engine.stats().running == engine.stats().largest_step_sequences == sequences
            totals.append(count.total)
    return totals


def warm_launches(folder, device, replayer):
    """Counts the launches and the uploads of each kind of step, once its graphs are recorded. A replay is a launch."""
    limits = {"max_seqs_per_batch": 8, "max_cache_size": 2**24, "enable_prefix_cache": False}
    settings = Settings(str(folder), devices=device, dtype="float16", enable_encoder_cache=False, **limits)
    loader, (card,) = ModelLoader(settings), select.select_devices(settings).devices
    processor, found = Processor(loader), {}
    with patch.object(base, "choose_operations", first_candidates):
        engine = build_engine(loader, processor.grammars, settings, [card], Ranks(), lambda _: None)
    encode = engine._model.encode

    def add(seed, tokens, *images):
        content = (
            *(Media(noise(seed + number, *size), "") for number, size in enumerate(images)),
            "x" * 9,
        )
        params = SamplingParams(temperature=1, top_p=0.9, seed=seed, ignore_eos=True, max_tokens=tokens)
        engine.add(*processor.prepare(Request("", ChatPrompt((Message("user", content),)), params)).start())

    @contextmanager
    def counting(name):
        """Work within an inner one counts only there."""
        uploads = []
        with _disable_current_modes(), counted() as count, ExitStack() as patches:
            for owner, method, stand_in in (
                (replayer, "replay", lambda _: setattr(count, "total", count.total + 1)),
                (transfer.StagingBuffer, "_send", lambda own: (uploads.extend(own._parts[:1]), SEND(own))),
                (transfer, "_pinned", lambda *given: (uploads.append(1), PINNED(*given))[1]),
            ):
                patches.enter_context(patch.object(owner, method, stand_in))
            yield
        found[name] = count.total, len(uploads)

    def counted_tower(inputs):
        with counting("tower"):
            return encode(inputs)

    with patch("vlm.engine.sampler._NOT_FINITE", 0), patch("vlm.engine.sampler._DEAD_END", 0):
        for round in range(3):
            watching = counting if round == 2 else lambda _: nullcontext()
            engine._model.encode = counted_tower if round == 2 else encode
            add(round, 3, (170, 110), (56, 84))
            with watching("prompt"):
                engine.step()
            add(round + 8, 1)
            with watching("mixed"):
                engine.step()
            with watching("decode"):
                engine.step()
            while engine.has_work:
                engine.step()
    return found
