"""How far each faster mode is from plain transformers in float32. Run: python benchmarks/accuracy.py [MODEL [MODE ...]]

The exact engine answers some prompts. Every mode then predicts each token of those answers from the tokens before it.
"""

import io
import sys
import textwrap
from dataclasses import dataclass
from unittest.mock import patch

import PIL.Image
import torch
from PIL import ImageDraw

from vlm import LLM, RequestOutput, SamplingParams
from vlm.configs.settings import Settings
from vlm.core.requests import Media
from vlm.devices.cpu.device import Cpu
from vlm.inputs.samples import SAMPLE_PHOTOS
from vlm.models.fallback.reference import ReferenceModel
from vlm.models.loader import ModelLoader

MODES = {
    "exact": {},
    "float16-cache": {"kv_cache_dtype": "float16"},
    "int8-cache": {"kv_cache_dtype": "int8"},
    "bfloat16": {"compute_dtype": "bfloat16"},
    **{name: {"quantization": name} for name in ("int8", "w8a8", "int4")},
    # A card's rounding, in the reference operations that its kernels are checked against.
    **{f"card-{name}": {"quantization": name, "kernels": "reference"} for name in ("int8", "w8a8", "fp8")},
    "fp8-cache": {"kv_cache_dtype": "fp8", "kernels": "reference"},
}
NEW_TOKENS, BEST = 128, 200
PAGES = (
    "Minutes of the harbour board, 12 March. The dredging of the east channel will cost 48,200 and take six weeks. "
    "Two members asked whether the ferry could keep its timetable. The engineer said that it could, except at low "
    "tide. The board agreed by seven votes to two, and will meet again on 9 April to review the tenders.",
    "Invoice 2291. Three oak shelves at 64.50 each; one box of brass screws at 7.95; delivery to the second floor, "
    "25.00. The total is 226.45, due within thirty days. Please quote the invoice number with your payment, and tell "
    "us within a week if anything arrived damaged or does not match your order.",
    "Method. We planted forty seedlings in each of four beds, and watered two of the beds daily and two weekly. "
    "After ten weeks the daily beds had a mean height of 31 cm, and the weekly beds one of 24 cm. The roots of the "
    "weekly plants were longer, and fewer of those plants wilted during the hot spell in July.",
    "Lentil soup. Soften an onion, two carrots and a stick of celery in oil. Add 250 g of red lentils, a teaspoon of "
    "cumin and a litre of stock. Simmer for twenty minutes, blend half of it, and season with salt and lemon. It "
    "keeps for three days in the fridge, and serves four people.",
)
TEXTS = (
    "Write a story about a lighthouse.",
    "Explain why the sky is blue.",
    "List five fruits and describe each.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Write a letter that asks a landlord to mend a window.",
    "What are the differences between trains and buses?",
    "Give me the steps for baking bread.",
    "Describe the history of the printing press.",
)


@dataclass
class Case:
    kind: str
    image: bytes | None
    question: str
    answer: str = ""
    start: int = 0  # where the answer begins among the tokens

    def messages(self) -> list[dict]:
        parts = [{"type": "image", "image": self.image}] * bool(self.image) + [self.question]
        return [{"role": "user", "content": parts}] + [{"role": "assistant", "content": self.answer}] * bool(
            self.answer
        )


def page(text: str) -> bytes:
    picture, file = PIL.Image.new("RGB", (512, 512), "white"), io.BytesIO()
    ImageDraw.Draw(picture).text((24, 24), textwrap.fill(text, 40), fill="black", font_size=23, spacing=14)
    picture.save(file, "PNG")
    return file.getvalue()


def answered_cases(model: str) -> list[Case]:
    questions = ("Describe this photo in detail.", "Write a story about this photo.")
    cases = [Case("photos", path.read_bytes(), question) for path in SAMPLE_PHOTOS.values() for question in questions]
    cases += [Case("pages", page(text), "Transcribe this page.") for text in PAGES]
    cases += [Case("text", None, text) for text in TEXTS]
    # The penalty keeps a small model out of loops, whose tokens are too easy to predict.
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, min_tokens=NEW_TOKENS, repetition_penalty=1.1)
    with LLM(model, devices="cpu") as llm:
        results = llm.chat([case.messages() for case in cases], params, False, detail="low")
    for case, result in zip(cases, results, strict=True):
        case.answer, case.start = result.outputs[0].text.strip(), len(result.prompt_token_ids)
    return [case for case in cases if case.answer]


def predictions(model: str, cases: list[Case], **settings: str) -> list[RequestOutput]:
    options = {"detail": "low", "add_generation_prompt": False, "continue_final_message": True}
    formats = ("int8", "float8") if settings.get("kernels") == "reference" else ()
    with patch.object(Cpu, "byte_formats", lambda _: formats), LLM(model, devices="cpu", **settings) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=BEST)
        return llm.chat([case.messages() for case in cases], params, False, **options)


def by_transformers(model: str, cases: list[Case], prompts: list[RequestOutput]) -> list:
    settings = Settings(model=model)
    reference = ReferenceModel(settings, ModelLoader(settings).prompt_parts[1], Cpu(), torch.float32)
    reference.load()
    images = ([Media(case.image, case.kind, "low")] if case.image else [] for case in cases)
    rows = map(reference.prompt_logprobs, zip(prompts, images, strict=True))
    return [own[case.start - 1 : -1].clone() for case, own in zip(cases, rows, strict=True)]


def distance(step: dict[int, float], exact: torch.Tensor) -> tuple[bool, float]:
    """Whether the best token is the same, and the KL divergence over the step's tokens, with the rest as one."""
    p, q = exact[list(step)].double().exp(), torch.tensor(list(step.values())).double().exp()
    p, q = (torch.cat((x, (1 - x.sum()).clamp(min=1e-6)[None])) for x in (p, q))
    return max(step, key=step.get) == int(exact.argmax()), float((p * (p / q).log()).sum())


def report(name: str, cases: list[Case], steps: list[list[dict]], expected: list) -> None:
    found: dict[str, list] = {"all": []}
    for case, own, exact in zip(cases, steps, expected, strict=True):
        pairs = [distance(*pair) for pair in zip(own, exact, strict=True)]
        found["all"] += pairs
        found.setdefault(case.kind, []).extend(pairs)
    means = {kind: torch.tensor(pairs).mean(0).tolist() for kind, pairs in found.items()}
    cells = (f"{same:.1%}, {kl:z.4f}" for same, kl in means.values())
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def best_tokens(cases: list[Case], results: list[RequestOutput]) -> list[list[dict]]:
    answers = (result.prompt_logprobs[case.start :] for case, result in zip(cases, results, strict=True))
    return [[{token: entry.logprob for token, entry in step.items()} for step in steps] for steps in answers]


def main(model: str = Settings.model, *modes: str) -> None:
    cases = answered_cases(model)
    prompts = predictions(model, cases)
    expected = by_transformers(model, cases, prompts)
    print(f"| Top-1 and KL | All {sum(map(len, expected)):,} tokens | Photos | Pages | Text |\n" + "|---" * 5 + "|")
    has_bfloat16 = "--compute-dtype bfloat16" in Cpu().faster_arithmetic()
    for mode in modes or [mode for mode in MODES if mode != "bfloat16" or has_bfloat16]:
        steps = best_tokens(cases, predictions(model, cases, **MODES[mode]) if MODES[mode] else prompts)
        report(mode, cases, steps, expected)


if __name__ == "__main__":
    main(*sys.argv[1:])
