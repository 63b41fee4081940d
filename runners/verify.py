"""Compares this model on these devices with plain transformers in float32 on the CPU."""

import logging
from statistics import median
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, VlmError
from vlm.core.events import ModelFacts
from vlm.core.outputs import RequestOutput
from vlm.core.requests import ChatPrompt, Media, Message, Prompt, RawPrompt, Request
from vlm.core.sampling import SamplingParams
from vlm.core.version import versions
from vlm.frontend.client import EngineClient, open_client
from vlm.inputs.samples import SAMPLE_PHOTOS
from vlm.runners.generate.drive import run_all

logger = logging.getLogger(__name__)

# The largest gap that rounding alone should cause. A wrong mask or position causes several times as much.
TOLERANCES = {"float32": 0.01, "float16": 0.25, "bfloat16": 1.5, "int8": 1.5, "w8a8": 1.5, "fp8": 3.0, "int4": 8.0}
_NEW_TOKENS, _COMPARED = 24, 5
_LOGBOOK = " ".join(f"On day {day} the ship sailed {day * 37 % 90 + 10} miles." for day in range(1, 100))
_INPUTS = {
    "text": ((), "Name three rivers, and say where they flow."),
    "long text": ((), f"{_LOGBOOK} What is this text about?"),  # past 1,024 keys
    "one image": (("cat",), "Describe this photo."),
    "two images": (("coffee", "rocket"), "What do these two photos show?"),
}


def _prompt(photos: tuple[str, ...], text: str, facts: ModelFacts) -> Prompt:
    images = tuple(Media(SAMPLE_PHOTOS[name], name, "low") for name in photos)
    if facts.has_chat_template:
        return ChatPrompt((Message("user", (*images, text)),))
    return RawPrompt((facts.image_marker or "") * len(images) + text, images)


def _requests(client: EngineClient) -> tuple[list[Request], dict[str, str]]:
    """Those that this model can take, and why the others are left out."""
    params = SamplingParams(
        temperature=0, repetition_penalty=1, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=_COMPARED
    )
    requests, skipped = [], {}
    for name, (photos, text) in _INPUTS.items():
        request = Request(name, _prompt(photos, text, client.facts()), params)
        try:
            client.check(request)
            requests.append(request)
        except InputError as error:
            skipped[name] = str(error)
    if not requests:
        raise InputError(f"This model takes none of the bundled inputs. {skipped['text']}")
    return requests, skipped


def _compare(result: RequestOutput, expected: Any) -> dict[str, Any]:
    (output,) = result.outputs
    steps = list(zip(output.logprobs or (), expected, strict=True))
    gaps = [max(abs(entry.logprob - float(theirs[i])) for i, entry in ours.items()) for ours, theirs in steps]
    return {
        "name": result.request_id,
        "prompt_tokens": len(result.prompt_token_ids),
        "steps": len(steps),
        "agreeing": sum(
            ours == theirs for ours, theirs in zip(output.token_ids, expected.argmax(-1).tolist(), strict=True)
        ),
        "largest_gap": max(gaps),
        "median_gap": median(gaps),
    }


def verify(settings: Settings, tolerance: float | None, is_worker: bool = False) -> dict[str, Any]:
    """Compares our engine with transformers. Both score our answer, so one early difference does not hide the rest."""
    client = open_client(settings, is_worker=is_worker)
    from vlm.devices.cpu.device import Cpu
    from vlm.models.fallback.reference import ReferenceModel
    from vlm.models.loader import ModelLoader

    plain = ReferenceModel(settings, ModelLoader(settings).prompt_parts[1], Cpu())
    requests, skipped = _requests(client)
    client.start()
    try:
        results, engines = run_all(client, requests), client.engines()
    finally:
        client.close()
    for result in results:
        if result.error:
            raise VlmError(f"The input '{result.request_id}' failed: {result.error}")
    logger.info("Running plain transformers in float32 on the CPU.")
    plain.load()
    rows = [_compare(r, plain.logprobs((r, q.prompt.media))) for r, q in zip(results, requests, strict=True)]
    tolerance = max(TOLERANCES[engine.precision] for engine in engines) if tolerance is None else tolerance
    return {
        "passed": all(row["largest_gap"] <= tolerance for row in rows),
        "top1_agreement": sum(row["agreeing"] for row in rows) / sum(row["steps"] for row in rows),
        "largest_gap": max(row["largest_gap"] for row in rows),
        "tolerance": tolerance,
        "inputs": rows,
        "skipped": skipped,
        "engine": client.describe(),
        "devices": [{"name": engine.hardware, "operations": engine.operations} for engine in engines],
        "versions": versions(),
    }
