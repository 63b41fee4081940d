"""The `vlm` command, with a model that obeys orders in its prompts. For the one-token-a-byte tiny models.

SAY[[text]]  answer with exactly this      SLOW   every step takes a while
GREEDY       run out of memory in a crowd  HUGE   always run out of memory      FATAL  break the engine itself
HOLD[[path]] halfway to max_tokens, stand still until that file exists. A bare HOLD waits to be aborted
"""

import re
import time
from pathlib import Path

import torch

from vlm.cli.main import main
from vlm.engine import engine, readout

run_spans, read_out, sample, step = engine.run_spans, engine.read_out, readout.sample, engine.Engine.step
add_guesses, tokenizers = engine.add_guesses, []


def orders(sequences):
    return " ".join(sequence.prompt.text or "" for sequence in sequences)


def is_held(answer):
    order = re.search(r"HOLD(?:\[\[(.*?)\]\])?", orders([answer]))
    is_halfway = 2 * answer.generated >= answer.request.sampling.max_tokens
    return order and is_halfway and not (order[1] and Path(order[1]).exists())


def rigged_step(self):
    if "FATAL" in orders(self.scheduler.waiting):
        raise RuntimeError("the device is gone")
    if any(map(is_held, self.scheduler.running)):
        time.sleep(0.02)
    else:
        step(self)


def rigged_guesses(step, answers, *rest):
    if "HOLD" not in orders(answers):  # a good guess would jump from before halfway to the end
        add_guesses(step, answers, *rest)


def rigged_run(model, spans, *rest):
    if "HUGE" in orders(spans) or ("GREEDY" in orders(spans) and len(spans) > 2):
        raise torch.OutOfMemoryError("out of memory")
    if "SLOW" in orders(spans):
        time.sleep(0.02)
    return run_spans(model, spans, *rest)


def rigged_read_out(spans, output, tokenizer):
    tokenizers[:] = [tokenizer]
    return read_out(spans, output, tokenizer)


def rigged_sample(logits, answers):
    for row, answer in zip(logits, answers, strict=True):
        if said := re.search(r"SAY\[\[(.*)\]\]", orders([answer]), re.DOTALL):
            script = [*tokenizers[0].encode(said[1]), tokenizers[0].eos_token_id]
            row[script[answer.generated]] = 1000
    return sample(logits, answers)


engine.run_spans, engine.read_out, readout.sample, engine.Engine.step = (
    rigged_run,
    rigged_read_out,
    rigged_sample,
    rigged_step,
)
engine.add_guesses = rigged_guesses
main()
