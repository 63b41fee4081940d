import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme

from tests.support.helpers import noise, wait_until
from tests.support.server import CHAT, asking, refusal, serving

QUICK = {"messages": [asking("Hi")], "max_tokens": 2}
KEY = {"Authorization": "Bearer second"}


def test_models_and_health(server, tiny_qwen):
    assert [model.id for model in server.openai.models.list()] == [str(tiny_qwen)]
    assert server.openai.models.retrieve("org/anything").id == str(tiny_qwen)
    assert server.http.get("/health").json() == {"status": "ok"}


def test_metrics_and_the_log_count_a_request_without_quoting_it(server):
    names = ["generation_tokens_total", "prompt_tokens_total", "request_success_total", "mm_cache_queries_total"]
    names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
    server.wait_until_idle()
    before = list(map(server.metric, names))
    answer = server.chat(noise(77), "a private matter", max_tokens=5, extra_body={"ignore_eos": True})
    added = [server.metric(name) - earlier for name, earlier in zip(names, before, strict=True)]
    assert added == [5, answer.usage.prompt_tokens, 1, 1, 1, 4]
    request_id = answer.id.removeprefix("chatcmpl-")
    (line,) = wait_until(lambda: [line for line in server.log.splitlines() if request_id in line])
    assert f"POST {CHAT} 200" in line
    assert "private matter" not in server.log
    assert "base64" not in server.log


def test_no_cors_by_default_and_no_posts_from_another_sites_form(server):
    origin = {"Origin": "http://elsewhere.test"}
    assert "access-control-allow-origin" not in server.http.get("/v1/models", headers=origin).headers
    form = {"content": b'{"prompt": "Hi"}', "headers": {"Content-Type": "text/plain"}}
    assert server.http.post("/tokenize", **form).is_success, "as curl -d sends it"
    refusal(server.http.post("/tokenize", **form | {"headers": form["headers"] | origin}))


@pytest.fixture(scope="module")
def locked(tiny_qwen, tmp_path_factory):
    folder, authority, context = tmp_path_factory.mktemp("tls"), trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "both.pem")
    authority.configure_trust(context)
    (folder / "team.yaml").write_text(f"model: {tiny_qwen}\nserver: {{ssl_certfile: both.pem, max_request_size: 10KB}}")
    flags = "--api-key first --api-key second --served-model-name a b --allowed-origins http://team.test"
    with serving(folder / "team.yaml", *flags.split(), "--trust-request-chat-template") as started:
        started.http = httpx.Client(base_url=started.url, verify=context, headers=KEY, timeout=60)
        yield started


def test_the_key_guards_every_route_but_the_probes_and_the_page(locked):
    assert locked.url.startswith("https://")
    paths = locked.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths.keys() - {"/health", "/ready"} for method in paths[path]]
    assert len(routes) > 15
    for header in ("", "Bearer secon", "Basic second"):
        for method, path in [*routes, ("get", "/openapi.json"), ("get", "/health/../metrics%2F")]:
            response = locked.http.request(method, path, headers={"Authorization": header, "x-api-key": "secon"})
            assert (response.status_code, "API key" in str(response.json()["error"])) == (401, True)
        assert all(
            locked.http.get(path, headers={"Authorization": header}).is_success for path in ("/", "/health", "/ready")
        )


def test_anthropics_header_for_the_key(locked):
    assert locked.http.get("/v1/models", headers={"Authorization": "", "x-api-key": "second"}).is_success


def test_served_names(locked):
    assert [card["id"] for card in locked.http.get("/v1/models").json()["data"]] == ["a", "b"]
    assert locked.ask(CHAT, model="b", **QUICK)["model"] == "b"
    assert refusal(locked.post(CHAT, model="c", **QUICK), 404)["param"] == "model"


def test_cors_for_a_named_origin(locked):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        return locked.http.options(CHAT, headers=headers).headers.get("access-control-allow-origin")

    assert (preflight("http://team.test"), preflight("http://other.test")) == ("http://team.test", None)


def test_a_trusted_template_and_the_size_limit(locked):
    assert locked.ask(CHAT, chat_template="{{ 'abc' }}", **QUICK)["usage"]["prompt_tokens"] == 3
    for content in (b" " * 20_000, iter([b" " * 6000] * 2)):
        assert "max_request_size" in refusal(locked.http.post(CHAT, content=content), 413)["message"]


