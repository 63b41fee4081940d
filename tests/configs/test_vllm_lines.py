"""`vllm serve` command lines, with the first word changed."""

import shlex

import pytest

from vlm.configs.loader import load_settings


@pytest.fixture
def served(cli, monkeypatch):
    """Runs `vlm serve` up to the point where it has its settings."""
    seen = []

    def stop(*given, **named):
        seen.append(load_settings(*given, **named))
        raise SystemExit

    def run(line):
        monkeypatch.setattr("vlm.configs.loader.load_settings", stop)
        monkeypatch.setattr("vlm.cli.serve.load_settings", stop, raising=False)
        try:
            return cli("serve", "some/model", *shlex.split(line))
        except SystemExit:
            return seen.pop()

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--max-model-len 32k --max-num-batched-tokens 8K", {"max_model_len": 32000, "max_tokens_per_batch": 8192}),
        ("--max-model-len auto --async-scheduling", {"max_model_len": None, "async_scheduling": True}),
        ("--max-model-len -1 --kv-cache-dtype fp8_e4m3", {"max_model_len": None, "kv_cache_dtype": "fp8"}),
        ("--limit-mm-per-prompt image=5,video=2", {"max_images_per_prompt": 5}),
        ("--limit-mm-per-prompt.video 0 --limit_mm_per_prompt.image=3", {"max_images_per_prompt": 3}),
        ("""--limit-mm-per-prompt '{"image": {"count": 2}}'""", {"max_images_per_prompt": 2}),
        ("--mm-processor-kwargs.size.longest_edge 512", {"mm_processor_kwargs": {"size": {"longest_edge": 512}}}),
        (
            "--language-model-only --no-enable-prefix-caching",
            {"max_images_per_prompt": 0, "enable_prefix_cache": False},
        ),
        ("--no-enable-log-requests --cudagraph-capture-sizes 1 2 4 -O3 -cc.mode=3 -ep --seed 1", {"seed": 1}),
    ],
)
def test_what_a_line_sets(served, line, expected):
    settings = served(line)
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    "line",
    ["--mm-encoder-tp-mode data", "--generation-config vllm", "--download-dir /models", "--reasoning-parser qwen3"],
)
def test_a_flag_without_effect_warns_once(served, caplog, line):
    assert served(line).model == "some/model"
    assert ["has no effect" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("line", "cause"), [("--ssl-cert-reqs 2", "proxy"), ("--headless", "dp_size"), ("--a.b", "value")]
)
def test_what_cannot_be_done_is_refused(served, line, cause):
    done = served(line)
    assert (done.code, cause in done.err) == (2, True)


def test_the_variables_of_a_kubernetes_service_are_not_settings(caplog):
    link = "tcp://10.0.0.7:8000"
    variables = {"VLM_PORT": link, "VLM_PORT_8000_TCP": link, "VLM_SERVICE_HOST": "10.0.0.7", "VLM_API_PORT": link}
    assert (load_settings({}, variables).server, caplog.text) == ({}, "")
    assert load_settings({}, {"VLM_PORT": "9000"}).server == {"port": 9000}
