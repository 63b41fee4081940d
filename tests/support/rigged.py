"""The `vlm` command, with a model that obeys orders in its prompts. For the one-token-a-byte tiny models.

SAY[[text]]  answer with exactly this      SLOW   every step takes a while
NOW[[text]]  the same, in place of any SAY
GREEDY       run out of memory in a crowd  HUGE   always run out of memory      FATAL  break the engine itself
HANG[[path]] hang in a step for ever, unless that file exists, which it makes      BUSY[[seconds]] compute so long
HOLD[[path]] halfway to max_tokens, stand still until that file exists. A bare HOLD waits to be aborted
"""

import os
import re
import threading
import time
from pathlib import Path

import torch

from vlm.cli.main import main
from vlm.engine.engine import Engine
from vlm.engine.sampler import Sampler
from vlm.engine.speculation import Speculator
from vlm.models.native.model import NativeModel

step, forward, sample, draft = Engine.step, NativeModel.forward, Sampler.__call__, Speculator.draft
tokenizers = []


def orders(holders):
    return " ".join(holder.prompt.text or "" for holder in holders)


def generated(table, row):
    return table.lengths[row] - table.prompt_lengths[row]


def is_held(table, row):
    order = re.search(r"HOLD(?:\[\[(.*?)\]\])?", orders([sequence := table.sequences[row]]))
    is_halfway = 2 * generated(table, row) >= sequence.request.sampling.max_tokens
    return order and is_halfway and not (order[1] and Path(order[1]).exists())


def rigged_step(self):
    tokenizers[:] = [self.grammars.tokenizer]
    if "FATAL" in orders(self.scheduler.waiting):
        raise RuntimeError("the device is gone")
    if any(is_held(self.table, row) for row in self.table.running):
        time.sleep(0.02)
    else:
        step(self)


def rigged_draft(speculator, rows, *rest):
    # A good draft would jump from before halfway to the end.
    is_holding = "HOLD" in orders(speculator._table.sequences[row] for row in rows)
    return (0 * rows, False) if is_holding else draft(speculator, rows, *rest)


def rigged_forward(model, batch):
    given = orders(batch.sequences[row] for row in batch.rows)
    if "HUGE" in given or ("GREEDY" in given and len(batch.rows) > 2):
        raise torch.OutOfMemoryError("out of memory")
    if (order := re.search(r"HANG\[\[(.*?)\]\]", given)) and not Path(order[1]).exists():
        Path(order[1]).touch()
        threading.Event().wait()
    if order := re.search(r"BUSY\[\[(.*?)\]\]", given):
        end = time.monotonic() + float(order[1])
        while time.monotonic() < end:
            torch.ones(300, 300) @ torch.ones(300, 300)
    if "SLOW" in given:
        time.sleep(0.02)
    return forward(model, batch)


def rigged_sample(sampler, logits, samples):
    for own, row, length in zip(logits, samples.rows, samples.lengths, strict=True):
        given = orders([sampler.table.sequences[row]])
        if said := re.search(r"NOW\[\[(.*?)\]\]", given) or re.search(r"SAY\[\[(.*)\]\]", given, re.DOTALL):
            script = [*tokenizers[0].encode(said[1]), tokenizers[0].eos_token_id]
            own[script[min(length - sampler.table.prompt_lengths[row], len(script) - 1)]] = 1000
    return sample(sampler, logits, samples)


def waiting_start(*arguments, start=Engine.__init__):
    while (path := os.environ.get("LOAD_WAITS_FOR")) and not Path(path).exists():
        time.sleep(0.02)
    start(*arguments)


Engine.__init__, Engine.step, NativeModel.forward = waiting_start, rigged_step, rigged_forward
Sampler.__call__, Speculator.draft = rigged_sample, rigged_draft
main()
