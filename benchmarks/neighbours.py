"""What one heavy request does to a server and its other clients. Run: python benchmarks/neighbours.py"""

import base64
import json
import re
import runpy
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

CHAT, LEAST_SECONDS = "/v1/chat/completions", 3
PDF = runpy.run_path(str(Path(__file__).parents[1] / "examples/make_report_pdf.py"))


def asking(content: object = "Hello", **fields: object) -> dict:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 32} | fields


def document(pages: int) -> dict:
    return {"type": "file", "file": {"file_data": base64.b64encode(PDF["pdf"](PDF["PAGES"][:1] * pages)).decode()}}


def words(count: int) -> list[str]:
    return [f"word{number}" for number in range(count)]


def cases() -> dict[str, list[dict]]:
    scored = {"logprobs": True, "top_logprobs": 20, "temperature": 1, "ignore_eos": True}
    biases = dict.fromkeys(map(str, range(1000, 3048)), -1)
    return {
        "Two prompts of 2 MB": [asking("ab c " * 400_000)] * 2,
        "`n` 128 with 20 log-probabilities": [asking(n=128, max_tokens=None, **scored)],
        "`n` 4 with the same, 256 tokens each": [asking(n=4, max_tokens=256, **scored)],
        "500 PDFs": [asking([document(1)] * 500)],
        "A PDF of 2,000 pages": [asking([document(2000)])],
        "A PDF of 60 pages, hanging up after 0.5 s": [asking([document(60)], timeout=0.5)],
        "100,000 choices": [asking(guided_choice=words(100_000))],
        "2,048 choices that are all alike, for 10 s": [asking(guided_choice=words(2048), timeout=10)],
        "100,000 stop strings and bad words": [asking(stop=words(100_000), bad_words=words(100_000))],
        "2,048 of each, and of biases": [
            asking(stop=words(2048), bad_words=words(2048), logit_bias=biases, max_tokens=200, ignore_eos=True)
        ],
    }


def keep_streaming(client: httpx.Client, arrivals: list[float]) -> None:
    body = asking("Tell a story.", stream=True, max_tokens=400, ignore_eos=True, temperature=1)
    with suppress(httpx.HTTPError, RuntimeError):
        while True:
            with client.stream("POST", CHAT, json=body) as response:
                arrivals += (time.monotonic() for line in response.iter_lines() if line)


def measure(client: httpx.Client, server: psutil.Process, bodies: list[dict], arrivals: list[float]) -> tuple:
    """Returns the statuses, the memory gained, the slowest /health and the stream's tokens a second."""

    def send(content: bytes, timeout: float) -> str:
        try:
            return str(client.post(CHAT, content=content, timeout=timeout).status_code)
        except httpx.TimeoutException:
            return "none"

    encoded = [(json.dumps(body).encode(), body.get("timeout", 600)) for body in bodies]
    before = peak = server.memory_info().rss
    start, slowest = time.monotonic(), 0.0
    with ThreadPoolExecutor() as pool:
        sent = [pool.submit(send, *one) for one in encoded]
        while time.monotonic() < start + LEAST_SECONDS or not all(one.done() for one in sent):
            asked = time.monotonic()
            client.get("/health").raise_for_status()
            slowest, peak = max(slowest, time.monotonic() - asked), max(peak, server.memory_info().rss)
            time.sleep(0.05)
    pace = sum(arrival > start for arrival in list(arrivals)) / (time.monotonic() - start)
    return {one.result() for one in sent}, peak - before, slowest, pace


def main() -> None:
    with tempfile.NamedTemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", "vlm", "serve", "--port", "0"], stderr=log)
        try:
            while not (found := re.search(r"Serving on (\S+)", Path(log.name).read_text())):
                time.sleep(0.2)
            client, server, arrivals = httpx.Client(base_url=found[1], timeout=600), psutil.Process(process.pid), []
            threading.Thread(target=keep_streaming, args=(client, arrivals), daemon=True).start()
            print("| Request | Status | More memory | Slowest `/health` | The other stream's pace |")
            print("|---" * 5 + "|")
            for name, bodies in cases().items():
                usual = measure(client, server, [], arrivals)[-1]
                statuses, memory, slowest, pace = measure(client, server, bodies, arrivals)
                print(
                    f"| {name} | {', '.join(statuses)} | {memory / 1e6:.0f} MB | {slowest:.2f} s | {pace / usual:.0%} |"
                )
        finally:
            process.kill()


if __name__ == "__main__":
    main()
