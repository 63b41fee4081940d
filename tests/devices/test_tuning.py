"""The start-up check times its options, and remembers what it has found."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.support.helpers import greedy, torch_kernels
from tests.support.simulated import SimulatedCuda, simulate
from vlm import LLM
from vlm.configs.settings import Settings
from vlm.devices import reference
from vlm.devices.checks import workloads
from vlm.devices.checks.choosing import Candidate
from vlm.devices.checks.graph_trials import GraphTrial
from vlm.devices.layers import DeltaHeads, Heads, Shapes
from vlm.devices.ranks import Ranks

pytest.importorskip("triton", reason="Triton is for Linux only")
SHAPES = Shapes(64, Heads(2, 1, 16), 16)


@pytest.fixture(autouse=True)
def trials(monkeypatch, tmp_path):
    """Counts the trials of each operation."""
    simulate(monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("vlm.devices.checks.trials._LONG", 80)
    monkeypatch.setattr("vlm.devices.checks.trials._MANY", 1)
    monkeypatch.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 1)
    counts, run = Counter(), GraphTrial.run
    monkeypatch.setattr(GraphTrial, "run", lambda trial, name: (counts.update([name]), run(trial, name))[1])
    return counts


class Card(SimulatedCuda):
    """Has a SwiGLU with two options, whose values say what they cost. A negative one gives wrong results."""

    def __init__(self, first=(5, 3, 4), second=(2, -1, 1.99, 0.5)):
        super().__init__()
        self.options, self.clock = {"first": first, "second": second}, 0

    def swiglu(self, x, first, second):
        self.clock = first + second
        return reference.swiglu(x) * (1 if min(first, second) > 0 else 2)

    def _fused_operations(self, shapes, dtype):
        return {"swiglu": [Candidate("triton", self.swiglu, self.options)]}

    def stopwatch(self):
        return lambda work: (work(), self.clock / 1000)[1]


def chosen(card, shapes=SHAPES, ranks=None, **given):
    kernels = card.kernels(settings := Settings(**{"dtype": "float16"} | given), None)
    card.check_kernels(kernels, settings, shapes, ranks or Ranks())
    return getattr(kernels.swiglu, "keywords", None)


def test_the_fastest_values_that_are_right_win(caplog):
    assert chosen(Card()) == {"first": 3, "second": 0.5}
    assert chosen(Card(second=(2, -1, 1.99)), replace(SHAPES, width=128)) == {"first": 3, "second": 2}, "noise"
    assert chosen(Card(second=(-1, 2)), replace(SHAPES, width=192))["second"] == 2, "a wrong guess costs nothing"
    assert caplog.text == ""


def test_a_second_start_repeats_no_check(tiny_qwen, trials):
    answers = []
    for start in range(2):
        trials.clear()
        with LLM(tiny_qwen, devices="cuda", dtype="float16", max_cache_size="1MiB", max_seqs_per_batch=2) as llm:
            answers.append((llm._client.engines()[0].operations, llm.generate("a", greedy(2))[0].outputs))
        assert len(trials) == (0 if start else 12)
    assert answers[0] == answers[1]


def test_what_is_remembered_holds_only_where_it_was_found(trials, monkeypatch, tmp_path):
    def is_checked(*arguments, **settings):
        trials.clear()
        assert chosen(*arguments, **settings)
        return bool(trials)

    assert is_checked(Card()) and not is_checked(Card())
    assert chosen(Card()) == {"first": 3, "second": 0.5}
    assert is_checked(Card(), replace(SHAPES, heads=Heads(4, 1, 16)))
    assert is_checked(Card(), dtype="float32") and is_checked(Card(), kv_cache_dtype="fp8")
    assert is_checked(Card(), tune_kernels=False) and chosen(Card(), tune_kernels=False) == {"first": 5, "second": 2}
    for method in ("name", "driver"):
        setattr(other := Card(), method, lambda: "another")
        assert is_checked(other)
    for path in tmp_path.glob("cache/vlm/kernels/*"):
        path.write_text('{"norm": ')
    assert is_checked(Card()) and not is_checked(Card())
    monkeypatch.setattr("vlm.devices.base.versions", lambda: {"torch": "99"})
    assert is_checked(Card())


def test_a_failure_is_tried_again(trials, caplog):
    assert chosen(Card(first=(-1,))) is None
    assert "swiglu (triton) failed" in caplog.text
    assert chosen(Card(first=(1,))) == {"first": 1, "second": 0.5}


def test_all_ranks_check_again_if_one_has_forgotten(trials):
    ranks = Ranks()
    chosen(Card())
    trials.clear()
    polls = iter([0, 0])  # the other rank remembers nothing of the first operation
    ranks.lowest = lambda value: min(value, next(polls, value))
    chosen(Card(), ranks=ranks)
    assert list(trials) == ["norm"]


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    (tmp_path / "cache").write_text("")
    assert chosen(Card()) == {"first": 3, "second": 0.5}
    assert "checks are not being saved" in caplog.text


@pytest.mark.parametrize("more", [{}, {"bits": 4}, {"bits": 8, "byte_arithmetic": "float8"}])
def test_every_option_has_work_that_launches_its_kernel(monkeypatch, more):
    from triton.runtime.interpreter import InterpretedFunction

    launches = []
    monkeypatch.setattr(InterpretedFunction, "run", lambda kernel, *_, **__: launches.append(kernel))
    monkeypatch.setattr(workloads, "_VOCABULARY", 100)
    shapes = replace(SHAPES, vision_head_size=16, delta_heads=DeltaHeads(1, 1, 16, 16, 4), **more)
    for operation, (candidate,) in SimulatedCuda()._fused_operations(shapes, torch.float16).items():
        for option in candidate.options if "scale" not in operation or shapes.byte_arithmetic else ():
            kernels = torch_kernels(torch.float16, **{operation: candidate.given({})})
            work = getattr(workloads.Workloads(kernels, shapes), operation)(option)
            launches.clear()
            work()
            assert launches, (operation, option)
