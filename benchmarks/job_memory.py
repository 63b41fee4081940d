"""A job's peak memory with few and many rows, and with few and many image files. Use a tiny model, or it takes long.

python benchmarks/job_memory.py MODEL [rows|files]
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import PIL.Image


def write_rows(folder: Path, number: int) -> Path:
    (folder / "rows.txt").write_text("".join(f"Prompt {row}\n" for row in range(number)))
    return folder / "rows.txt"


def write_files(folder: Path, number: int) -> Path:
    (folder / "photos").mkdir()
    for index in range(number):
        PIL.Image.frombytes("RGB", (56, 56), random.randbytes(56 * 56 * 3)).save(folder / f"photos/{index}.bmp")
    return folder / "photos"


KINDS = {"rows": (write_rows, (10_000, 100_000)), "files": (write_files, (2_000, 20_000))}


def main(model: str, *kinds: str) -> None:
    for kind in kinds or KINDS:
        write, numbers = KINDS[kind]
        for number in numbers:
            with TemporaryDirectory() as folder:
                flags = ["--input", write(Path(folder), number), "--output", f"{folder}/out.jsonl", "--max-tokens", "2"]
                start = time.monotonic()
                job = subprocess.Popen([sys.executable, "-m", "vlm", "generate", "-q", "-m", model, *flags])
                _, status, usage = os.wait4(job.pid, 0)
            if status:
                sys.exit("The job failed.")
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            print(f"{number:,} {kind}: peak {peak / 1e6:.0f} MB, {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
