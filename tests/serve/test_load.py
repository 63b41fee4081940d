"""A crowd, a long run, and generated requests."""

import json
import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.helpers import noise, run_process, wait_until
from tests.support.server import CHAT, asking, image_part, refusal, serving

MALFORMED = [
    ({"temperature": -1}, "temperature"),
    ({"messages": [asking(image_part("data:image/png;base64,AAAA"))]}, "messages"),
    ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0]"),
    ({"max_tokens": "many"}, "max_tokens"),
]


def open_request(server, **body):
    """Closing the socket hangs up."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: vlm\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


def test_two_hundred_at_once_with_malformed_requests_and_hang_ups(rigged):
    rigged.wait_until_idle()
    aborted_before = rigged.metric("request_success_total", finished_reason="abort")
    generated_before = rigged.metric("generation_tokens_total")

    def endless(number, text):
        messages = [asking(f"SLOW HOLD {number} {text}")]
        return open_request(rigged, messages=messages, ignore_eos=True, max_tokens=900, stream=number % 2 == 0)

    def send(number):
        if number % 9 == 0:
            fields, param = MALFORMED[number // 9 % len(MALFORMED)]
            assert refusal(rigged.post(CHAT, **{"messages": [asking("Hi")]} | fields))["param"] == param
            return None
        answer = rigged.chat(noise(number % 8), "Go", max_tokens=6, stream=number % 2 == 0)
        if number % 2:
            return answer.choices[0].message.content
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)

    decoding = [endless(number, "") for number in range(4)]
    wait_until(lambda: rigged.metric("generation_tokens_total") >= generated_before + 12)
    prefilling = [endless(number, "x" * 800) for number in range(4, 8)]
    queued = [endless(number, "") for number in range(8, 20)]
    wait_until(lambda: rigged.metric("num_requests_running") + rigged.metric("num_requests_waiting") == 20)
    with ThreadPoolExecutor(180) as pool:
        for connection in prefilling:
            connection.close()
        answers = pool.map(send, range(180))
        wait_until(lambda: rigged.metric("num_requests_waiting") > 50)
        for connection in random.Random(0).sample(decoding + queued, 16):
            connection.close()
        answers = list(answers)
    rigged.wait_until_idle()
    assert rigged.metric("request_success_total", finished_reason="abort") == aborted_before + 20
    alone = [rigged.chat(noise(seed), "Go", max_tokens=6).choices[0].message.content for seed in range(8)]
    assert answers == [None if number % 9 == 0 else alone[number % 8] for number in range(180)]
    assert "Traceback" not in rigged.log


@pytest.mark.full
def test_memory_is_flat_over_a_thousand_images(tiny_qwen):
    """Each image is 108 KB as a file and 169 KB as patches, so keeping either would show."""
    with serving(tiny_qwen, "--encoder-cache-size", "1MiB", "--max-cache-size", "2MiB") as server:
        process = psutil.Process(server.process.pid)

        def memory_after(seeds):
            with ThreadPoolExecutor(8) as pool:
                list(
                    pool.map(
                        lambda seed: server.ask(CHAT, messages=[asking(noise(seed, 190, 190))], max_tokens=1), seeds
                    )
                )
            return process.memory_info().rss

        # By then the bounded caches are full. The allocator alone moves the figure by 17 MB, and a leak would add 75.
        settled = memory_after(range(300))
        assert memory_after(range(300, 1000)) - settled < 35 * 1024**2


@pytest.mark.full
def test_generated_requests_find_no_server_error(tiny_qwen, tmp_path):
    # Naming a host that nothing has keeps generated URLs from being fetched, or even looked up.
    with serving(tiny_qwen, "--max-model-len", 64, "--allowed-media-domains", "nowhere.invalid") as server:
        options = "--checks not_a_server_error --seed 1 --max-examples 25 --generation-database none --no-color"
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        done = run_process(*command, *options.split(), "--suppress-health-check", "all", cwd=tmp_path)
        assert done.returncode == 0, done.stdout[-5000:]
        assert f"POST {CHAT} 400" in server.log
        assert "Traceback" not in server.log
