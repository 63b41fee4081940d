"""A job's peak memory at 10,000 rows and at 100,000. Use a tiny model, or it takes long.

python benchmarks/job_memory.py MODEL
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory


def main(model: str) -> None:
    for rows in (10_000, 100_000):
        with TemporaryDirectory() as folder:
            Path(folder, "rows.txt").write_text("".join(f"Prompt {row}\n" for row in range(rows)))
            flags = ["--input", f"{folder}/rows.txt", "--output", f"{folder}/out.jsonl", "--max-tokens", "2", "-q"]
            start, job = (
                time.monotonic(),
                subprocess.Popen([sys.executable, "-m", "vlm", "generate", "-m", model, *flags]),
            )
            _, status, usage = os.wait4(job.pid, 0)
        if status:
            sys.exit("The job failed.")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{rows:,} rows: peak {peak / 1e6:.0f} MB, {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main(sys.argv[1])
