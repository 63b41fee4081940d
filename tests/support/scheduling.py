"""The scheduler against a runner that records what each KV slot and each state holds.

That runner knows only what the scheduler's outputs have told it.
"""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np

from vlm import SamplingParams, VlmError
from vlm.core.sampling import resolve_sampling
from vlm.devices.layers import PoolShape
from vlm.engine.budget import SchedulerLimits
from vlm.engine.cache_manager import CacheManager
from vlm.engine.output import StepOutput
from vlm.engine.request import PreparedRequest
from vlm.engine.scheduler import Scheduler
from vlm.engine.sequences import Sequence, SequenceTable
from vlm.engine.speculation import Speculator
from vlm.engine.step_cost import StepCost
from vlm.models.prepared import EncoderInput, PlacedInput, PreparedPrompt

IMAGE_TOKEN = 9
INPUTS = {
    name: EncoderInput.of_pixels(np.full((1, 1, 1, 3), ord(name)), np.zeros((2, 3)), tokens)
    for name, tokens in zip("ABCD", (4, 4, 4, 9), strict=True)
}
CONTEXT = 128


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
        self.shape, self.sees_ahead, self.features, self.last_tokens = shape, sees_ahead, {}, {}
        self.tables, self.slots, self.states = ({}, {}), ({}, {}), {}

    def encode(self, step):
        for key in step.evicted:
            self.features.pop(key, None)
        for encode in step.encodes:
            assert encode.key not in self.features
            self.features[encode.key] = encode.input.key
        return {encode.key: encode.input.tokens for encode in step.encodes}

    def forward(self, step):
        batch, chunks, images = step.batch, [], []
        assert not batch.is_decode or batch.new_blocks.shape[1] <= len(batch.rows), "a graph has room for no more"
        for place in map(tuple, batch.new_blocks.T.tolist()):
            self.tables[0][place], self.tables[1][place] = batch.blocks[place], batch.window_blocks[place]
        for (row, start, end, tokens), states in zip(batch.chunks(), batch.states.tolist(), strict=True):
            prompt = batch.sequences[row].prompt
            before = [*prompt.token_ids, *map(next_token, range(len(prompt.token_ids), start))][:start]
            ids = [self.last_tokens[-1 - token] if token < 0 else token for token in batch.token_ids[tokens].tolist()]
            chunks.append(
                SimpleNamespace(row=row, start=start, end=end, prompt=prompt, ids=before + ids, states=states)
            )
            for placed in prompt.inputs_in(start, end):
                assert not self.sees_ahead or placed.end <= end
                overlap = range(max(start, placed.start), min(end, placed.end))
                images += [(tokens.start + at - start, placed.input.key, at - placed.start) for at in overlap]
        places = range(CONTEXT * len(batch.rows))
        given = [
            (a, self.features[key], b) for x, key, y in step.images for a, b in zip(places[x], places[y], strict=True)
        ]
        assert given == images
        self.attend(chunks, 0, CONTEXT)
        if self.shape.window:
            self.attend(chunks, 1, self.shape.window)
        if self.shape.states:
            self.recur(chunks, batch)

    def attend(self, chunks, pool, window):
        def slot(one, position):
            column, offset = divmod(position, self.shape.block_size)
            return self.tables[pool][one.row, column], offset

        for one in chunks:
            self.slots[pool].update({slot(one, i): self.history(one, i) for i in range(one.start, one.end)})
        for one in chunks:
            seen = range(max(0, one.start + 1 - window), one.end)
            assert all(self.slots[pool][slot(one, i)] == self.history(one, i) for i in seen)

    def recur(self, chunks, batch):
        """The sequences of a step run in no order, so none may write a state that another uses."""
        for one in chunks:
            assert not one.start or self.states[one.states[0]] == self.history(one, one.start - 1)
            assert all(one.states[1] not in other.states for other in chunks if other is not one)
        self.states.update({one.states[1]: self.history(one, one.end - 1) for one in chunks})
        if batch.token_states is not None:
            each = (self.history(one, position) for one in chunks for position in range(one.start, one.end))
            self.states.update(zip(batch.token_states.tolist(), each, strict=True))

    def history(self, one, position):
        """All that the keys and values at this position depend on."""
        pixels = tuple((placed.start, placed.input.key) for placed in one.prompt.inputs_in(0, position + 1))
        return tuple(one.ids[: position + 1]), pixels, one.prompt.adapter


