"""What speculation gains on answers that copy from their prompts. Run: python benchmarks/copying.py [MODEL]"""

import sys
import time
from statistics import median

from vlm import LLM, SamplingParams

RUNS = 5
NOTE = (
    "The ferry to the island leaves the north harbour at seven every morning, and returns at six in the evening. "
    "Tickets are sold at the green kiosk by the fish market, and cost twelve euros for adults and five for children. "
    "Bicycles travel free, but dogs must stay on the upper deck. In winter the crossing takes ten minutes longer, "
    "because the captain steers around the sandbank. If a storm is forecast, the harbour office raises a red flag."
)
CODE = """def total_price(items, discount):
    total = 0
    for item in items:
        if item.in_stock and item.quantity > 0:
            total += item.unit_price * item.quantity
    if discount is not None:
        total -= total * discount.percent / 100
    return round(total, 2)
"""
TASKS = {
    "Mend a text": f"Fix the spelling in this text, and write it out in full:\n\n{NOTE.replace('morning', 'mornign')}",
    "Edit code": f"Rename the function to order_price. Reply with the whole code.\n\n```python\n{CODE}```",
    "Free writing": "Write a story about a lighthouse.",
}


def timed(llm: LLM, text: str) -> tuple[float, list[int]]:
    start = time.perf_counter()
    (result,) = llm.chat([{"role": "user", "content": text}], SamplingParams(temperature=0, max_tokens=110), False)
    return time.perf_counter() - start, list(result.outputs[0].token_ids)


def main(model: str = "smollm2-135m") -> None:
    options = {"model": model, "disable_prefix_cache": True}
    with LLM(enable_speculation=False, **options) as plain, LLM(enable_speculation=True, **options) as guessing:
        print("| Task | Gain | Range | Same answers |\n" + "|---" * 4 + "|")
        for name, text in TASKS.items():
            # In turns, so that a machine's slow spell falls on both.
            pairs = [(timed(plain, text), timed(guessing, text)) for _ in range(RUNS)]
            gains = [slow[0] / fast[0] for slow, fast in pairs]
            same = sum(slow[1] == fast[1] for slow, fast in pairs)
            print(f"| {name} | {median(gains):.2f}x | {min(gains):.2f} to {max(gains):.2f} | {same}/{RUNS} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
