"""A real `vlm serve` process on a free loopback port."""

import base64
import re
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.helpers import RIGGED_VLM, ROOT, VLM, encoded, wait_until

CHAT = "/v1/chat/completions"


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path

        def address():
            assert process.poll() is None, self.log
            return re.search(r"Serving on ([^\s\"]+)", self.log)

        self.url = wait_until(address, 300)[1]
        self.http = httpx.Client(base_url=self.url, timeout=120, limits=httpx.Limits(max_connections=None))
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    @property
    def log(self):
        return self._log_path.read_text()

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def ask(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, *parts, **fields):
        return self.openai.chat.completions.create(model="any", messages=[asking(*parts)], **fields)

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples
        )
        return sum(s.value for s in samples if s.name == f"vllm:{name}" and labels.items() <= s.labels.items())

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(map(self.metric, gauges)))


@contextmanager
def serving(*flags, rigged=False, **options):
    """A rigged server obeys the orders of tests/support/rigged.py."""
    command = RIGGED_VLM if rigged else [VLM]
    models = list(takewhile(lambda word: not str(word).startswith("-"), flags))
    with tempfile.NamedTemporaryFile() as log:
        arguments = [*command, "serve", *map(str, [*models, "--port", 0, "--threads", 1, *flags[len(models) :]])]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, cwd=ROOT, **options)
        try:
            yield Server(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


def data_uri(picture, format="PNG"):
    return f"data:image/{format.lower()};base64,{base64.b64encode(encoded(picture, format)).decode()}"


def image_part(source, **more):
    return {"type": "image_url", "image_url": {"url": source if isinstance(source, str) else data_uri(source), **more}}


def asking(*parts, role="user"):
    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        return given if isinstance(given, dict) else image_part(given)

    return {"role": role, "content": list(map(part, parts))}


def refusal(response, status=400):
    """The error of a response, once it is known to have OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error
