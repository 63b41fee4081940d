import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.helpers import QWEN_IMAGE, VLM, encoded, greedy, noise, run_process, user
from vlm.configs.settings import Settings
from vlm.inputs.samples import SAMPLE_PHOTOS
from vlm.runners.generate import progress

CAT = SAMPLE_PHOTOS["cat"]
LETTERS = ",".join(map(str, range(64, 90)))


@pytest.fixture
def generate(cli, tiny_qwen):
    return lambda *words, **options: cli(
        "generate", "-m", tiny_qwen, "--max_tokens", 8, "--ignore-eos", *words, **options
    )


def test_the_default_model_names_the_animal():
    done = run_process(VLM, "generate", "What animal is this?", "--image", CAT, "--detail", "low")
    assert (done.returncode, done.stdout) == (0, "Cat.\n")
    assert "80 prompt tokens" in done.stderr.splitlines()[-1]
    assert "\x1b" not in done.stderr


def test_text_and_json_agree_with_the_api(generate, qwen_llm):
    messages = [{"role": "system", "content": "Be brief."}, user(CAT, CAT, "Which?")]
    (expected,) = qwen_llm.chat(messages, greedy())
    words = ["--prompt", "Which?", "--system", "Be brief.", "-i", CAT, "--image", CAT]
    plain, as_json = generate(*words), generate(*words, "--json", "--quiet")
    assert plain.out == expected.outputs[0].text.lstrip().rstrip("\n") + "\n"
    assert json.loads(as_json.out) == {
        "id": "1",
        "text": expected.outputs[0].text,
        "finish_reason": "length",
        "error": None,
        "usage": {"prompt_tokens": len(expected.prompt_token_ids), "completion_tokens": 8, "cached_tokens": 0},
        "model": qwen_llm._settings.model,
        "device": "cpu",
    }
    assert (as_json.code, as_json.err.count("\n")) == (0, 1)
    assert "cut off after 8 tokens" in as_json.err


def test_stdin_is_the_prompt_or_an_image(generate):
    assert generate(stdin="你好\r\n".encode("utf-16")).out == generate("你好").out
    assert generate("Hi", "-i", "-", stdin=CAT.read_bytes()).out == generate("Hi", "-i", CAT).out
    assert generate("-i", CAT).out == generate(Settings.prompt, "-i", CAT).out != generate("-i", CAT, stdin=b"Hi").out


def test_raw_prompts_n_and_logprobs(generate):
    row = json.loads(generate("--raw", QWEN_IMAGE, "-i", CAT, "--json", "--n", 2, "--logprobs", 2).out)
    assert row["usage"] == {"prompt_tokens": 2 + 28, "completion_tokens": 16, "cached_tokens": 0}
    assert [len(choice["logprobs"]) for choice in row["choices"]] == [8, 8]
    assert [entry["rank"] for entry in row["logprobs"][0]["top"]][:2] == [1, 2]
    sampled = ["Hi", "--n=2", "--seed", 1, "--allowed-token-ids", LETTERS]
    first, second = (choice["text"] for choice in json.loads(generate(*sampled, "--json").out)["choices"])
    assert generate(*sampled).out == f"{first}\n\n{second}\n"


def test_a_yaml_config_and_the_environment(cli, tiny_qwen, tmp_path, monkeypatch):
    config = tmp_path / "mine.yaml"
    config.write_text(f"model: {tiny_qwen}\nprompt: abc\nsampling: {{max_tokens: 3}}\nprocessor: {{max_pixels: 3136}}")
    monkeypatch.setenv("VLM_MODEL", str(config))
    usage = json.loads(cli("generate", "-i", CAT, "--json").out)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (26, 3)


def test_flag_spellings(generate, monkeypatch):
    seen = []
    monkeypatch.setattr("vlm.cli.target.choose_target", lambda engine, *_: engine)
    monkeypatch.setattr(
        "vlm.cli.answer.answer", lambda question, _given, engine, *_: seen.append((question, question.params, engine))
    )
    words = "--max_num_seqs 4 --enable_prefix_caching false --no-enable-chunked-prefill --disable_encoder_cache=0 -tp 1"
    assert (
        generate(*words.split(), "--enable_shm", "--stop", "--top_p", "--stop=b", "--seed", -5, "--", "--raw").code == 0
    )
    question, params, engine = seen[0]
    assert (question.text, question.raw, params.stop, params.seed) == ("--raw", False, ["--top_p", "b"], -5)
    del engine["model"]
    assert engine == {
        "max_seqs_per_batch": "4",
        "enable_prefix_cache": False,
        "enable_chunked_prefill": False,
        "enable_encoder_cache": True,
        "tensor_parallel_size": "1",
        "enable_shm": True,
    }


