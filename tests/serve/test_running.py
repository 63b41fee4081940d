"""Probes, hangs, shutting down, full disks, keys and adapters, on real servers."""

import json
import os
import re
import resource
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.serve.test_batches import ended, line, start
from tests.support.adapters import make_adapter
from tests.support.helpers import RIGGED_VLM, wait_until
from tests.support.server import CHAT, asking, refusal, serving
from vlm import LLM, SamplingParams

QUICK = {"messages": [asking("Hi")], "max_tokens": 8, "ignore_eos": True}


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def test_probes_while_the_model_loads_and_sigterm_meanwhile(tiny_text, tmp_path):
    command = [*RIGGED_VLM, "serve", tiny_text, "--uds", path := f"/tmp/vlm-test-{os.getpid()}.sock"]
    process = subprocess.Popen(command, env=os.environ | {"LOAD_WAITS_FOR": str(tmp_path / "never")})
    client = httpx.Client(transport=httpx.HTTPTransport(uds=path), base_url="http://vlm", timeout=60)

    def health():
        with suppress(httpx.ConnectError):
            return client.get("/health").status_code

    try:
        assert wait_until(health) == 200
        assert "loading" in refusal(client.get("/ready"), 503)["message"]
        process.terminate()
        assert process.wait(30) == 143
    finally:
        process.kill()


def test_a_hang_is_restarted_and_slow_work_is_not(tiny_text, tmp_path):
    with serving(tiny_text, "--stall-timeout", 2, rigged=True) as server, ThreadPoolExecutor() as pool:
        assert server.post(CHAT, messages=[asking("BUSY[[3]]")], max_tokens=1).is_success
        assert (server.metric("engine_restarts_total"), server.http.get("/ready").status_code) == (0, 200)
        answer = pool.submit(server.chat, f"HANG[[{tmp_path}/once]] SAY[[Here]]")
        wait_until(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.get("/health").is_success
        assert answer.result().choices[0].message.content == "Here"
        assert (server.metric("engine_restarts_total"), server.http.get("/ready").status_code) == (1, 200)


def test_a_frozen_worker_is_replaced(tiny_text):
    with serving(tiny_text, "--enable-shm", "--stall-timeout", 3) as server:
        expected = text_of(server.post(CHAT, **QUICK))
        (worker,) = psutil.Process(server.process.pid).children()
        worker.send_signal(signal.SIGSTOP)
        wait_until(lambda: server.http.get("/ready").status_code == 503)
        assert text_of(server.post(CHAT, **QUICK)) == expected
        assert ("has not answered" in server.log, worker.is_running()) == (True, False)


def test_sigterm_has_a_deadline(tiny_text):
    with serving(tiny_text, "--shutdown-timeout", 1, rigged=True) as server, ThreadPoolExecutor() as pool:
        stalled = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
        stalled.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 5000\r\n\r\n{")
        held = pool.submit(server.post, CHAT, **QUICK | {"messages": [asking("HOLD")]})
        wait_until(lambda: server.metric("num_requests_running"))
        server.process.terminate()
        assert "shutting down" in refusal(held.result(), 503)["message"]
        assert (stalled.recv(12), server.process.wait(30)) == (b"HTTP/1.1 503", 143)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it limits another process's files")
def test_a_batch_goes_on_once_the_disk_has_room(tiny_text):
    with serving(tiny_text) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (150_000, resource.RLIM_INFINITY))
        batch = start(server, [line(str(number), "Hi") for number in range(100)])
        errors = wait_until(lambda: server.openai.batches.retrieve(batch.id).errors)
        assert "A write has failed" in errors.data[0].message
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        batch = ended(server, batch)
        assert (batch.status, batch.request_counts.completed, batch.errors) == ("completed", 100, None)


def test_named_keys_their_limits_the_log_and_statuses(tiny_text, tmp_path):
    keys = "Ops: secret-0\nci: {key: secret-1, requests_per_minute: 1}\napp: {key: secret-2, tokens_per_minute: 2}\n"
    (tmp_path / "keys.yaml").write_text(keys)
    with serving(tiny_text, "--api-key-file", tmp_path / "keys.yaml", "--log-format", "json") as server:

        def ask(key):
            return server.http.post(CHAT, json=QUICK, headers={"Authorization": f"Bearer secret-{key}"})

        assert [ask(key).status_code for key in (0, 0, 1, 1, 2, 2, 3)] == [200, 200, 200, 429, 200, 429, 401]
        assert int(ask(1).headers["Retry-After"]) > 0
        assert server.http.get("/ready").is_success
        metrics = server.http.get("/metrics", headers={"x-api-key": "secret-0"}).text
        assert f'http_requests_total{{code="200",handler="{CHAT}",method="POST",status="2xx"}} 4' in metrics
        assert re.search(r'http_requests_total\{code="429".* 3', metrics)
        lines = [line for line in map(json.loads, server.log.splitlines()) if "path" in line]
        assert [line["key"] for line in lines] == ["Ops", "Ops", "ci", "ci", "app", "app", None, "ci"]
        assert (lines[0]["model"], lines[0]["new"], lines[0]["time"][-1]) == (str(tiny_text), 8, "Z")
        assert "secret" not in server.log


@pytest.mark.parametrize("keys", ["a: 123secret\nb: 123secret", "a: {key: secret, rpm: 1}", "a: [secret]", "a:", ""])
def test_a_bad_file_of_keys_never_opens_the_server(cli, tmp_path, keys):
    (tmp_path / "keys.yaml").write_text(keys)
    done = cli("serve", "--port", 0, "--api-key-file", tmp_path / "keys.yaml")
    assert (done.code, "keys.yaml" in done.err, "secret" in done.err.partition("keys.yaml")[2]) == (2, True, False)


def test_adapters_come_and_go_while_requests_run(server, tiny_qwen, tmp_path):
    make_adapter(tiny_qwen, tmp_path)
    with LLM(tiny_qwen, lora=tmp_path) as llm:
        expected = llm.chat(QUICK["messages"], SamplingParams(max_tokens=8, ignore_eos=True))[0].outputs[0].text
    adapter = {"lora_name": "mine", "lora_path": str(tmp_path)}
    refusal(server.post("/v1/load_lora_adapter", **adapter), 403)
    with serving(tiny_qwen, "--allow-runtime-lora-updating") as own, ThreadPoolExecutor(3) as pool:
        base = text_of(own.post(CHAT, **QUICK))
        assert refusal(own.post("/v1/load_lora_adapter", lora_name="a", lora_path="/gone"))["param"] == "lora_path"
        meanwhile = [pool.submit(own.post, CHAT, **QUICK) for _ in range(30)]
        assert own.post("/v1/load_lora_adapter", **adapter).is_success
        assert {text_of(one.result()) for one in meanwhile} == {base}
        assert text_of(own.post(CHAT, **QUICK, model="mine")) == expected != base
        assert own.metric("generation_tokens_total") == 32 * 8
        refusal(own.post("/v1/load_lora_adapter", **adapter))
        assert own.post("/v1/unload_lora_adapter", lora_name="mine").is_success
        refusal(own.post(CHAT, **QUICK, model="mine"), 404)
