"""What speculation gains on answers that copy from their prompts. Run: python benchmarks/copying.py [MODEL]"""

import sys
import time
from statistics import median

from vlm import LLM, SamplingParams

RUNS = 3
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


def timed(model: str, speculates: bool) -> dict[str, tuple[float, list[int]]]:
    results = {}
    with LLM(model, enable_speculation=speculates, disable_prefix_cache=True) as llm:
        for name, text in TASKS.items():
            times = []
            for _ in range(RUNS):
                start = time.perf_counter()
                (result,) = llm.chat(
                    [{"role": "user", "content": text}], SamplingParams(temperature=0, max_tokens=110), False
                )
                times.append(time.perf_counter() - start)
            results[name] = median(times), list(result.outputs[0].token_ids)
    return results


def main(model: str = "smollm2-135m") -> None:
    plain, guessing = timed(model, False), timed(model, True)
    for name, (seconds, tokens) in plain.items():
        faster, same = guessing[name][0], "the same" if guessing[name][1] == tokens else "DIFFERENT"
        print(
            f"{name}: {len(tokens)} tokens in {seconds:.2f} s, or {faster:.2f} s: {seconds / faster:.2f}x, {same} text"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
