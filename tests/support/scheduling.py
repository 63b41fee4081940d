"""The scheduler against a runner that records what each KV slot and each state holds.

That runner knows only what the scheduler's outputs have told it.
"""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np

from vlm import SamplingParams, VlmError
from vlm.core.events import Finished, Token
from vlm.core.sampling import resolve_sampling
from vlm.devices.layers import PoolShape
from vlm.engine.budget import SchedulerLimits
from vlm.engine.cache_manager import CacheManager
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
    context=1000,
    eos_token_ids=(),
    tokenizer=SimpleNamespace(special_ids=frozenset(), decode=lambda _: "", own_text=lambda _: ""),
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
    def __init__(self, shape, sees_ahead):
        self.shape, self.sees_ahead, self.sequences, self.features = shape, sees_ahead, {}, {}
        self.slots, self.window_slots, self.states = {}, {}, {}

    def apply(self, batch):
        for sequence_id in batch.released:
            del self.sequences[sequence_id]
        for key in batch.evicted:
            self.features.pop(key, None)
        for new in batch.new:
            assert new.id not in self.sequences
            token_ids = [*new.request.prompt.token_ids, *new.generated]
            self.sequences[new.id] = SimpleNamespace(prompt=new.request.prompt, token_ids=token_ids, tables=([], []))
        for encode in batch.encodes:
            assert encode.key not in self.features
            self.features[encode.key] = encode.input.key

    def execute(self, batch):
        self.apply(batch)
        result = StepResult(feature_bytes={encode.key: encode.input.tokens for encode in batch.encodes})
        for one in batch.scheduled:
            sequence = self.sequences[one.sequence_id]
            sequence.tables[0].extend(one.new_blocks)
            sequence.tables[1].extend(one.new_window_blocks)
            overlapped = [placed.input.key for placed in sequence.prompt.inputs_in(one.start, one.end)]
            assert [self.features[key] for key in one.encoder_keys] == overlapped
            assert not self.sees_ahead or all(p.end <= one.end for p in sequence.prompt.inputs_in(one.start, one.end))
        self.attend(batch, self.slots, 0, PROCESSOR.context)
        if self.shape.window:
            self.attend(batch, self.window_slots, 1, self.shape.window)
        if self.shape.states:
            self.recur(batch)
        for one in batch.scheduled:
            token_ids = self.sequences[one.sequence_id].token_ids
            for draft in (*one.draft_token_ids, None) if one.end >= len(token_ids) else ():
                token_ids.append(next_token(len(token_ids)))
                result.outcomes.setdefault(one.sequence_id, []).append(SampledToken(token_ids[-1]))
                if draft != token_ids[-1]:
                    break
        return result

    def attend(self, batch, slots, table, window):
        def slot(one, position):
            index, offset = divmod(position, self.shape.block_size)
            return self.sequences[one.sequence_id].tables[table][index], offset

        for one in batch.scheduled:
            slots.update({slot(one, i): self.history(one, i) for i in range(one.start, one.end)})
        for one in batch.scheduled:
            seen = range(max(0, one.start + 1 - window), one.end)
            assert all(slots[slot(one, i)] == self.history(one, i) for i in seen)

    def recur(self, batch):
        """The sequences of a step run in no order, so none may write a state that another uses."""
        for one in batch.scheduled:
            assert not one.start or self.states[one.states[0]] == self.history(one, one.start - 1)
            assert all(one.states[1] not in other.states for other in batch.scheduled if other is not one)
        self.states.update({one.states[1]: self.history(one, one.end - 1) for one in batch.scheduled})

    def history(self, one, position):
        """All that the keys and values at this position depend on."""
        sequence = self.sequences[one.sequence_id]
        pixels = tuple((placed.start, placed.input.key) for placed in sequence.prompt.inputs_in(0, position + 1))
        return (*sequence.token_ids, *one.draft_token_ids)[: position + 1], pixels, sequence.prompt.adapter


class Simulation:
    def __init__(self, blocks=100, idle_limit=None, drafts=False, sees_ahead=False, pools=(), overlaps=False, **limits):
        defaults = {"sequences": 8, "tokens": 64, "image_tokens": 4, "block_size": 4, "encoder_cache_bytes": 100}
        defaults |= dict.fromkeys(("prefix_cache", "chunked_prefill", "encoder_cache"), True)
        self.limits = SchedulerLimits(**defaults | limits)
        shape = PoolShape(blocks, self.limits.block_size, self.limits.sequences, PROCESSOR.context, **dict(pools))
        self.cache = CacheManager(shape, idle_limit, self.limits.prefix_cache, resumes_in_spans=True)
        self.scheduler = Scheduler(
            self.limits, self.cache, StepCost() if drafts and not (shape.states or overlaps) else None
        )
        self.overlaps, self.open = overlaps, None
        self.runner, self.stats = RecordingRunner(shape, sees_ahead), self.scheduler.stats
        self.ids, self.unfinished, self.answers, self.computed_tokens = count(), {}, {}, 0

    def add(self, spec, new_tokens=1, adapter=0):
        number, sampling = next(self.ids), resolve_sampling(SamplingParams(max_tokens=new_tokens), {}, {})
        request = PreparedRequest(str(number), replace(prompt(spec), adapter=adapter), sampling)
        self.unfinished[request.id], self.answers[request.id] = request, []
        spans = [range(one.start, one.end) for one in request.prompt.encoder_inputs if self.runner.sees_ahead]
        self.scheduler.add([sequence := SequenceState(number, request, 0, StopChecker(request, PROCESSOR), spans)])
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
        assert batch.scheduled or self.open or not self.unfinished, "with work, a step makes progress"
        assert len(batch.scheduled) <= limits.sequences
        if limits.chunked_prefill:
            assert batch.tokens <= limits.tokens + 8 * self.runner.sees_ahead
            assert sum(one.input.tokens for one in batch.encodes) <= limits.image_tokens or len(batch.encodes) == 1
        elif not self.runner.shape.states:  # a chunk also ends where a state is kept
            assert all(one.end >= len(scheduler.running[one.sequence_id]) for one in batch.scheduled)
        self.computed_tokens += batch.tokens
        result = self.runner.execute(batch)
        self.close_open_step()
        if self.overlaps and result.outcomes and self.stats.steps % 7:  # as when a grammar makes one step wait
            scheduler.run_ahead(batch, result)
            self.open = batch, result
        else:
            self.on_events(scheduler.update(batch, result))
            assert (
                scheduler.encoder_cache.size <= scheduler.encoder_cache.capacity + 9 * len(scheduler.running)
                or not batch.scheduled
            )
        running = scheduler.running.values()
        assert self.cache.blocks.used == len({block for one in running for block in one.blocks})
        assert self.cache.window_blocks.used == len(
            {b for one in running for b in one.window_blocks[one.window_start :]}
        )
        return batch

    def close_open_step(self):
        if self.open:
            self.on_events(self.scheduler.update(*self.open))
        self.open = None

    def fail(self, is_the_open_step=False):
        self.runner.apply(batch := self.scheduler.schedule())
        later = None
        if is_the_open_step and self.open:
            batch, later, self.open = self.open[0], batch, None
        self.close_open_step()
        self.on_events(self.scheduler.recover(batch, VlmError("out of memory"), later))

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.has_work:
                assert (self.unfinished, self.runner.sequences) == ({}, {})
                assert self.cache.blocks.used == self.cache.window_blocks.used == self.cache.states.used == 0
                assert all(key in self.scheduler.encoder_cache for key in self.runner.features)
                return self
            self.step()
        raise AssertionError("the scheduler is stuck")
