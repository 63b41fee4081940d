"""From the command to its first token, with the model on disk, beside a plain transformers script."""

import subprocess
import sys
import time
from statistics import median

from vlm.configs.settings import Settings

RUNS = 5
PROMPT = "Write a story about a lighthouse."
SCRIPT = f"""
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{Settings.model}")
model = AutoModelForImageTextToText.from_pretrained("{Settings.model}", dtype=torch.float32)
inputs = tokenizer("<|im_start|>User: {PROMPT}<end_of_utterance>\\nAssistant:", return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)
"""
COMMANDS = {
    "vlm generate": [sys.executable, "-m", "vlm", "generate", PROMPT, "--max-tokens", "1", "-d", "cpu"],
    "transformers": [sys.executable, "-c", SCRIPT],
}


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not process.stdout.read(1):
            raise SystemExit(f"{command} printed nothing.")
        waited = time.perf_counter() - start
        process.stdout.read()
    return waited


_, *rounds = ([seconds(command) for command in COMMANDS.values()] for _ in range(RUNS + 1))
for name, times in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
    print(f"{name}: median {median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")
