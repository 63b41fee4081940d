"""Properties of the scheduler, block pool and encoder cache, against a model of what each KV slot holds."""

from collections import Counter
from copy import copy

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from vlm.core.events import EngineStats
from vlm.engine.block_pool import BlockPool
from vlm.engine.encoder_cache import EncoderCache
from vlm.engine.scheduler import Scheduler, SchedulerLimits
from vlm.engine.sequence import Sequence
from vlm.models.prepared import ImageUnit, PlacedInput, PreparedPrompt

IMAGE_TOKEN = 9
LEVELS = np.zeros((3, 256), np.float32)
UNITS = {
    name: ImageUnit(np.full((1, 3, 1), ord(name)), LEVELS, tokens)
    for name, tokens in zip("ABCD", (4, 4, 4, 9), strict=True)
}


def prompt(spec):
    """Digits are tokens, and capitals are image units."""
    token_ids, units = [], []
    for symbol in spec:
        if symbol in UNITS:
            units.append(PlacedInput(UNITS[symbol], len(token_ids)))
        token_ids += [IMAGE_TOKEN] * UNITS[symbol].tokens if symbol in UNITS else [int(symbol)]
    return PreparedPrompt(token_ids, tuple(units))


def history(sequence, position):
    """All that the keys and values at this position depend on."""
    pixels = tuple((placed.start, placed.input.key) for placed in sequence.inputs_in(0, position + 1))
    return tuple(sequence.token_ids[: position + 1]), pixels


