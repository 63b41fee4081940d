"""Times the engine on Qwen2.5-VL-7B's shape with random weights. Each part prints its rows of the table."""

import asyncio
import json
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from random import Random
from statistics import median

from benchmarks.feeding import write_photos
from benchmarks.gpu_report.card import IS_SIMULATED, busy_shares, busy_text, ceilings, floor, profile
from vlm.configs.settings import Settings
from vlm.core.requests import ChatPrompt, Media, Message
from vlm.core.text import pairs
from vlm.core.version import versions
from vlm.frontend.client import open_client
from vlm.runners.bench.contenders import InProcess
from vlm.runners.bench.servers import Server
from vlm.runners.bench.workloads import WORKLOADS, Workload, sample_texts

_MODEL = "Qwen/Qwen2.5-VL-7B-Instruct"
_PHOTO, _PHOTOS, _STREAMS, _TOKENS = ((56, 56), 4, 2, 2) if IS_SIMULATED else ((1024, 768), 512, 256, 64)
_LIMITS = {"max_seqs_per_batch": 2, "max_cache_size": 2**23, "max_model_len": 1024} if IS_SIMULATED else {}
_SETTINGS = {"devices": "cuda:0", "cpu_fallback": False, "max_model_len": 4096} | _LIMITS
_QUESTION = "Describe this photo."


def _row(case: str, measured: str, least: str, target: str, shares: list[float] | None = None) -> None:
    print(f"| {case} | {measured} | {least} | {target} | {busy_text(shares or [])} |")


def _command(name: str, scratch: Path, *words: object) -> list[str]:
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in _SETTINGS.items() if value is not False]
    return [
        sys.executable,
        "-m",
        "vlm",
        name,
        f"--model={scratch / 'model'}",
        "--no-cpu-fallback",
        *flags,
        *map(str, words),
    ]


def weights(scratch: Path) -> None:
    """Writes the model, and photos that all differ, so that no cache helps."""
    from vlm.models.fallback.random_weights import write_small_files, write_weights

    (folder := scratch / "model").mkdir()
    if IS_SIMULATED:
        from tests.support.tiny import make_qwen_vl

        make_qwen_vl(folder)
    else:
        write_small_files(Settings(model=_MODEL), folder, sample_texts())
        write_weights(Settings(model=_MODEL), folder, None)
    write_photos(scratch / "photos", _PHOTOS, _PHOTO)
    print(f"{'A tiny model' if IS_SIMULATED else _MODEL}, with random weights. {pairs(versions())}.")


def _started(scratch: Path, **settings: str) -> InProcess:
    ceilings(scratch)  # before the engine takes the card's memory
    given = Settings(model=str(scratch / "model"), **_SETTINGS, **settings)
    # In this process, where the profiler sees it. The parts that run a command use a worker.
    engine = InProcess(open_client(given, is_worker=True))
    engine.start()
    return engine


def _text(engine: InProcess, random: Random, tokens: int) -> list[float]:
    single = WORKLOADS["single"]
    return engine.answer(single.make(random), Workload(single.make, tokens, 1))[0].arrivals


def _one_stream(engine: InProcess, scratch: Path, case: str, target: str) -> None:
    random, tokens = Random(1), 4 * _TOKENS
    _text(engine, random, tokens)
    before = engine.work()
    with busy_shares() as shares:
        arrivals = _text(engine, random, tokens)
    least = floor(ceilings(scratch), *(now - then for now, then in zip(engine.work(), before, strict=True))) / tokens
    _row(case, f"{(arrivals[-1] - arrivals[0]) / (tokens - 1) * 1e3:.2f} ms", f"{least * 1e3:.2f} ms", target, shares)
    profile(case, lambda: _text(engine, random, _TOKENS), scratch)


