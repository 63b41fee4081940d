"""Times a query over 100,000 vectors of 384 numbers, beyond loading the model. Run: python benchmarks/search.py"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np


def seconds(index: Path) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "vlm", "search", "a ferry", "--index", index], check=True, capture_output=True
    )
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        command = [sys.executable, "-m", "vlm", "embed", "-q", "-m", "minilm", "--input", "-", "-o", small]
        subprocess.run(command, input=b"A ferry", check=True)
        row = json.loads(small.read_text()) | {"text": "word " * 150}
        with large.open("w") as file:
            for number, vector in enumerate(np.random.default_rng(0).normal(size=(100_000, 384)).round(6)):
                print(json.dumps(row | {"id": str(number), "embedding": vector.tolist()}), file=file)
        first = seconds(large) - seconds(small)
        query = "from vlm.runners.search.matrix import *; import time, sys; start = time.perf_counter(); "
        query += "open_matrix(Path(sys.argv[1])).nearest(np.ones(384), 10); print(time.perf_counter() - start)"
        later = median(float(subprocess.check_output([sys.executable, "-c", query, large])) for _ in range(5))
    print(f"In a new process, a query takes {later:.3f} s. Making the matrix takes {first:.0f} s, once.")


if __name__ == "__main__":
    main()
