import json
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress

from tests.support.helpers import ROOT, run_process


def test_xllm_style(tiny_qwen):
    flags = "--disable_prefix_cache --disable_chunked_prefill --max_seqs_per_batch 4 --devices=npu:0 --enable_shm"
    done = run_process(sys.executable, ROOT / "examples/xllm_style.py", "--model", tiny_qwen, *flags.split())
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert [line.split(":")[0] for line in lines] == ["Prompt", "Answer"] * 2
    assert [line.count("<|image_pad|>") for line in lines[::2]] == [1, 2]
    assert "请描述这张图片" in lines[0]
    assert "No npu device" in done.stderr


def test_vllm_style(old_llama, tmp_path):
    # Random weights seldom stop, and a short context ends their answers.
    config = shutil.copytree(old_llama, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 240}))
    terminal, stderr = pty.openpty()
    with (tmp_path / "out").open("w") as stdout:
        command = [sys.executable, ROOT / "examples/vllm_style.py", config.parent]
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=os.environ | {"TERM": "xterm"})
    os.close(stderr)
    shown = b""
    with suppress(OSError):  # the terminal closes when the script ends, which it does without finish()
        while chunk := os.read(terminal, 4096):
            shown += chunk
    os.close(terminal)
    assert process.wait() == 0, shown.decode()
    assert "━" in shown.decode()
    assert "300/300" in shown.decode()
    *rows, figure = (tmp_path / "out").read_text().splitlines()
    assert len(rows) == 300
    assert all(re.fullmatch(r".+。 -> ['\"].*", row) for row in rows)
    assert re.fullmatch(r"300 prompts, \d+ new tokens, [\d.]+ tokens/s", figure)
