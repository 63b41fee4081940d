"""Keeps a server under load while its worker is frozen and killed in turns. Run: python benchmarks/soak.py [SECONDS]

Each answer must be the one that a healthy server gave, or a clear error, and /ready must follow the worker's state.
"""

import itertools
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

CLIENTS, CALM_SECONDS, POLL_SECONDS = 8, 25, 0.25


def ask(client: httpx.Client, number: int) -> str:
    body = {
        "messages": [{"role": "user", "content": f"Tell story number {number}."}],
        "max_tokens": 32,
        "temperature": 0,
    }
    reply = client.post("/v1/chat/completions", json=body)
    return reply.json()["choices"][0]["message"]["content"] if reply.is_success else f"{reply.status_code} {reply.text}"


def seconds_until(client: httpx.Client, is_ready: bool) -> float:
    start = time.monotonic()
    while client.get("/ready").is_success != is_ready:
        assert client.get("/health").is_success and time.monotonic() - start < 300
        time.sleep(POLL_SECONDS)
    return time.monotonic() - start


def soak(client: httpx.Client, server: psutil.Process, seconds: float) -> None:
    expected, outcomes, end = [ask(client, n) for n in range(CLIENTS)], Counter[str](), time.monotonic() + seconds

    def keep_asking(number: int) -> list[str]:
        answers = (
            ask(client, number) for _ in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())
        )
        return ["the same answer" if answer == expected[number] else answer for answer in answers]

    with ThreadPoolExecutor(CLIENTS) as pool:
        asking = [pool.submit(keep_asking, number) for number in range(CLIENTS)]
        for fault in itertools.cycle((signal.SIGSTOP, signal.SIGKILL, signal.SIGKILL)):
            for _ in range(int(CALM_SECONDS / POLL_SECONDS)):
                outcomes[f"/ready {client.get('/ready').status_code} while the worker was well"] += 1
                time.sleep(POLL_SECONDS)
            if time.monotonic() > end:
                break
            (worker,) = server.children()
            worker.send_signal(fault)
            noticed = seconds_until(client, False)
            back = noticed + seconds_until(client, True)
            assert not worker.is_running()
            print(f"{fault.name}: not ready after {noticed:.1f} s, and ready again after {back:.1f} s", flush=True)
        outcomes.update(answer for done in asking for answer in done.result())
    print(*(f"{count:,} times: {outcome}" for outcome, count in outcomes.items()), sep="\n")


def main() -> None:
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "vlm", "serve", "smollm2-135m", "--enable-shm", "--port", "0", *sys.argv[2:]]
        server = subprocess.Popen(command, stderr=log)
        try:
            while not (found := re.search(r"Serving on (\S+)", Path(log.name).read_text())):
                assert server.poll() is None, Path(log.name).read_text()
                time.sleep(POLL_SECONDS)
            client = httpx.Client(base_url=found[1], timeout=300)
            soak(client, psutil.Process(server.pid), float(sys.argv[1]) if sys.argv[1:] else 600)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
