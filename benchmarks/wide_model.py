"""One stream in each mode, at Qwen2.5-VL-3B's shape. Run: python benchmarks/wide_model.py [LAYERS]

The weights are random, and take 8 GB of TMPDIR. The engines take turns, since a shared machine's speed drifts.
"""

import sys
import time
from statistics import median

from vlm import LLM, SamplingParams
from vlm.configs.settings import Settings
from vlm.runners.bench.lineup import with_random_weights

ROUNDS, TOKENS, WARM_UP = 7, 24, 50
MODES = {"exact": None, "w8a8": "w8a8", "int4": "int4"}


def timed(llm: LLM, prompt: str, tokens: int) -> tuple[float, float]:
    """Returns the seconds for a token, and the bytes read in a second."""
    before, began = llm.stats().bytes_read, time.perf_counter()
    llm.generate(prompt, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False)
    seconds = time.perf_counter() - began
    return seconds / tokens, (llm.stats().bytes_read - before) / seconds


def main(layers: str = "") -> None:
    with with_random_weights(Settings("Qwen/Qwen2.5-VL-3B-Instruct"), int(layers) if layers else None) as settings:
        # A random model repeats itself, which speculation would make far too much of.
        options = {"enable_speculation": False, "max_model_len": 512, "weight_cache_dir_size": 1}
        engines = [LLM(settings.model, quantization=mode, **options) for mode in MODES.values()]
        for llm in engines:
            timed(llm, "a", WARM_UP)
        rounds = [[timed(llm, str(number), TOKENS) for llm in engines] for number in range(ROUNDS)]
    print("| Mode | Milliseconds a token | Against exact | GB read a second |\n" + "|---" * 4 + "|")
    for index, name in enumerate(MODES):
        seconds, rate = map(median, zip(*(own[index] for own in rounds), strict=True))
        gain = median(own[0][0] / own[index][0] for own in rounds)
        print(f"| {name} | {seconds * 1e3:.0f} | {gain:.2f}x | {rate / 1e9:.0f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