class Simulation:
    def __init__(self, blocks=100, idle_limit=None, drafts=False, sees_ahead=False, pools=(), overlaps=False, **limits):
        defaults = {"sequences": 8, "tokens": 64, "image_tokens": 4, "block_size": 4, "encoder_cache_bytes": 100}
        defaults |= dict.fromkeys(("prefix_cache", "chunked_prefill", "encoder_cache"), True)
        self.limits = SchedulerLimits(**defaults | limits)
        shape = PoolShape(blocks, self.limits.block_size, self.limits.sequences, CONTEXT, **dict(pools))
        self.table = SequenceTable(shape)
        self.cache = CacheManager(
            self.table, shape, idle_limit, self.limits.prefix_cache, True, drafts == "every state"
        )
        speculator = Speculator(self.table, shape, None, StepCost()) if drafts else None
        self.scheduler = Scheduler(self.limits, self.table, self.cache, speculator)
        self.overlaps, self.open = overlaps, None
        self.runner, self.stats = RecordingRunner(shape, sees_ahead), self.scheduler.stats
        self.ids, self.unfinished, self.answers, self.computed_tokens = count(1), {}, {}, 0

    def add(self, spec, new_tokens=1, adapter=0):
        number, sampling = next(self.ids), resolve_sampling(SamplingParams(max_tokens=new_tokens), {}, {})
        request = PreparedRequest(replace(prompt(spec), adapter=adapter), sampling, sequences={number: (0, [])})
        self.unfinished[number], self.answers[number] = request, []
        spans = [range(one.start, one.end) for one in request.prompt.encoder_inputs if self.runner.sees_ahead]
        self.scheduler.add(sequence := Sequence(number, request, None, spans))
        return sequence

    def read_output(self):
        output, self.scheduler.output = self.scheduler.output, StepOutput()
        for number, token_id in zip(output.ids, output.token_ids, strict=True):
            assert number in self.unfinished, "nothing follows the end"
            self.answers[number].append(token_id)
        for number in output.finish_reasons:
            start = len((request := self.unfinished.pop(number)).prompt.token_ids)
            assert self.answers[number] == list(map(next_token, range(start, start + request.sampling.max_tokens)))
        for number in output.ended:
            del self.unfinished[number]

    def step(self):
        limits, table, scheduler = self.limits, self.table, self.scheduler
        batch = (step := scheduler.schedule()).batch
        assert batch.tokens or self.open or not self.unfinished, "with work, a step makes progress"
        assert len(batch.rows) <= limits.sequences
        if limits.chunked_prefill:
            assert batch.tokens <= limits.tokens + 8 * self.runner.sees_ahead
            assert sum(one.input.tokens for one in step.encodes) <= limits.image_tokens or len(step.encodes) == 1
        elif not self.runner.shape.states:  # a chunk also ends where a state is kept
            assert (batch.ends >= table.lengths[batch.rows]).all()
        self.computed_tokens += batch.tokens
        scheduler.keep_features(self.runner.encode(step), 0)
        assert scheduler.encoder_cache.size <= scheduler.encoder_cache.capacity + 9 * len(table.running)
        self.runner.forward(step)
        self.close_open_step()
        is_due = (table.ids[batch.rows] == step.ids) & (batch.ends >= table.lengths[batch.rows])
        self.runner.last_tokens |= {row: next_token(table.lengths[row]) for row in batch.rows[is_due]}
        self.open = (step, is_due.nonzero()[0]) if is_due.any() else None
        if step.is_awaited or not self.overlaps:
            self.close_open_step()
        for pool, blocks, held, starts in zip(
            (self.cache.blocks, self.cache.window_blocks),
            table.blocks,
            table.held,
            (0 * table.ids, table.window_starts),
            strict=True,
        ):
            assert pool.used == len({block for row in table.running for block in blocks[row, starts[row] : held[row]]})
        return step

    def close_open_step(self):
        (step, places), self.open = self.open or (None, ()), None
        while len(places):
            places = places[self.table.ids[step.batch.rows[places]] == step.ids[places]]
            rows = step.batch.rows[places]
            tokens = np.array(list(map(next_token, self.table.lengths[rows])), np.int64)
            places = places[self.scheduler.update(rows, tokens, step.batch.ends[places])]
            self.read_output()

    def fail(self, is_the_open_step=False):
        self.runner.encode(step := self.scheduler.schedule())
        later = None
        if is_the_open_step and self.open:
            step, later, self.open = self.open[0], step, None
        self.close_open_step()
        self.scheduler.recover(VlmError("out of memory"), step, later)
        self.read_output()

    def finish(self):
        for _ in range(5000):
            if not (self.scheduler.has_work or self.open):
                assert (self.unfinished, len(self.table.running)) == ({}, 0)
                assert self.cache.blocks.used == self.cache.window_blocks.used == self.cache.states.used == 0
                assert all(key in self.scheduler.encoder_cache for key in self.runner.features)
                return self
            self.step()
        raise AssertionError("the scheduler is stuck")