def test_a_unix_socket_and_unloading(tiny_qwen, tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    with serving(tiny_qwen, "--uds", path, "--unload-timer", 0.3) as server:
        server.http = httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://vlm", timeout=60)
        answers = []
        for _ in range(2):
            wait_until(lambda: server.log.count("Unloaded") == server.log.count(" route"))
            assert server.http.get("/health").is_success
            with ThreadPoolExecutor() as pool:
                answers += pool.map(lambda _: server.ask(CHAT, **QUICK)["choices"], range(3))
        assert answers == answers[:1] * 6
        assert server.metric("generation_tokens_total") == 12
        server.process.terminate()
        server.process.wait(60)
    assert not path.exists()


def test_a_full_queue_and_then_sigterm(tiny_qwen, tmp_path):
    flags = ["--max-seqs-per-batch", 1, "--max-waiting-requests", 1]
    with serving(tiny_qwen, *flags, rigged=True) as server, ThreadPoolExecutor() as pool:
        held = [asking(f"SLOW HOLD[[{tmp_path / 'go'}]]")]
        running = pool.submit(server.ask, CHAT, messages=held, max_tokens=60, ignore_eos=True)
        wait_until(lambda: server.metric("num_requests_running"))
        waiting = pool.submit(server.ask, CHAT, **QUICK)
        wait_until(lambda: server.metric("num_requests_waiting"))
        response = server.post(CHAT, **QUICK)
        assert (refusal(response, 429)["type"], response.headers["retry-after"]) == ("rate_limit_error", "1")
        server.process.send_signal(signal.SIGTERM)
        (tmp_path / "go").touch()
        assert [answer.result()["usage"]["completion_tokens"] for answer in (running, waiting)] == [60, 2]
        assert server.process.wait(60) == 143
        assert "Traceback" not in server.log


def test_out_of_memory_costs_only_the_request_that_cannot_fit(rigged):
    with ThreadPoolExecutor(8) as pool:
        prompts = ["GREEDY SLOW"] * 6 + ["HUGE"]
        *crowd, huge = pool.map(lambda text: rigged.post(CHAT, messages=[asking(text)], max_tokens=10), prompts)
    alone = rigged.chat("GREEDY SLOW", max_tokens=10).choices[0].message.content
    assert [response.json()["choices"][0]["message"]["content"] for response in crowd] == [alone] * 6
    assert "out of memory" in refusal(huge, 500)["message"]
    assert rigged.ask("/worker_generate", prompt="HUGE")["error_code"] == 50002
    assert rigged.http.get("/health").is_success


def test_a_dead_engine_fails_health_and_leaves_nobody_waiting(tiny_qwen):
    with serving(tiny_qwen, rigged=True) as server:
        held = {"messages": [asking("HOLD")], "max_tokens": 60, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", CHAT, json=held) as stream:
            assert "device is gone" in refusal(server.post(CHAT, messages=[asking("FATAL")]), 500)["message"]
            *_, error, done = filter(None, stream.iter_lines())
        assert ("device is gone" in error, done) == (True, "data: [DONE]")
        refusal(server.http.get("/health"), 503)
        refusal(server.post(CHAT, **QUICK), 503)


def test_a_taken_port_is_reported_before_the_model_is_read(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("serve", tmp_path, "--port", taken.getsockname()[1])
    assert (done.code, "already in use" in done.err, "--port" in done.err) == (1, True, True)


def test_preload_loads_and_exits(cli, tiny_qwen):
    done = cli("serve", tiny_qwen, "--preload")
    assert (done.code, " route" in done.err, "Serving" in done.err) == (0, True, False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--api-key k --controller-address http://127.0.0.1:1", "sends no key"),
        ("--controller-address 127.0.0.1:1", "must be a URL"),
        ("--conv-template vicuna", "vicuna_v1.1"),
        ("--ssl-certfile missing.pem", "missing.pem"),
        ("--allowed-local-media-path missing", "not a folder"),
        ("--port 70000", "65535"),
    ],
)
def test_bad_settings(cli, tmp_path, flags, cause):
    done = cli("serve", tmp_path, *flags.split())
    assert (done.code, cause in done.err) == (2, True), done.err
