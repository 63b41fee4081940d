"""What int8 and int4 cost and save on a model: memory, decode speed, and distance from float32.

python benchmarks/quantisation.py [MODEL]
"""

import json
import subprocess
import sys

import torch

from vlm import LLM, SamplingParams
from vlm.configs.settings import Settings
from vlm.core.requests import Media
from vlm.devices.cpu.device import Cpu
from vlm.inputs.samples import SAMPLE_PHOTOS
from vlm.models.fallback.reference import ReferenceModel
from vlm.models.loader import ModelLoader

NEW_TOKENS, BEST = 64, 200
ABOUT_PHOTOS = ("Describe this photo in detail.", "What colours do you see, and where?")
TEXTS = ("Write a story about a lighthouse.", "Explain why the sky is blue.", "List five fruits and describe each.")
CASES = [(photo, text) for photo in SAMPLE_PHOTOS.values() for text in ABOUT_PHOTOS] + [(None, text) for text in TEXTS]


def distance(model: str, quantization: str | None, reference: ReferenceModel) -> tuple[float, float, int]:
    """float32 scores the quantised model's own greedy answer. KL is over its best tokens, with the rest as one."""
    contents = [[{"type": "image", "image": photo}] * bool(photo) + [text] for photo, text in CASES]
    with LLM(model, devices="cpu", quantization=quantization) as llm:
        params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=BEST)
        results = llm.chat([[{"role": "user", "content": parts}] for parts in contents], params, False, detail="low")
    agreeing, divergences = 0, []
    for result, (photo, _) in zip(results, CASES, strict=True):
        expected = reference.logprobs((result, [Media(photo, "a photo", "low")] if photo else [])).double()
        agreeing += int((expected.argmax(-1) == torch.tensor(result.outputs[0].token_ids)).sum())
        for step, exact in zip(result.outputs[0].logprobs, expected, strict=True):
            p, q = exact[list(step)].exp(), torch.tensor([entry.logprob for entry in step.values()]).double().exp()
            p, q = (torch.cat((x, (1 - x.sum()).clamp(min=1e-6)[None])) for x in (p, q))
            divergences.append(float((p * (p / q).log()).sum()))
    return agreeing / len(divergences), sum(divergences) / len(divergences), len(divergences)


def main(model: str = Settings.model) -> None:
    reports = {}
    for quantization in (None, "int8", "int4"):
        command = [
            sys.executable,
            "-m",
            "vlm",
            "bench",
            "-m",
            model,
            "-d",
            "cpu",
            "-w",
            "single",
            "--runs",
            "5",
            "--json",
            "-q",
        ]
        reports[quantization] = json.loads(
            subprocess.check_output([*command, "--quantization", quantization] if quantization else command)
        )
    settings = Settings(model=model)
    reference = ReferenceModel(settings, ModelLoader(settings).processor(), Cpu())
    reference.load()
    for quantization, report in reports.items():
        (single,), (agreement, divergence, steps) = report["workloads"], distance(model, quantization, reference)
        speed, memory = single["new_tokens"] / single["seconds"], report["peak_memory_bytes"] / 1e6
        print(f"{quantization or 'unchanged'}: peak {memory:.0f} MB, {speed:.0f} tokens/s, ", end="")
        print(f"top-1 agreement {agreement:.1%} of {steps}, mean KL {divergence:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
