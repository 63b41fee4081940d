"""What shortens an accelerator's start: an early worker, files that are read ahead, and layers side by side."""

import json
import os
import sys
import threading

import pytest

from tests.support.helpers import ROOT, greedy, run_process, user, wait_until
from tests.support.recipes import RECIPES
from vlm import LLM, SettingsError
from vlm.configs.settings import Settings
from vlm.devices import hardware
from vlm.devices.cpu.device import Cpu
from vlm.models.fallback import tiny_models
from vlm.models.loading import parallel, preload
from vlm.models.loading.checkpoint import Checkpoint

EARLY = """if True:
    import json, subprocess, sys, psutil
    from vlm import LLM, SamplingParams
    from vlm.devices import hardware
    from vlm.frontend import client
    from vlm.models.loading.preload import Preload
    seen, start = [], subprocess.Popen.__init__
    subprocess.Popen.__init__ = lambda *a, **k: (seen.append("torch" in sys.modules), start(*a, **k))[1]
    client.likely_accelerator, Preload.start = lambda _: "cuda", lambda _: None
    with LLM(sys.argv[1], enable_shm=sys.argv[2] == "True") as llm:
        text = llm.generate("a", SamplingParams(temperature=0, max_tokens=3), use_tqdm=False)[0].outputs[0].text
        print(json.dumps([seen, len(psutil.Process().children()), text]))"""


@pytest.mark.parametrize("needs_worker", [True, False])
def test_a_worker_starts_before_torch_is_imported_and_ends_if_unused(tiny_text, text_llm, needs_worker):
    done = run_process(sys.executable, "-c", EARLY, tiny_text, needs_worker)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[False], needs_worker, text_llm.generate("a", greedy(3))[0].outputs[0].text]


def test_only_a_card_that_this_process_could_open_is_expected(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(hardware, "has_apple_silicon", lambda: False)
    assert hardware.likely_accelerator("cuda") is None
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    assert list(map(hardware.likely_accelerator, ("auto", "cuda", "npu", "cpu"))) == ["cuda", "cuda", None, None]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux sends a file to anything but a socket")
def test_every_byte_of_the_weights_is_read_ahead(tiny_text, monkeypatch):
    sent, send = [], os.sendfile
    monkeypatch.setattr(os, "sendfile", lambda *given: sent.append(send(*given)))
    monkeypatch.setattr(preload, "_READ_AT_ONCE", 2**15)
    preload.read_ahead(Settings(str(tiny_text)))
    wait_until(lambda: sum(sent) == (tiny_text / "model.safetensors").stat().st_size)


@pytest.fixture
def side_by_side(monkeypatch):
    monkeypatch.setattr(Cpu, "shares_host_memory", False)
    monkeypatch.setattr(parallel, "usable_cores", lambda: 4)


def test_layers_that_load_in_any_order_make_the_same_model(tmp_path, request, monkeypatch):
    """Gemma's layers have two rotary embeddings, whose columns follow the order in which they are met."""
    tiny_models.make(tmp_path, "gemma3", RECIPES["gemma3"])
    settings, ask = {"kernels": "reference", "max_cache_size": "8MiB"}, [user("Hello there.")]
    with LLM(tmp_path, **settings) as llm:
        expected = llm.chat(ask, greedy(4, logprobs=3))[0].outputs
    request.getfixturevalue("side_by_side")
    read, second_is_done = Checkpoint.read, threading.Event()

    def first_layer_last(checkpoint, name, *rest):
        if "language_model.layers.0." in name:
            assert second_is_done.wait(60)
        if "language_model.layers.1.post_feedforward" in name:
            second_is_done.set()
        return read(checkpoint, name, *rest)

    monkeypatch.setattr(Checkpoint, "read", first_layer_last)
    with LLM(tmp_path, **settings) as llm:
        assert llm.chat(ask, greedy(4, logprobs=3))[0].outputs == expected


def test_a_layers_error_reaches_the_caller(tiny_text, side_by_side, monkeypatch):
    check = Checkpoint.check
    monkeypatch.setattr(
        Checkpoint, "check", lambda own, name, shape: check(own, name.replace(".1.mlp", ".9.mlp"), shape)
    )
    with pytest.raises(SettingsError, match=r"lack model.layers.9.mlp"):
        LLM(tiny_text, kernels="reference")


@pytest.mark.full
def test_the_ranks_of_a_split_model_record_and_replay_together(tiny_qwen, tmp_path):
    """They poll each other for each graph, so this would hang if one recorded a step that the other did not."""
    script = """if True:
        import json, sys
        from tests.support.helpers import greedy, noise, user
        from vlm import LLM
        asks = [[user(*[noise(n, 56, 56)] * (n % 2), "x" * (3 + n % 3))] for n in range(8)]
        limits = {"max_seqs_per_batch": 2, "max_cache_size": "1MiB", "max_model_len": 64, "enable_prefix_cache": False}
        for more in ({"devices": "cpu"}, {"devices": "cuda:0,cuda:1", "tensor_parallel_size": 2, "dtype": "float16"}):
            with LLM(sys.argv[1], **limits, **more) as llm:
                results = [llm.chat(ask, greedy(3, logprobs=0), use_tqdm=False)[0] for ask in asks]
                print(json.dumps([one.outputs[0].cumulative_logprob for one in results]))"""
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests/support/simulated_card")))
    variables = {"PYTHONPATH": paths, "SIMULATED_REPLAYS": str(tmp_path / "replays")}
    done = run_process(sys.executable, "-c", script, tiny_qwen, env=os.environ | variables)
    assert (done.returncode, "graphs" in done.stderr) == (0, False), done.stderr
    alone, split = map(json.loads, done.stdout.splitlines())
    assert split == pytest.approx(alone, abs=0.1)
    replays = (tmp_path / "replays").read_text().split()
    assert len(set(replays)) == 2 and min(map(replays.count, set(replays))) > 16
