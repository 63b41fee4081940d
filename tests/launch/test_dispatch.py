"""Routing, sharing out heads, and what the dispatcher does when replicas die. No process is needed."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.helpers import wait_until
from vlm.core.errors import VlmError
from vlm.core.events import Finished
from vlm.core.requests import RawPrompt, Request
from vlm.core.sampling import SamplingParams, resolve_sampling
from vlm.engine.request import PreparedRequest
from vlm.frontend.dispatcher import Dispatcher
from vlm.frontend.exchange import Exchange
from vlm.frontend.routing import Router
from vlm.launch.messages import Add, Lost, Ready
from vlm.models.native.shares import split_heads
from vlm.models.prepared import EncoderInput, PlacedInput, PreparedPrompt


def prompt(text, image=None):
    inputs = (
        ()
        if image is None
        else (PlacedInput(EncoderInput.of_pixels(np.full((1, 1, 2, 3), image), np.zeros(6), 300), 0),)
    )
    return PreparedPrompt([0] * 300 * len(inputs) + list(text.encode()), inputs)


def router(**speeds):
    made = Router()
    for name, speed in speeds.items():
        made.add(name, speed)
    return made


def test_requests_follow_their_image_or_prefix_until_that_replica_is_too_busy():
    routes = router(a=1, b=1)
    assert "".join(routes.assign(prompt(f"{i}", image=i % 2), 32)[0] for i in range(8)) == "abababab"
    assert "".join(routes.assign(prompt(f"{i}", image=1), 32)[0] for i in range(8)) == "b" * 8
    assert "a" in {routes.assign(prompt(f"{i}", image=1), 32)[0] for i in range(200)}
    routes = router(a=1, b=1)
    assert "".join(routes.assign(prompt(letter * 900), 32)[0] for letter in "xyyyx") == "abbba"


def test_load_is_shared_by_speed_and_released():
    routes = router(slow=1, fast=9)
    assigned = [routes.assign(prompt(f"{i:03}"), 32) for i in range(200)]
    assert 18 <= Counter(name for name, _ in assigned)["slow"] <= 20
    for name, load in assigned:
        routes.release(name, load * (name == "slow"))
    assert routes.assign(prompt("next"), 32)[0] == "slow"


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 16))
def test_every_query_head_has_one_rank_which_also_has_its_keys(kv, group, size):
    assume(size <= kv * group)
    shares = [split_heads(kv * group, kv, rank, size) for rank in range(size)]
    assert [head for queries, _ in shares for head in queries] == list(range(kv * group))
    for queries, keys in shares:
        assert [head // group for head in queries] == [key for key in keys for _ in range(len(queries) // len(keys))]
        assert len(queries) > 0


class Recorder:
    def __init__(self):
        self.added = []

    def send(self, order):
        if isinstance(order, Add):
            self.added.append(order)


def test_a_request_that_keeps_killing_replicas_fails_and_the_rest_wait_for_the_restart():
    def prepare(request):
        prepared = PreparedRequest(prompt("x"), resolve_sampling(SamplingParams(max_tokens=1), {}, {}))
        return Exchange(prepared, None, SimpleNamespace(decode=lambda _: "x"), ())

    dispatcher, replica, heard = Dispatcher(SimpleNamespace(prepare=prepare), 1, 8, True), Recorder(), {}
    death = VlmError("signal 11")

    def submit(name):
        dispatcher.submit(
            Request(name, RawPrompt("x")), lambda event: isinstance(event, Finished) and heard.update({name: event})
        )

    submit("poison")
    submit("abandoned")
    for lives in range(1, 4):
        dispatcher.on_report(replica, Ready(SimpleNamespace(relative_speed=1, device="cpu"), None))
        wait_until(lambda lives=lives: len(replica.added) == lives + 1)
        dispatcher.abort("abandoned")
        dispatcher.on_report(replica, Lost(death, comes_back=True))
    submit("later")
    assert (heard, dispatcher.failure(), dispatcher.waiting()) == (
        {"poison": Finished(death), "abandoned": Finished(aborted=True)},
        None,
        1,
    )
    dispatcher.on_report(replica, Lost(death))
    assert (heard["later"], dispatcher.failure(), dispatcher.waiting()) == (Finished(death), death, 0)