@pytest.fixture
def without_weights(tiny_qwen, tmp_path, monkeypatch):
    """A model that would fail to load, in a folder of bad inputs."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "cut.jpg").write_bytes(CAT.read_bytes()[:9000])
    with (tmp_path / "huge.jpg").open("wb") as huge:
        huge.truncate(65 * 1024**2)
    (tmp_path / "bad.yaml").write_text("engine:\n  blok_size: 3")
    return shutil.copytree(tiny_qwen, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("Hi -i gone.jpg", 2, "gone.jpg: No such file"),
        ("Hi -i empty.jpg", 2, "empty.jpg: it is empty"),
        ("Hi -i cut.jpg", 2, "cut.jpg: it is truncated"),
        ("Hi -i huge.jpg", 2, "limit of 64 MiB"),
        ("Hi -i - -i -", 2, "only once"),
        (f"--raw {QWEN_IMAGE}", 2, "1 <|image_pad|> marker for 0 images"),
        (f"{'x' * 50} --max-model-len 60", 2, "needs 69 tokens and one for the answer, but the context holds 60"),
        ("Hi --max-model-len 9999", 2, "context is 1024"),
        ("", 2, "There is no prompt"),
        ("Hi --prompt Hi", 2, "given twice"),
        ("Hi there", 2, "extra argument"),
        ("Hi --raw --system s", 2, "--system"),
        ("Hi --logprobs 1", 2, "--json"),
        ("Hi --top-p 7", 2, "top_p must be"),
        ("Hi --detail tiny", 2, "--detail"),
        ("Hi --max_token 3", 2, "did you mean '--max-tokens'"),
        ("Hi --swap-space", 2, "needs a value"),
        ("Hi --quantization int3", 2, "int8, int4"),
        ("Hi -m smolvlm-265m", 2, "did you mean 'smolvlm-256m'"),
        ("Hi -m ./gone", 2, "no model folder"),
        ("Hi --config bad.yaml", 2, "bad.yaml:2: unknown setting 'blok_size'"),
        ("Hi --devices tpu:0", 2, "Unknown device 'tpu:0'"),
        ("Hi --devices npu:99 --no_cpu_fallback", 3, "npu"),
        ("Hi --devices cpu:99", 3, "no cpu:99"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_is_one_line_before_the_weights_load(cli, without_weights, words, code, message):
    done = cli("generate", "-m", without_weights, *words.split())
    assert (done.code, done.out, done.err.count("\n")) == (code, "", 1)
    assert message in done.err


def test_a_failed_row_and_a_traceback_on_request(generate):
    done = generate("Hi", "-i", "gone.jpg", "--json", "--debug")
    row = json.loads(done.out)
    assert (done.code, row["text"], row["finish_reason"], row["error"]["type"]) == (2, None, "error", "invalid_input")
    assert "Traceback" in done.err


@pytest.mark.parametrize("size", [(1, 1), (8000, 20), (20, 8000)])
def test_extreme_shapes_get_an_answer_or_a_message(cli, tiny_qwen, tiny_smolvlm, size):
    for model, code in [(tiny_smolvlm, 0), (tiny_qwen, 0 if size == (1, 1) else 2)]:
        done = cli("generate", "-m", model, "-i", "-", "--max-tokens", 2, stdin=encoded(noise(0, *size)))
        assert done.code == code
        assert ("aspect ratio" if code else "prompt tokens") in done.err


def test_slow_encoding_shows_progress_and_the_way_out(generate, monkeypatch):
    assert "Encoding" not in generate("-i", CAT).err
    monkeypatch.setattr(progress, "_SLOW_SECONDS", -1)
    assert "Encoding images: 0/1 (--detail low is much faster)" in generate("-i", CAT).err


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), ("closed pipe", 0)])
def test_ending_early_is_quiet(ending, code):
    command = [VLM, "generate", "Tell a story.", "--min-tokens", "5000", "--quiet"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert os.read(process.stdout.fileno(), 1)
        if ending == "closed pipe":
            process.stdout.close()
        else:
            process.send_signal(ending)
        assert (process.wait(60), process.stderr.read()) == (code, b"")


@pytest.mark.parametrize(
    "words", ["--help", "generate --help", "generate --nonsense", "generate Hi -i gone.jpg", "models"]
)
def test_quick_answers_do_not_import_torch(words):
    imported = run_process(sys.executable, "-X", "importtime", "-m", "vlm", *words.split()).stderr.split()
    assert "vlm.cli.main" in imported
    assert not {"torch", "transformers"} & set(imported)
