"""Properties of the scheduler, block pool and encoder cache, against a runner that records what each KV slot holds.

That runner knows only what the scheduler's outputs have told it.
"""

from collections import Counter
from itertools import count
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from vlm import SamplingParams, VlmError
from vlm.core.events import Finished, Token
from vlm.core.sampling import resolve_sampling
from vlm.engine.block_pool import BlockPool
from vlm.engine.budget import SchedulerLimits
from vlm.engine.scheduler import Scheduler
from vlm.engine.sequence import SequenceState
from vlm.engine.speculation import StepCost
from vlm.engine.step import SampledToken, StepResult
from vlm.engine.stopping import StopChecker
from vlm.models.prepared import EncoderInput, PlacedInput, PreparedPrompt
from vlm.models.prompts.processor import PreparedRequest

IMAGE_TOKEN = 9
INPUTS = {
    name: EncoderInput.of_pixels(np.full((1, 1, 1, 3), ord(name)), np.zeros((2, 3)), tokens)
    for name, tokens in zip("ABCD", (4, 4, 4, 9), strict=True)
}
PROCESSOR = SimpleNamespace(
    context=1000, eos_token_ids=(), tokenizer=SimpleNamespace(special_ids=(), decode=lambda _: "")
)


def prompt(spec):
    """Digits are tokens, and capitals are encoder inputs."""
    token_ids, inputs = [], []
    for symbol in spec:
        if symbol in INPUTS:
            inputs.append(PlacedInput(INPUTS[symbol], len(token_ids)))
        token_ids += [IMAGE_TOKEN] * INPUTS[symbol].tokens if symbol in INPUTS else [int(symbol)]
    return PreparedPrompt(token_ids, tuple(inputs))


def next_token(position):
    """It mostly alternates, so that drafts are often right and sometimes wrong."""
    return 7 if position % 11 == 0 else position % 2