class Simulation:
    def __init__(self, blocks=100, idle_limit=None, cache_size=100, encoder_cache=True, guesses=False, **limits):
        self.guesses = guesses
        defaults = {"sequences": 8, "tokens": 64, "image_tokens": 4, "block_size": 4}
        self.limits = SchedulerLimits(**defaults | {"prefix_cache": True, "chunked_prefill": True} | limits)
        self.stats, self.cache = EngineStats(), EncoderCache(cache_size, encoder_cache)
        self.scheduler = Scheduler(self.limits, BlockPool(blocks, idle_limit), self.cache, self.stats)
        self.slots, self.wanted, self.computed_tokens, self.encoded = {}, {}, 0, 0

    def add(self, spec, new_tokens=1):
        sequence = Sequence(prompt(spec))
        self.wanted[sequence] = new_tokens
        self.scheduler.waiting.append(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.wanted[sequence]

    def guess(self, step):
        """Up to three tokens for each decode, of which every fifth position's is wrong."""
        texts = {sequence: copy(sequence) for sequence in step.spans}
        for sequence, text in texts.items():
            text.token_ids = list(sequence.token_ids)
            room = self.wanted[sequence] - sequence.generated - 1
            for _ in range(min(3, room) if self.guesses and not step.prompts else 0):
                if self.scheduler.extend(step, sequence):
                    text.token_ids.append(7 if len(text) % 5 == 0 else len(text) % 2)
        return texts

    def step(self):
        limits, step = self.limits, self.scheduler.schedule()
        texts = self.guess(step)
        assert 1 <= len(step.spans) <= limits.sequences, "there is work, so a step must make progress"
        assert step.tokens == sum(map(len, step.spans.values()))
        if limits.chunked_prefill:
            assert step.tokens <= limits.tokens
            assert step.image_tokens <= limits.image_tokens or len(step.encodes) == 1
        else:
            assert all(span.end >= len(sequence) for sequence, span in step.spans.items())
        for key, (_, placed) in step.encodes.items():
            self.cache.put(key, placed.input.key, placed.input.tokens)
        self.computed_tokens += step.tokens
        self.encoded += len(step.encodes)
        for sequence, span in step.spans.items():
            for placed in sequence.inputs_in(span.start, span.end):
                assert self.cache[self.cache.key(sequence, placed)] == placed.input.key
            self.slots.update({self.slot(span, i): history(texts[sequence], i) for i in range(span.start, span.end)})
        for sequence, span in step.spans.items():
            assert all(self.slots[self.slot(span, i)] == history(texts[sequence], i) for i in range(span.end))
            sequence.computed = min(span.end, len(sequence))
        self.cache.trim_around(self.scheduler.running)
        assert self.cache.size <= self.cache.capacity + 9 * len(self.scheduler.running)
        for sequence, text in texts.items():
            while sequence.awaits_choice:
                sequence.token_ids.append(len(sequence) % 2)
                if sequence.generated == self.wanted[sequence]:
                    self.remove(sequence)
                elif sequence.token_ids == text.token_ids[: len(sequence)]:
                    self.scheduler.confirm(sequence)
        assert self.scheduler.pool.used == len(Counter(b for s in self.scheduler.running for b in s.blocks))
        return step

    def slot(self, span, position):
        return span.blocks[position // self.limits.block_size], position % self.limits.block_size

    def finish(self):
        for _ in range(5000):
            if not self.wanted:
                assert self.scheduler.pool.used == 0
                return self
            self.step()
        raise AssertionError("the scheduler is stuck")


specs = st.tuples(st.sampled_from(["", "0101", "01A01", "01B01", "0101A0"]), st.text("01ABCD", min_size=1, max_size=5))
actions = st.one_of(
    st.tuples(st.just("add"), specs.map("".join), st.integers(1, 14)),
    st.tuples(st.just("add"), specs.map("".join), st.integers(1, 14)),
    st.tuples(st.just("step"), st.integers(1, 5)),
    st.tuples(st.sampled_from(["abort", "fail"]), st.integers(0, 9)),
)


@settings(max_examples=400)
@given(
    st.lists(actions, min_size=4, max_size=25),
    st.fixed_dictionaries(
        {
            "sequences": st.integers(1, 6),
            "tokens": st.integers(1, 40),
            "image_tokens": st.integers(1, 12),
            "block_size": st.integers(1, 7),
            "prefix_cache": st.booleans(),
            "chunked_prefill": st.booleans(),
            "encoder_cache": st.booleans(),
            "guesses": st.booleans(),
            "cache_size": st.integers(0, 20),
            "idle_limit": st.none() | st.integers(1, 4),
        }
    ),
    st.integers(0, 10),
)
def test_every_sequence_reads_its_own_history_and_finishes(script, options, spare_blocks):
    longest = max((len(prompt(action[1]).token_ids) + action[2] for action in script if action[0] == "add"), default=1)
    simulation = Simulation(-(-longest // options["block_size"]) + spare_blocks, **options)
    for verb, *arguments in script:
        if verb == "add":
            simulation.add(*arguments)
        elif verb == "step":
            for _ in range(arguments[0]):
                if simulation.wanted:
                    simulation.step()
        elif verb == "abort" and simulation.wanted:
            simulation.remove(list(simulation.wanted)[arguments[0] % len(simulation.wanted)])
        elif verb == "fail":
            simulation.scheduler.schedule()
            simulation.scheduler.requeue_running()
    simulation.finish()


def test_requests_that_arrive_together_compute_their_prefix_once():
    for tokens in (64, 6):  # in one step, and over several
        simulation = Simulation(tokens=tokens)
        for ending in "2345":
            simulation.add("0101ABC" + ending)
        assert (simulation.finish().computed_tokens, simulation.encoded) == (16 + 4, 3)


def test_the_same_tokens_over_other_pixels_share_nothing_past_the_text():
    simulation = Simulation()
    simulation.add("0101A01")
    simulation.finish()
    other = simulation.add("0101B01")
    simulation.finish()
    assert other.cached_tokens == 4


def test_decodes_go_on_and_text_goes_ahead_while_an_image_is_encoded():
    simulation = Simulation()
    streaming = simulation.add("01", new_tokens=9)
    simulation.step()
    large, other_image, text = simulation.add("1ABC1"), simulation.add("0D"), simulation.add("11")
    step = simulation.step()
    assert list(step.spans) == [streaming, large, text]
    assert len(step.encodes) == 1
    assert other_image in simulation.scheduler.waiting


def test_a_later_prompt_reuses_confirmed_guesses_and_no_wrong_one():
    simulation = Simulation(guesses=True)
    first = simulation.add("01", new_tokens=23)
    assert simulation.finish().computed_tokens > len(first)  # so some guesses were wrong
    later = simulation.add("".join(map(str, first.token_ids)))
    simulation.finish()
    assert later.cached_tokens == 24


def test_the_youngest_is_preempted():
    simulation = Simulation(blocks=4)
    simulation.add("0000", new_tokens=9)
    youngest = simulation.add("1111", new_tokens=9)
    while not simulation.stats.preemptions:
        simulation.step()
    assert list(simulation.scheduler.waiting) == [youngest]
    simulation.finish()


def test_finished_prefixes_do_not_claim_ever_more_memory():
    simulation = Simulation(blocks=1000, idle_limit=6)
    for number in range(100):
        simulation.add(f"{number:09b}")
        simulation.finish()
    assert max(block for block, _ in simulation.slots) < 10
