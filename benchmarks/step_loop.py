"""Whether a step's cost grows with the queue or the context. Run: python benchmarks/step_loop.py [MODEL]

VLM_QUANTIZATION and the other settings' variables choose the arithmetic.
"""

import random
import sys
import time
from statistics import median

from vlm import LLM, SamplingParams
from vlm.configs.settings import Settings
from vlm.devices.cpu.library import Library

STEPS = 128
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
    with LLM(model, devices="cpu", enable_speculation=False, max_cache_size="1GiB") as llm:
        for context in (17, 4001):
            run(llm, batch := prompts(1, context), 1)  # the prefix cache now holds all but its last token
            steps = [run(llm, batch, STEPS) for _ in range(3)]
            whole, outside = (median(column) / STEPS * 1000 for column in zip(*steps, strict=True))
            print(f"Decode after {context - 1:,} tokens: {whole:.2f} ms a token, {outside:.2f} ms outside the kernels")
        few = median(run(llm, prompts(128, 8), 4)[0] for _ in range(3))
        many = run(llm, prompts(1280, 8), 4)[0]
        print(f"128 requests: {few:.2f} s. 1,280 requests: {many:.2f} s, which is {many / few:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