class RecordingRunner:
    def __init__(self, block_size):
        self.block_size, self.sequences, self.features, self.slots = block_size, {}, {}, {}

    def apply(self, batch):
        for sequence_id in batch.released:
            del self.sequences[sequence_id]
        for key in batch.evicted:
            del self.features[key]
        for new in batch.new:
            assert new.id not in self.sequences
            token_ids = [*new.request.prompt.token_ids, *new.generated]
            self.sequences[new.id] = SimpleNamespace(prompt=new.request.prompt, token_ids=token_ids, blocks=[])
        for encode in batch.encodes:
            assert encode.key not in self.features
            self.features[encode.key] = encode.input.key

    def execute(self, batch):
        self.apply(batch)
        result = StepResult(feature_bytes={encode.key: encode.input.tokens for encode in batch.encodes})
        for one in batch.scheduled:
            sequence = self.sequences[one.sequence_id]
            sequence.blocks += one.new_blocks
            overlapped = [placed.input.key for placed in sequence.prompt.inputs_in(one.start, one.end)]
            assert [self.features[key] for key in one.encoder_keys] == overlapped
            self.slots.update({self.slot(one, i): self.history(one, i) for i in range(one.start, one.end)})
        for one in batch.scheduled:
            assert all(self.slots[self.slot(one, i)] == self.history(one, i) for i in range(one.end))
        for one in batch.scheduled:
            token_ids = self.sequences[one.sequence_id].token_ids
            for draft in (*one.draft_token_ids, None) if one.end >= len(token_ids) else ():
                token_ids.append(next_token(len(token_ids)))
                result.outcomes.setdefault(one.sequence_id, []).append(SampledToken(token_ids[-1]))
                if draft != token_ids[-1]:
                    break
        return result

    def slot(self, one, position):
        return self.sequences[one.sequence_id].blocks[position // self.block_size], position % self.block_size

    def history(self, one, position):
        """All that the keys and values at this position depend on."""
        sequence = self.sequences[one.sequence_id]
        pixels = tuple((placed.start, placed.input.key) for placed in sequence.prompt.inputs_in(0, position + 1))
        return (*sequence.token_ids, *one.draft_token_ids)[: position + 1], pixels


class Simulation:
    def __init__(self, blocks=100, idle_limit=None, drafts=False, **limits):
        defaults = {"sequences": 8, "tokens": 64, "image_tokens": 4, "block_size": 4, "encoder_cache_bytes": 100}
        defaults |= dict.fromkeys(("prefix_cache", "chunked_prefill", "encoder_cache"), True)
        self.limits = SchedulerLimits(**defaults | limits)
        self.scheduler = Scheduler(self.limits, BlockPool(blocks, idle_limit), StepCost() if drafts else None)
        self.runner, self.stats = RecordingRunner(self.limits.block_size), self.scheduler.stats
        self.ids, self.unfinished, self.answers, self.computed_tokens = count(), {}, {}, 0

    def add(self, spec, new_tokens=1):
        number, sampling = next(self.ids), resolve_sampling(SamplingParams(max_tokens=new_tokens), {}, {})
        request = PreparedRequest(str(number), prompt(spec), sampling)
        self.unfinished[request.id], self.answers[request.id] = request, []
        self.scheduler.add([sequence := SequenceState(number, request, 0, StopChecker(request, PROCESSOR), range(0))])
        return sequence

    def on_events(self, events):
        for request_id, event in events:
            request = self.unfinished[request_id]  # nothing follows a Finished
            if isinstance(event, Token):
                self.answers[request_id].append(event.token_id)
            elif isinstance(event, Finished):
                start = len(self.unfinished.pop(request_id).prompt.token_ids)
                whole = list(map(next_token, range(start, start + request.sampling.max_tokens)))
                assert self.answers[request_id] == whole or event != Finished()

    def step(self):
        limits, scheduler, batch = self.limits, self.scheduler, self.scheduler.schedule()
        assert bool(self.unfinished) <= len(batch.scheduled) <= limits.sequences, "with work, a step makes progress"
        if limits.chunked_prefill:
            assert batch.tokens <= limits.tokens
            assert sum(one.input.tokens for one in batch.encodes) <= limits.image_tokens or len(batch.encodes) == 1
        else:
            assert all(one.end >= len(scheduler.running[one.sequence_id]) for one in batch.scheduled)
        self.computed_tokens += batch.tokens
        self.on_events(scheduler.update(batch, self.runner.execute(batch)))
        assert scheduler.encoder_cache.size <= scheduler.encoder_cache.capacity + 9 * len(scheduler.running)
        assert scheduler.pool.used == len(Counter(b for s in scheduler.running.values() for b in s.blocks))
        return batch

    def fail(self):
        self.runner.apply(batch := self.scheduler.schedule())
        self.on_events(self.scheduler.recover(batch, VlmError("out of memory")))

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.has_work:
                assert (self.unfinished, self.runner.sequences, self.scheduler.pool.used) == ({}, {}, 0)
                assert all(key in self.scheduler.encoder_cache for key in self.runner.features)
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
            "drafts": st.booleans(),
            "encoder_cache_bytes": st.integers(0, 20),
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
                simulation.step()
        elif verb == "abort" and (ids := list(simulation.unfinished)):
            simulation.on_events(simulation.scheduler.end(ids[arguments[0] % len(ids)], Finished(aborted=True)))
        elif verb == "fail" and simulation.unfinished:
            simulation.fail()
    simulation.finish()


def test_a_decode_step_names_only_what_changed():
    simulation = Simulation()
    simulation.add("01A0", new_tokens=9)
    first, second, third = simulation.step(), simulation.step(), simulation.step()
    assert (len(first.new), len(first.encodes), first.scheduled[0].new_blocks) == (1, 1, (0, 1))
    assert (second.new, second.encodes, second.scheduled[0].new_blocks) == ((), (), ())
    assert third.scheduled[0].new_blocks == (2,)


def test_requests_that_arrive_together_compute_their_prefix_once():
    for tokens in (64, 6):  # in one step, and over several
        simulation = Simulation(tokens=tokens)
        for ending in "2345":
            simulation.add("0101ABC" + ending)
        assert (simulation.finish().computed_tokens, simulation.stats.encoded_units) == (16 + 4, 3)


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
    batch = simulation.step()
    assert [one.sequence_id for one in batch.scheduled] == [streaming.id, large.id, text.id]
    assert len(batch.encodes) == 1
    assert other_image in simulation.scheduler.waiting


def test_a_later_prompt_reuses_accepted_draft_tokens_and_no_wrong_one():
    simulation = Simulation(drafts=True)
    first = simulation.add("01", new_tokens=39)
    assert 0 < simulation.finish().stats.confirmed_tokens < simulation.stats.guessed_tokens
    later = simulation.add("".join(map(str, first.token_ids)))
    simulation.finish()
    assert later.cached_tokens == 40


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
    assert max(block for block, _ in simulation.runner.slots) < 10