def engine(scratch: Path) -> None:
    photos = (Media(path.read_bytes(), path.name) for path in sorted(scratch.glob("photos/*")))
    prompts = [ChatPrompt((Message("user", (photo, _QUESTION)),)) for photo in photos]
    with closing(_started(scratch)) as own:

        def first_token(prompt: ChatPrompt) -> float:
            (reply,) = own.answer([prompt], Workload(list, 1, 1))
            return reply.arrivals[0] - reply.sent

        _one_stream(own, scratch, "One stream, for each token", "5.6 ms")
        for _ in range(1 if IS_SIMULATED else 2):  # the second records the graphs
            first_token(prompts.pop())
        before, timed = own.work(), [prompts.pop() for _ in range(1 if IS_SIMULATED else 9)]
        seconds = median(map(first_token, timed))
        work = ((now - then) / len(timed) for now, then in zip(own.work(), before, strict=True))
        (scratch / "photo-floor").write_text(str(least := floor(ceilings(scratch), *work)))
        _row("The first token for a photo", f"{seconds * 1e3:.1f} ms", f"{least * 1e3:.1f} ms", "50 ms")
        profile("The first token for a photo", lambda: first_token(prompts.pop()), scratch)
        profile("Many photos at once", lambda: own.answer(prompts[:32], Workload(list, _TOKENS, 32)), scratch)


def int4(scratch: Path) -> None:
    with closing(_started(scratch, quantization="int4")) as own:
        _one_stream(own, scratch, "One stream with 4-bit weights, for each token", "2.8 ms")


def start(scratch: Path) -> None:
    """The engine part has warmed the file cache, Triton's, and that of the kernels' checks."""
    began, command = time.perf_counter(), _command("generate", scratch, "Hello", "--max-tokens=1", "--json")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        line, seconds = process.stdout.readline(), time.perf_counter() - began
    if process.returncode or json.loads(line)["error"]:
        sys.exit(process.returncode or 1)
    _row("From the command to the first token", f"{seconds:.1f} s", "", "12 s")


async def _stream(port: int, number: int, tokens: int) -> int:
    """Reads a stream without parsing its events, which would make this client the limit."""
    body = {"messages": [{"role": "user", "content": f"{number}: write a story."}], "temperature": 1, "top_p": 0.9}
    body |= {"max_tokens": tokens, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    writer.write(head % len(content := json.dumps(body).encode()) + content)
    reply = await reader.read()
    writer.close()
    if not (counts := re.findall(rb'"completion_tokens": ?(\d+)', reply)):
        raise ValueError(f"The server answered {reply[-200:]!r}")
    return int(counts[-1])


def server(scratch: Path) -> None:
    async def streams(tokens: int) -> int:
        return sum(await asyncio.gather(*(_stream(port, number, tokens) for number in range(_STREAMS))))

    with closing(Server(shlex.join(_command("serve", scratch)) + " --port {port}")) as own:
        own.start()
        port = int(own.url.rpartition(":")[2])
        asyncio.run(streams(2))
        with busy_shares() as shares:
            began = time.perf_counter()
            rate = asyncio.run(streams(4 * _TOKENS)) / (time.perf_counter() - began)
    _row(f"{_STREAMS} streams with top-p, over HTTP", f"{rate:,.0f} tokens/s", "", "20,000 tokens/s", shares)


def folder(scratch: Path, *more: str, target: int = 24) -> None:
    """Counts from the line that says the model is loaded, to the last row."""
    flags = (f"--input={scratch / 'photos'}", f"--max-tokens={_TOKENS}", "--ignore-eos", "--no-loop-guard", *more)
    command = _command("generate", scratch, _QUESTION, *flags)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        for line in process.stdout:
            print(line, end="", file=sys.stderr)
            if " route" in line:
                break
        with busy_shares() as shares:
            began = time.perf_counter()
            arrivals = [time.perf_counter() for line in process.stdout if line.startswith("{")]
    if process.returncode or len(arrivals) != _PHOTOS:
        sys.exit(f"The job ended with exit {process.returncode}, after {len(arrivals)} rows.")
    known = scratch / "photo-floor"
    least = f"{1 / float(known.read_text()):,.0f} a second, for the prompts alone" if known.exists() else ""
    case, rate = (
        f"{_PHOTOS} photos from a folder, {_TOKENS} tokens each{' in FP8' * bool(more)}",
        _PHOTOS / (arrivals[-1] - began),
    )
    _row(case, f"{rate:.1f} a second", "" if more else least, f"{target} a second", shares)


def fp8(scratch: Path) -> None:
    folder(scratch, "--quantization=fp8", target=32)


_PARTS: dict[str, Callable[[Path], None]] = {f.__name__: f for f in (weights, engine, int4, start, server, folder, fp8)}

if __name__ == "__main__":
    _PARTS[sys.argv[1]](Path(sys.argv[2]))
