"""Text that is piped in beside a prompt, in real shells. The model is left out: the command prints its prompt."""

import subprocess
import sys

import pytest

from tests.support.helpers import run_process

PRINT_PROMPT = """
from vlm.cli.answer import Attached, _read_prompt
from vlm.configs.settings import Settings
from vlm.runners.generate.question import Question
prompt = _read_prompt(Question("Who?", "auto", None, False), Attached([], [], [], None), Settings())
print(repr(prompt.messages[0].parts[0]))
"""
ALONE, WITH_NOTES = "'Who?'", r"'Ann\nBob\n\nWho?'"


@pytest.fixture
def command(tmp_path):
    (tmp_path / "ask.py").write_text(PRINT_PROMPT)
    (tmp_path / "notes").write_text("Ann\nBob\n")
    return [sys.executable, str(tmp_path / "ask.py"), "generate", "Who?"]


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    ("script", "prompts"),
    [
        ("cat notes | VLM", [WITH_NOTES]),
        ("VLM < notes", [WITH_NOTES]),
        ("cat notes | env timeout 99 VLM", [WITH_NOTES]),
        ("{ sleep 1.5; cat notes; } | VLM", [WITH_NOTES]),
        ("while read name; do VLM; done < notes", [ALONE] * 2),
        ('cat notes | while read name; do answer=$(timeout 99 VLM); printf "%s\\n" "$answer"; done', [ALONE] * 2),
        ("cat notes | while read name; do echo $name | VLM; done", [r"'Ann\n\nWho?'", r"'Bob\n\nWho?'"]),
    ],
)
def test_in_a_shell(command, tmp_path, shell, script, prompts):
    done = run_process(shell, "-c", script.replace("VLM", subprocess.list2cmdline(command)) + "; :", cwd=tmp_path)
    assert done.stdout.splitlines() == prompts, done.stderr


@pytest.mark.parametrize(("text", "prompt"), [("", ALONE), ("Ann\nBob\n", WITH_NOTES)])
def test_a_caller_that_leaves_stdin_open_gets_its_answer(command, text, prompt):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print(text, end="", file=process.stdin, flush=True)
        process.wait(60)
        assert process.stdout.read().strip() == prompt


def test_the_model_sees_it(cli, tiny_text):
    flags = ["-m", tiny_text, "--max-tokens", 5, "--json"]
    assert cli("generate", "Who?", *flags, stdin=b"Ann\n").out == cli("generate", "Ann\n\nWho?", *flags).out
    assert cli("generate", "Who?", "--raw", *flags, stdin=b"Ann\n").code == 2
