"""Times whole commands with the model on disk, beside `import torch` and a plain transformers script.

Any arguments are other `vlm` programs to time in the same rounds, such as an earlier release's.
"""

import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from vlm.configs.settings import Settings
from vlm.inputs.samples import SAMPLE_PHOTOS

RUNS = 5
SCRIPT = f"""
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{Settings.model}")
model = AutoModelForImageTextToText.from_pretrained("{Settings.model}", dtype=torch.float32)
inputs = tokenizer("<|im_start|>User: Hi<end_of_utterance>\\nAssistant:", return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]))
"""
QUESTION = ["generate", "Hi", "--max-tokens", "1"]
PHOTO = ["--image", str(SAMPLE_PHOTOS["cat"]), "--detail", "low"]


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL)
    return time.perf_counter() - start


def model_seconds(program: str) -> float:
    """The time to the first token for a new photo, in an engine that has seen another."""
    for photo in SAMPLE_PHOTOS["rocket"], SAMPLE_PHOTOS["cat"]:
        command = [program, *QUESTION, "--image", str(photo), "--detail", "low", "--keep-alive", "2s"]
        command += ["--disable-prefix-cache", "--disable-encoder-cache"]
        log = subprocess.run(command, capture_output=True, check=True, text=True).stderr
    return float(re.findall(r"First token after ([\d.]+)", log)[0])


def main(*others: str) -> None:
    own = str(Path(sys.executable).with_name("vlm"))
    commands = {"import torch": [sys.executable, "-c", "import torch"], "transformers": [sys.executable, "-c", SCRIPT]}
    for name, program in [("vlm", own), *zip(others, others, strict=True)]:
        commands |= {name: [program, *QUESTION], f"{name}, with a photo": [program, *QUESTION, *PHOTO]}
    _, *rounds = ([seconds(command) for command in commands.values()] for _ in range(RUNS + 1))
    print("| Command | Seconds | More than `import torch` |\n|---|---|---|")
    for column, name in enumerate(commands):
        times, more = [own[column] for own in rounds], median(own[column] - own[0] for own in rounds)
        print(f"| {name} | {median(times):.2f} | {more:.2f} |")
    print(f"\nThe model's own work on the photo takes {median(model_seconds(own) for _ in range(3)):.2f} s.")


if __name__ == "__main__":
    main(*sys.argv[1:])
