"""What an attached `vlm generate` adds to the model's own time. Run: python benchmarks/attached.py [MODEL]"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

VLM = str(Path(sys.executable).with_name("vlm"))
RUNS = 15


def overhead(number: int) -> float:
    command = [VLM, "generate", f"Question {number}?", "--max-tokens", "1", "--keep-alive", "1m"]
    start = time.perf_counter()
    log = subprocess.run(
        [*command, *(f"--model={name}" for name in sys.argv[1:])], capture_output=True, text=True, check=True
    ).stderr
    seconds = time.perf_counter() - start
    return seconds - float(re.findall(r"First token after ([\d.]+) s", log)[0])


with tempfile.TemporaryDirectory() as folder:
    os.environ["XDG_RUNTIME_DIR"] = folder  # so that `vlm stop` ends only this engine
    try:
        _, *times = map(overhead, range(RUNS + 1))
    finally:
        subprocess.run([VLM, "stop", "-q"], check=True)
print(f"With `--keep-alive`, a call adds {median(times):.2f} s to the model's time, and at worst {max(times):.2f} s.")
