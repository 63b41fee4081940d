"""Whether a step's cost grows with the queue or the context. Run: python benchmarks/step_loop.py [MODEL]"""

import random
import sys
import time
from statistics import median

from vlm import LLM, SamplingParams
from vlm.configs.settings import Settings
from vlm.devices.cpu.library import Library

STEPS = 64
MODES = {
    "exact": {},
    "w8a8": {"quantization": "w8a8"},
    "w8a8, int8 cache": {"quantization": "w8a8", "kv_cache_dtype": "int8"},
}
in_kernels = 0.0


def timed_call(library: Library, *arguments: object, call=Library.call) -> None:
    global in_kernels
    start = time.perf_counter()
    call(library, *arguments)
    in_kernels += time.perf_counter() - start


def prompts(number: int, length: int) -> list[dict]:
    return [{"prompt_token_ids": random.choices(range(100, 10_000), k=length)} for _ in range(number)]


def run(llm: LLM, batch: list[dict], new_tokens: int) -> tuple[float, float]:
    """Seconds in all, and outside the kernels."""
    start, before = time.perf_counter(), in_kernels
    llm.generate(batch, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True), use_tqdm=False)
    seconds = time.perf_counter() - start
    return seconds, seconds - (in_kernels - before)


def main(model: str = Settings.model) -> None:
    Library.call = timed_call
    options = {"devices": "cpu", "enable_speculation": False, "max_cache_size": "1GiB"}
    engines = {name: LLM(model, **options, **settings) for name, settings in MODES.items()}
    cells = {name: [] for name in engines}
    for context in (17, 4001):
        batch = prompts(1, context)
        for llm in engines.values():
            run(llm, batch, STEPS)  # the prefix cache now holds all but its last token
        rounds = [[run(llm, batch, STEPS) for llm in engines.values()] for _ in range(5)]
        for name, steps in zip(engines, zip(*rounds, strict=True), strict=True):
            cells[name].append([median(column) / STEPS * 1000 for column in zip(*steps, strict=True)])
    print("| Milliseconds a step | After 16 tokens | After 4,000 | Outside the kernels |\n" + "|---" * 4 + "|")
    for name, (short, long) in cells.items():
        print(f"| {name} | {short[0]:.1f} | {long[0]:.1f} | {short[1]:.1f} |")
    few = median(run(engines["exact"], prompts(64, 4), 4)[0] for _ in range(3))
    print(f"\nTen times the requests take {run(engines['exact'], prompts(640, 4), 4)[0] / few:.1f} times as long.")


if __name__ == "__main__":
    main(*sys.argv[1:])
