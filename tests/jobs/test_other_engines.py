"""--keep-alive and --server give the rows of a local run."""

import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.jobs.test_batch_files import write_batch
from tests.support import tiny
from tests.support.helpers import QWEN_IMAGE, VLM, loopback_server, noise, run_process, wait_until
from tests.support.media import numbered, write_video
from tests.support.server import serving


@pytest.fixture
def sockets(cli, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too deep for a socket
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        yield Path(folder, f"vlm-{os.getuid()}")
        cli("stop")


def daemons(sockets):
    commands = ((p, p.info["cmdline"] or [""]) for p in psutil.process_iter(["cmdline"]))
    return [
        process
        for process, words in commands
        if "vlm.runners.serve.daemon" in words and words[-1].startswith(str(sockets))
    ]


def steady(out):
    """The rows, less what differs from run to run."""
    rows = [json.loads(line) for line in out.split("\n") if line]
    for row in rows:
        row.get("usage", {}).pop("cached_tokens", None)
        if body := row.get("response", {}).get("body"):
            row["response"]["body"] = body.get("choices") or body["data"]
            for choice in body.get("choices", ()):
                for call in choice.get("message", {}).get("tool_calls", ()):
                    del call["id"]
    return rows


def assert_same_as_local(cli, model, photos, *flags):
    write_video(photos / "clip.mp4", [numbered(i) for i in range(20)])
    (photos / "broken.png").write_text("no")
    write_batch(photos)
    sampled = ("--temperature", 1, "--seed", 1, "--n", 2, "--logprobs", 2, "--prompt-logprobs", 0)
    for code, command, *own in [
        (1, "generate", "--input", photos, "--max-tokens", 4, "--system", "Be brief.", *sampled),
        (1, "generate", "--input", photos, "--dry-run"),
        (1, "generate", "--input", photos / "batch.jsonl", "--max-tokens", 4),
        (0, "generate", f"{QWEN_IMAGE}?", "--raw", "-i", photos / "a.png", "--schema", '{"const": "\u2028"}', "--json"),
        (2, "generate", "x" * 2000, "--json"),
        (1, "embed", "--input", photos),
    ]:
        local, other = cli(command, *own, "-m", model), cli(command, *own, "-m", model, *flags)
        assert (local.code, other.code) == (code, code), other.err
        assert steady(other.out) == steady(local.out)


def test_the_daemon(cli, sockets, tiny_qwen, photos):
    command = [VLM, "generate", "Hi", "-m", tiny_qwen, "--max-tokens", "5", "--keep-alive", "10m"]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)]
    assert [process.communicate()[0].decode() for process in both] == [cli(*command[1:-2]).out] * 2
    (daemon,) = daemons(sockets)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (sockets, *sockets.glob("*.sock"))] == [0o700, 0o600]

    imports = run_process(sys.executable, "-X", "importtime", "-m", "vlm", *command[1:], "-i", photos / "a.png")
    loaded = {line.rpartition("|")[2].strip() for line in imports.stderr.splitlines()}
    assert (imports.returncode, loaded & {"torch", "numpy", "PIL", "rich", "typer"}) == (0, {"typer"})

    assert_same_as_local(cli, tiny_qwen, photos, "--keep-alive", "10m")
    assert daemons(sockets) == [daemon]
    assert "Stopped 1 engine" in cli("stop").err
    wait_until(lambda: not daemons(sockets))
    assert (list(sockets.iterdir()), "Stopped 0" in cli("stop").err) == ([], True)


