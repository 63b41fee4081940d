"""Times the workloads on our engine, then the very same requests on plain transformers."""

import logging
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from statistics import median, median_low
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from vlm.configs.settings import Settings
from vlm.core.errors import InputError, suggestion
from vlm.core.outputs import RequestOutput
from vlm.core.requests import ChatPrompt, Image, Request
from vlm.core.sampling import SamplingParams
from vlm.runners.bench.workloads import USUAL, WARM_UP, WORKLOADS, Workload, sample_texts
from vlm.runners.client import EngineClient, open_client
from vlm.runners.generate.drive import run_all

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Run:
    prompts: list[ChatPrompt]
    results: list[RequestOutput]
    seconds: float

    @property
    def cases(self) -> list[tuple[RequestOutput, tuple[Image, ...]]]:
        return [(result, prompt.images) for result, prompt in zip(self.results, self.prompts, strict=True)]


@contextmanager
def with_random_weights(settings: Settings, most_layers: int | None) -> Iterator[Settings]:
    """On disk, so that workers and transformers load the same weights in their usual way."""
    from vlm.devices.npu.device import import_torch_npu

    import_torch_npu()
    from vlm.models.random_weights import write_small_files, write_weights

    with TemporaryDirectory(prefix="vlm-") as parent:
        folder = Path(parent, f"random-{Path(settings.model).name}")
        folder.mkdir()
        logger.info("Writing random weights to %s.", folder)
        write_small_files(settings, folder, sample_texts())
        write_weights(settings, folder, most_layers)
        yield replace(settings, model=str(folder), revision=None)


def measure(settings: Settings, names: Sequence[str], runs: int, beside_transformers: bool) -> dict[str, Any]:
    for name in names:
        if name not in WORKLOADS:
            raise InputError(
                f"Unknown workload '{name}'{suggestion(name, WORKLOADS)} There are {', '.join(WORKLOADS)}."
            )
    settings = replace(settings, sampling={})  # the workloads are greedy, whatever the config says
    client, random = open_client(settings), Random(settings.seed)
    chosen = list(dict.fromkeys(names)) or [
        name for name in USUAL if client.facts().image_marker is not None or not WORKLOADS[name].needs_images
    ]
    for name in chosen:
        client.check(Request("", WORKLOADS[name].make(random)[-1]))
    client.start()
    warm_up = _run_ours(client, WARM_UP, random)
    ours = {}
    for name in chosen:
        logger.info("Running %s.", name)
        ours[name] = [_run_ours(client, WORKLOADS[name], random) for _ in range(runs)]
    # Taken before transformers' copy of the model is loaded.
    peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak_memory += sum(worker.memory_info().rss for worker in psutil.Process().children())
    client.close()
    rows = [_summary(name, done) for name, done in ours.items()]
    if beside_transformers:
        _add_transformers(rows, ours, settings, warm_up)
    return {"engine": client.describe(), "runs": runs, "peak_memory_bytes": peak_memory, "workloads": rows}


def _run_ours(client: EngineClient, workload: Workload, random: Random) -> _Run:
    prompts = workload.make(random)
    params = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=workload.new_tokens, ignore_eos=True)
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
    rows: list[dict[str, Any]], ours: dict[str, list[_Run]], settings: Settings, warm_up: _Run
) -> None:
    from vlm.devices.select import select_devices
    from vlm.models.reference import ReferenceModel

    device = select_devices(settings).devices[0]
    settings = settings.for_device(device.kind)
    plain = ReferenceModel(settings, device, device.kernels(settings, "bfloat16").dtype)  # float32 on the CPU
    plain.load()
    plain.generate(warm_up.cases, WARM_UP.new_tokens)
    for row in rows:
        logger.info("Running %s on transformers.", row["name"])
        workload, times, same = WORKLOADS[row["name"]], [], []
        for run in ours[row["name"]]:
            start = time.perf_counter()
            batches = (run.cases[i : i + workload.at_once] for i in range(0, len(run.cases), workload.at_once))
            answers = [answer for batch in batches for answer in plain.generate(batch, workload.new_tokens)]
            times.append(time.perf_counter() - start)
            same += [ids == result.outputs[0].token_ids for ids, result in zip(answers, run.results, strict=True)]
        seconds = median(times)
        row["transformers"] = {
            "seconds": seconds,
            "speedup": seconds / row["seconds"],
            "answers": len(same),
            "same_answers": sum(same),
        }
