"""Times the workloads on our engine, then the very same requests on plain transformers."""

import logging
import resource
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import median, median_low
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, VlmError, suggestion
from vlm.core.outputs import RequestOutput
from vlm.core.requests import ChatPrompt, Request
from vlm.core.sampling import SamplingParams
from vlm.runners.bench.workloads import WARM_UP, WORKLOADS, Workload
from vlm.runners.client import EngineClient, open_client
from vlm.runners.generate.drive import run_all

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Run:
    prompts: list[ChatPrompt]
    results: list[RequestOutput]
    seconds: float


def measure(settings: Settings, names: Sequence[str], runs: int, beside_transformers: bool) -> dict[str, Any]:
    for name in names:
        if name not in WORKLOADS:
            raise InputError(
                f"Unknown workload '{name}'{suggestion(name, WORKLOADS)} There are {', '.join(WORKLOADS)}."
            )
    settings = replace(settings, sampling={})  # the workloads are greedy, whatever the config says
    client, random = open_client(settings), Random(settings.seed)
    chosen = list(dict.fromkeys(names)) or [
        n for n, w in WORKLOADS.items() if client.facts().image_marker or not w.needs_images
    ]
    for name in chosen:
        client.check(Request("", WORKLOADS[name].make(random)[-1]))
    client.start()
    _run_ours(client, WARM_UP, random)
    ours = {}
    for name in chosen:
        logger.info("Running %s.", name)
        ours[name] = [_run_ours(client, WORKLOADS[name], random) for _ in range(runs)]
    # Taken before transformers' copy of the model is loaded.
    peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    client.close()
    rows = [_summary(name, done) for name, done in ours.items()]
    if beside_transformers:
        _add_transformers(rows, ours, settings, random)
    return {"engine": client.describe(), "runs": runs, "peak_memory_bytes": peak_memory, "workloads": rows}


def _run_ours(client: EngineClient, workload: Workload, random: Random) -> _Run:
    prompts = workload.make(random)
    params = SamplingParams(temperature=0, max_tokens=workload.new_tokens, ignore_eos=True)
    requests = [Request(str(index), prompt, params) for index, prompt in enumerate(prompts)]
    start = time.perf_counter()
    results = run_all(client, requests, at_once=workload.at_once)
    seconds = time.perf_counter() - start
    for result in results:
        if result.error or result.usage.completion_tokens < workload.new_tokens:
            raise result.error or InputError("The context is too short for this workload.")
    return _Run(prompts, results, seconds)


def _summary(name: str, runs: Sequence[_Run]) -> dict[str, Any]:
    def total(field: str) -> int:
        return median_low(sum(int(getattr(result.usage, field)) for result in run.results) for run in runs)

    return {
        "name": name,
        "requests": len(runs[0].results),
        "prompt_tokens": total("prompt_tokens"),
        "cached_tokens": total("cached_tokens"),
        "new_tokens": total("completion_tokens"),
        "seconds": median(run.seconds for run in runs),
    }


def _add_transformers(
    rows: list[dict[str, Any]], ours: dict[str, list[_Run]], settings: Settings, random: Random
) -> None:
    from vlm.devices.select import select_device
    from vlm.devices.spec import parse_device
    from vlm.models.plain import PlainModel

    device = select_device(parse_device(settings.devices), settings.cpu_fallback)
    plain = PlainModel(settings.for_device(device.kind), device)
    plain.generate(WARM_UP.make(random), WARM_UP.new_tokens)
    for row in rows:
        logger.info("Running %s on transformers.", row["name"])
        workload, times, same = WORKLOADS[row["name"]], [], []
        for run in ours[row["name"]]:
            start = time.perf_counter()
            batches = (run.prompts[i : i + workload.at_once] for i in range(0, len(run.prompts), workload.at_once))
            answers = [answer for batch in batches for answer in plain.generate(batch, workload.new_tokens)]
            times.append(time.perf_counter() - start)
            for (prompt_ids, answer_ids), result in zip(answers, run.results, strict=True):
                if prompt_ids != result.prompt_token_ids:
                    raise VlmError(
                        f"transformers tokenised a prompt of {row['name']} differently, so the work differs."
                    )
                same.append(answer_ids == result.outputs[0].token_ids)
        seconds = median(times)
        row["transformers"] = {
            "seconds": seconds,
            "speedup": seconds / row["seconds"],
            "answers": len(same),
            "same_answers": sum(same),
        }
