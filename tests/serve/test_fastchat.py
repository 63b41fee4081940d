"""FastChat's worker protocol, and under `make test-full` its real controller and gateway."""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import openai
import pytest

from tests.support.helpers import QWEN_IMAGE, ROOT, greedy, noise, run_process, user, wait_until, with_images
from tests.support.server import asking, data_uri, serving
from vlm.runners.protocols.conv_templates import as_chatml, named_template, read_turns

FASTCHAT_PYTHON = ROOT / "build/fastchat/bin/python"
GREEDY = {"temperature": 0, "max_new_tokens": 12, "echo": False}


def split_frames(content):
    *whole, rest = content.split(b"\0")
    assert rest == b""
    return list(map(json.loads, whole))


def frames(server, **body):
    return split_frames(server.post("/worker_generate_stream", **body).content)


def test_frames_are_cumulative(rigged, tmp_path):
    prompt = f"HOLD[[{tmp_path / 'go'}]] SAY[[one 二 STOP three]]"
    body = {"prompt": prompt, "temperature": 0, "stop": ["", "STOP"], "top_k": -1.0, "logprobs": None}
    received = b""
    with rigged.http.stream("POST", "/worker_generate_stream", json=body | {"max_new_tokens": 14}) as stream:
        for chunk in stream.iter_bytes():
            received += chunk
            (tmp_path / "go").touch()
    *earlier, last = split_frames(received)
    assert (last["text"], last["finish_reason"], last["error_code"]) == (prompt + "one 二 ", "stop", 0)
    assert last["usage"]["total_tokens"] == last["usage"]["prompt_tokens"] + 12
    assert earlier
    assert all(last["text"].startswith(frame["text"]) and frame["finish_reason"] is None for frame in earlier)
    (space,) = rigged.ask("/tokenize", prompt=" ")["tokens"]
    assert rigged.ask("/worker_generate", prompt=prompt, stop_token_ids=[space], **GREEDY)["text"] == "one"


def test_images(server, qwen_llm):
    (expected,) = qwen_llm.generate(with_images(f"A{QWEN_IMAGE}B{QWEN_IMAGE}\nC", noise(1), noise(2)), greedy(12))
    images = [data_uri(noise(1)), data_uri(noise(2)).partition(",")[2]]
    prompt = " A $$<image>$$\nB\n$$<image>$$\nC"
    assert frames(server, prompt=prompt, images=images, **GREEDY)[-1]["text"] == expected.outputs[0].text
    (failure,) = frames(server, prompt=prompt, images=images[:1])
    assert (failure["error_code"], "2 $$<image>$$ placeholders for 1 image" in failure["text"]) == (50001, True)
    assert server.ask("/worker_generate", prompt="x" * 2000)["error_code"] == 50001


def test_the_small_routes(server, tiny_qwen):
    assert server.http.post("/worker_get_status").json() == {
        "model_names": [tiny_qwen.name],
        "speed": 1,
        "queue_length": 0,
    }
    assert server.ask("/model_details", model="x") == {"context_length": 1024}
    assert server.ask("/count_token", prompt="猫$$<image>$$") == {"count": 3, "error_code": 0}
    states = server.ask("/pooling", input="Hello")["data"][0]["data"]
    mean = [sum(column) for column in zip(*states, strict=True)]
    length = sum(value**2 for value in mean) ** 0.5
    answer = server.ask("/worker_get_embeddings", input=["Hello"])
    assert (answer["embedding"][0], answer["token_num"]) == (pytest.approx([v / length for v in mean], abs=1e-5), 5)


