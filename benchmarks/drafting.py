"""What a draft model gains. Run: python benchmarks/drafting.py [MODEL [DRAFT]]

Three engines take turns on each prompt: one with no draft model, one with it, and one whose drafts are all made wrong.
"""

import sys
import time
from unittest.mock import patch

from vlm import LLM, SamplingParams
from vlm.engine.draft_model import DraftModel
from vlm.engine.model_proposers import ModelProposer
from vlm.inputs.samples import SAMPLE_PHOTOS

ROUNDS, TOKENS = 2, 128
TEXTS = (
    "Write a story about a lighthouse.",
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Give me the steps for baking bread.",
)
PHOTOS = [[{"type": "image", "image": path}, "Describe this photo in detail."] for path in SAMPLE_PHOTOS.values()][:2]


def wrong(draft, logits, guesses=DraftModel.guesses):
    return [(0, rate) for _, rate in guesses(draft, logits)]


def noting(outcomes: list[bool], learn=ModelProposer._learn):
    return patch.object(ModelProposer, "_learn", lambda *given: (outcomes.append(learn(*given)), outcomes[-1])[1])


def timing(spent: list[float], forward=DraftModel.forward):
    def timed(*given):
        began, result = time.perf_counter(), forward(*given)
        spent.append(time.perf_counter() - began)
        return result

    return patch.object(DraftModel, "forward", timed)


def main(
    model: str = "HuggingFaceTB/SmolVLM-500M-Instruct", draft: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
) -> None:
    params = SamplingParams(temperature=0, max_tokens=TOKENS, min_tokens=TOKENS, repetition_penalty=1.1)
    print(
        "| Prompts | Draft model | Tokens a second | Gain | Right guesses | Time spent drafting | Same answers |\n"
        + "|---" * 7
        + "|"
    )
    for kind, contents in (("Text", TEXTS), ("Photos", PHOTOS)):
        engines = {
            "None": LLM(model),
            draft: LLM(model, draft_model=draft),
            "Never right": LLM(model, draft_model=draft),
        }
        seconds, answers = dict.fromkeys(engines, 0.0), {name: [] for name in engines}
        outcomes, spent = ({name: [] for name in engines} for _ in range(2))
        for content in [*contents] * ROUNDS:
            for name, llm in engines.items():
                messages = [{"role": "user", "content": content}]
                llm.chat(messages, SamplingParams(max_tokens=1), False, detail="low")  # so that only decoding is timed
                with (
                    patch.object(DraftModel, "guesses", wrong if name == "Never right" else DraftModel.guesses),
                    noting(outcomes[name]),
                    timing(spent[name]),
                ):
                    began = time.perf_counter()
                    answers[name].append(llm.chat(messages, params, False, detail="low")[0].outputs[0].token_ids)
                    seconds[name] += time.perf_counter() - began
        for name in engines:
            rate = TOKENS * len(answers[name]) / seconds[name]
            drafted = f"{sum(outcomes[name])} of {len(outcomes[name])}"
            gain, is_same = seconds["None"] / seconds[name], answers[name] == answers["None"]
            cells = f"{rate:.1f} | {gain:.2f}x | {drafted} | {sum(spent[name]) / seconds[name]:.1%} | {is_same}"
            print(f"| {kind} | {name.rpartition('/')[2]} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
