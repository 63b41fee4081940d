"""The host's share of `vlm serve` on CUDA's code path: 256 streams over real sockets, with a card that takes no time.

Run: python benchmarks/host_step.py [PYTHON...]. Each PYTHON has another install of vlm, to measure in the same run.
It prints the processor time of a decode step of all the streams, on the engine's thread and in its whole process, and
the tokens a second that clients get.
"""

import json
import os
import re
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import transformers

ROOT = Path(__file__).resolve().parents[1]
STREAMS, TOKENS, ROUNDS = 256, 768, 5
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a mask's cost depends on the vocabulary, so it is a real one
FIELDS = {"name": {"type": "string"}, "description": {"type": "string"}, "price": {"type": "number"}}
SCHEMA = {"type": "array", "items": {"type": "object", "properties": FIELDS, "required": list(FIELDS)}}
RECORD = {
    "name": "Blue kettle",
    "description": "It boils a litre of water in about three minutes, and quietly.",
    "price": 24.5,
}
SAMPLED = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.05, "presence_penalty": 0.5}
LOADS = {
    "Greedy": lambda _: {"temperature": 0},
    "Penalties and top-p": lambda _: SAMPLED,
    "The same, a quarter under a schema": lambda number: SAMPLED | ({} if number % 4 else {"guided_json": SCHEMA}),
}


def write_model(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=4096, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "script.json").write_text(json.dumps(tokenizer.encode(json.dumps([RECORD] * 100))))


def stream_all(port: int, load, tokens: int) -> float:
    """Returns the tokens a second. It parses no events until the end, which would make this client the limit."""
    selector, replies, start = selectors.DefaultSelector(), [], time.perf_counter()
    for number in range(STREAMS):
        body = {"messages": [{"role": "user", "content": f"{number}: list some kettles."}], "max_tokens": tokens}
        content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}} | load(number)).encode()
        head = (
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        )
        (line := socket.create_connection(("127.0.0.1", port))).sendall(head % len(content) + content)
        replies.append(selector.register(line, selectors.EVENT_READ, []).data)
    while selector.get_map():
        for key, _ in selector.select():
            key.data.append(key.fileobj.recv(2**20))
            if not key.data[-1]:
                selector.unregister(key.fileobj).fileobj.close()
    seconds = time.perf_counter() - start
    for reply in map(b"".join, replies):  # a token has a chunk of its own, unless its text is held back
        assert b'"completion_tokens":%d,' % tokens in reply and reply.count(b"data: {") > 0.9 * tokens, reply[-300:]
    return STREAMS * tokens / seconds


@contextmanager
def serving(python: str, model: Path) -> Iterator[tuple[int, Path]]:
    """Yields the server's port, and the file in which it notes its steps."""
    script = "import benchmarks.stub_card; from vlm.cli.main import main; main()"
    flags = ["--devices", "cuda", "--dtype", "float32", "--port", "0", "--max-cache-size", "128MiB"]
    with TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as errors:
        steps = Path(scratch, "steps.jsonl")
        files = {"STUB_CARD_SCRIPT": str(model / "script.json"), "STUB_CARD_STEPS": str(steps)}
        variables = os.environ | files | {"PYTHONPATH": str(ROOT)}
        server = subprocess.Popen([python, "-P", "-c", script, "serve", model, *flags], env=variables, stderr=errors)
        try:
            while not (found := re.search(r"Serving on \S+:(\d+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield int(found[1]), steps
        finally:
            server.kill()
            server.wait()


def measure(servers: dict[str, tuple[int, Path]], name: str) -> None:
    """The servers take turns, since a shared machine's speed drifts."""
    for port, steps in servers.values():
        stream_all(port, LOADS[name], 32)
        steps.write_text("")
    rounds = [[stream_all(port, LOADS[name], TOKENS) for port, _ in servers.values()] for _ in range(ROUNDS)]
    for (python, (_, steps)), rates in zip(servers.items(), zip(*rounds, strict=True), strict=True):
        noted = map(json.loads, steps.read_text().splitlines())
        thread, process = zip(*(times for sequences, *times in noted if sequences == STREAMS), strict=True)
        times = " | ".join(f"{mean(seconds) * 1e3:.2f} ms" for seconds in (thread, process))
        label = name if python == sys.executable else f"{name}, {python}"
        print(f"| {label} | {times} | {len(thread):,} | {median(rates):,.0f} |", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as folder, ExitStack() as stack:
        write_model(Path(folder))
        started = {
            python: stack.enter_context(serving(python, Path(folder))) for python in (sys.executable, *sys.argv[1:])
        }
        print("| Load | Engine's thread | Its process | Full steps | Tokens a second |\n|---|---|---|---|---|")
        for load in LOADS:
            measure(started, load)
