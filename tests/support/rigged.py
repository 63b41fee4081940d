"""The `vlm` command, with a model that obeys orders in its prompts. For the one-token-a-byte tiny models.

SAY[[text]]  answer with exactly this      SLOW   every step takes a while
NOW[[text]]  the same, in place of any SAY
GREEDY       run out of memory in a crowd  HUGE   always run out of memory      FATAL  break the engine itself
HOLD[[path]] halfway to max_tokens, stand still until that file exists. A bare HOLD waits to be aborted
"""

import re
import time
from pathlib import Path

import torch

from vlm.cli.main import main
from vlm.engine import scheduler
from vlm.engine.engine import Engine
from vlm.engine.sampler import Sampler
from vlm.models.native.model import NativeModel

step, forward, sample, add_drafts = Engine.step, NativeModel.forward, Sampler.__call__, scheduler.add_drafts
tokenizers = []


def orders(holders):
    return " ".join(holder.prompt.text or "" for holder in holders)


def is_held(sequence):
    order = re.search(r"HOLD(?:\[\[(.*?)\]\])?", orders([sequence]))
    is_halfway = 2 * sequence.generated >= sequence.request.sampling.max_tokens
    return order and is_halfway and not (order[1] and Path(order[1]).exists())


def rigged_step(self):
    tokenizers[:] = [self._processor.tokenizer]
    if "FATAL" in orders(self.scheduler.waiting):
        raise RuntimeError("the device is gone")
    if any(map(is_held, self.scheduler.running.values())):
        time.sleep(0.02)
    else:
        step(self)


def rigged_drafts(budget, *rest):
    if "HOLD" not in orders(budget.ends):  # a good draft would jump from before halfway to the end
        add_drafts(budget, *rest)


def rigged_forward(model, batch):
    given = orders(batch.entries)
    if "HUGE" in given or ("GREEDY" in given and len(batch.entries) > 2):
        raise torch.OutOfMemoryError("out of memory")
    if "SLOW" in given:
        time.sleep(0.02)
    return forward(model, batch)


def rigged_sample(sampler, logits, *rest):
    for row, sequence in zip(logits, sampler.sequences, strict=True):
        given = orders([sequence.request])
        if said := re.search(r"NOW\[\[(.*?)\]\]", given) or re.search(r"SAY\[\[(.*)\]\]", given, re.DOTALL):
            script = [*tokenizers[0].encode(said[1]), tokenizers[0].eos_token_id]
            row[script[min(sequence.generated, len(script) - 1)]] = 1000
    return sample(sampler, logits, *rest)


Engine.step, NativeModel.forward = rigged_step, rigged_forward
Sampler.__call__, scheduler.add_drafts = rigged_sample, rigged_drafts
main()