def test_a_crash_a_changed_model_and_the_end_of_the_wait(cli, sockets, tiny_text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(tiny_text, tmp_path / "model")
    command = ("generate", "Hi", "-m", "model", "--max-tokens", 5, "--devices", "npu")
    before = cli(*command, "--keep-alive", "10m").out
    (model / "out.jsonl").write_text("no part of the model")
    (first,) = daemons(sockets)
    assert cli(*command, "--keep-alive", "10m").err.count("No npu device") == 1
    assert daemons(sockets) == [first]
    tiny.make_text_model(model, "llama")
    assert cli(*command, "--keep-alive", "10m").out == cli(*command).out != before
    wait_until(lambda: first not in daemons(sockets))
    (second,) = daemons(sockets)
    second.kill()
    wait_until(lambda: not daemons(sockets))
    assert cli(*command, "--keep-alive", "1").code == 0
    wait_until(lambda: not daemons(sockets))


def test_what_the_daemon_refuses(cli, sockets, tiny_text):
    command = ("generate", "Hi", "-m", tiny_text, "--keep-alive")
    assert "such as 90s" in cli(*command, "soon").err
    assert cli(*command, "10m", "--devices", "npu", "--no-cpu-fallback").code == 3
    wait_until(lambda: not daemons(sockets))
    sockets.chmod(0o755)
    assert "only you can open" in cli(*command, "10m").err


def test_a_server(cli, job, tiny_qwen, photos, monkeypatch):
    with serving(tiny_qwen, "--api-key", "secret", "--max-waiting-requests", 3) as server:
        remote = ("--server", f"{server.url}/v1/")
        assert "wants another key" in job("Hi", *remote).err
        assert_same_as_local(cli, tiny_qwen, photos, *remote, "--api-key", "secret")
        monkeypatch.setenv("VLM_API_KEY", "secret")
        assert "Give it to `vlm serve`" in job("Hi", *remote, "--dtype", "half").err
        assert "has no model 'other'" in job("Hi", *remote, "-m", "other").err
        video = ("--video", photos / "clip.mp4", "--fps", 2, "--json")
        assert steady(job(*video, *remote).out) == steady(job(*video).out)

        (photos / "broken.png").unlink()
        job("--input", "photos", "--output", "out.jsonl")
        shutil.copy(photos / "a.png", photos / "z.png")
        assert "1 succeeded, 4 done before" in job("--input", "photos", "--output", "out.jsonl", *remote).err

        Path("rows.txt").write_text("Go on\n" * 2000)
        command = [VLM, "generate", "--input", "rows.txt", "--output", "long.jsonl", *remote]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: Path("long.jsonl").exists() and Path("long.jsonl").stat().st_size)
            server.process.kill()
            log = process.communicate()[1]
        assert (process.returncode, log.count("error:"), server.url in log) == (1, 1, True), log
        assert '"error": {' not in Path("long.jsonl").read_text()


def test_what_is_not_our_server(job):
    with loopback_server(lambda handler: handler.reply(404)) as url:
        assert "needs the address of `vlm serve`" in job("Hi", "--server", url).err


def test_every_call_hears_of_its_own_input(cli, sockets, tiny_qwen, tmp_path):
    noise(0).save(scan := tmp_path / "scan.tiff", save_all=True, append_images=[noise(1)])
    with serving(tiny_qwen) as server:
        for engine in (["-m", tiny_qwen, "--keep-alive", "1m"], ["--server", server.url]):
            calls = (
                cli("generate", "Hi", *image, "--max-tokens", 1, *engine) for image in (["-i", scan], ["-i", scan], [])
            )
            assert [done.err.count("several frames") for done in calls] == [1, 1, 0]


def test_an_index_is_searched_as_it_was_made_also_on_a_server(cli, tiny_text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, search = shutil.copytree(tiny_text, tmp_path / "model"), ["search", "two", "--index", "v.csv", "--top", 1]
    Path("mine.yaml").write_text("model: ./model\npooling: {method: mean}\n")
    cli("embed", "-m", "mine.yaml", "--input", "-", "-o", "v.csv", stdin=b"one\ntwo\n")
    assert cli(*search).out == "2\t1.0000\n"
    with serving(model, "--unload-timer", 0.2) as server:
        assert cli(*search, "--server", server.url).out == "2\t1.0000\n"
        wait_until(lambda: server.log.rstrip().endswith("idle seconds."))
        tiny.retrain(model)
        for engine in ([], ["--server", server.url]):  # the server loads the new weights for this very call
            done = cli(*search, *engine)
            assert (done.code, "whose files have changed" in done.err) == (2, True), done.err
        assert server.post("/vlm/requests", prompt="Hi", digest="another").status_code == 409


def test_ps_lists_kept_engines_and_stop_names_one(cli, sockets, tiny_qwen, tiny_text):
    for model in (tiny_qwen, tiny_text):
        row = json.loads(cli("generate", "Hi", "-m", model, "--max-tokens", 1, "--keep-alive", "5m", "--json").out)
        assert (row["model"], row["device"]) == (str(model), "cpu")
    listed = json.loads(cli("ps", "--json").out)
    assert {(one["model"], *one["devices"]) for one in listed} == {(str(tiny_qwen), "cpu"), (str(tiny_text), "cpu")}
    assert (cli("stop", "gpt2").code, cli("stop", tiny_qwen).code, len(daemons(sockets))) == (2, 0, 1)
    _, left = cli("ps").out.splitlines()
    assert (str(tiny_text) in left, "ends in" in left) == (True, True)
    assert (cli("stop", left.split()[0]).code, list(sockets.iterdir())) == (0, [])