def test_requests_past_the_concurrency_limit_wait(tiny_text, tmp_path):
    flags = ["--limit-worker-concurrency", 1, "--conv-template", "vicuna_v1.1", "--model-names", "a,b"]
    with serving(tiny_text, *flags, rigged=True) as server, ThreadPoolExecutor() as pool:
        body = {"prompt": f"HOLD[[{tmp_path / 'go'}]] SAY[[{'x' * 50}]]", "echo": False, "max_new_tokens": 60}
        answers = [pool.submit(server.ask, "/worker_generate", **body) for _ in range(3)]
        wait_until(
            lambda: server.ask("/worker_get_status") == {"model_names": ["a", "b"], "speed": 1, "queue_length": 3}
        )
        assert server.metric("num_requests_running") + server.metric("num_requests_waiting") <= 1
        (tmp_path / "go").touch()
        assert [answer.result()["text"] for answer in answers] == ["x" * 50] * 3
        assert server.ask("/worker_get_conv_template")["conv"]["sep2"] == "</s>"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def fastchat(module, port, folder, *flags):
    command = [FASTCHAT_PYTHON, "-m", f"fastchat.serve.{module}", "--host", "127.0.0.1", "--port", str(port), *flags]
    process = subprocess.Popen(command, cwd=folder)

    def is_up():
        assert process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    try:
        wait_until(is_up)
        yield
    finally:
        process.kill()
        process.wait()


@pytest.mark.full
def test_the_real_controller_and_gateway(tiny_qwen, qwen_llm, tmp_path):
    port, gateway_port = free_port(), free_port()
    controller = f"http://127.0.0.1:{port}"
    environment = os.environ | {"FASTCHAT_WORKER_HEART_BEAT_INTERVAL": "1"}
    with serving(tiny_qwen, "--controller-address", controller, "--model-names", "tiny", env=environment) as server:
        wait_until(lambda: "does not answer" in server.log)
        for _ in range(2):  # the second controller has never heard of this worker
            with fastchat("controller", port, tmp_path):
                wait_until(lambda: httpx.post(f"{controller}/list_models").json()["models"] == ["tiny"])
                assert (
                    httpx.post(f"{controller}/get_worker_address", json={"model": "tiny"}).json()["address"]
                    == server.url
                )
                body = {"model": "tiny", "prompt": "Hi"} | GREEDY
                last = httpx.post(f"{controller}/worker_generate_stream", json=body).content.split(b"\0")[-2]
                assert json.loads(last)["text"] == server.ask("/worker_generate", **body)["text"]
                with fastchat("openai_api_server", gateway_port, tmp_path, "--controller-address", controller):
                    client = openai.OpenAI(base_url=f"http://127.0.0.1:{gateway_port}/v1", api_key="unused")
                    messages = [{"role": "system", "content": "Be brief."}, asking(noise(1), "Hi")]
                    answer = client.chat.completions.create(
                        model="tiny", messages=messages, temperature=0, max_tokens=9
                    )
                    assert answer.choices[0].message.content == qwen_llm.chat(messages, greedy(9))[0].outputs[0].text


@pytest.mark.full
def test_templates_build_the_prompts_that_fastchats_own_do(server, qwen_llm):
    script = """if True:
        import json, sys
        from fastchat.conversation import Conversation, get_conv_template
        conv = json.loads(sys.argv[1])
        conv = Conversation(**conv) if isinstance(conv, dict) else get_conv_template(conv)
        for role, text in [(0, "Q1"), (1, "A1"), (0, "Q2"), (1, None)]:
            conv.append_message(conv.roles[role], text)
        print(conv.get_prompt(), end="")"""

    def prompt(template):
        done = run_process(FASTCHAT_PYTHON, "-c", script, json.dumps(template))
        assert done.returncode == 0, done.stderr
        return done.stdout

    for name in ("vicuna_v1.1", "llama-2", "mistral"):
        assert prompt(named_template(name)) == prompt(name)
    theirs = prompt("mpt-7b-chat")  # ChatML, with a system message of its own
    assert as_chatml(read_turns(prompt(named_template("chatml")))) == theirs[theirs.index("<|im_start|>user") :]
    own = prompt(server.ask("/worker_get_conv_template")["conv"]).replace("Q1", "$$<image>$$Q1")
    (expected,) = qwen_llm.chat([user(noise(1), "Q1"), {"role": "assistant", "content": "A1"}, user("Q2")], greedy(12))
    assert (
        server.ask("/worker_generate", prompt=own, images=[data_uri(noise(1))], **GREEDY)["text"]
        == expected.outputs[0].text
    )
