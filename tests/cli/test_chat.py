import json
import os
import pty
import subprocess

import pytest

from tests.support.helpers import RIGGED_VLM, VLM, noise, run_process, user, wait_until

LETTERS = ["--max-tokens", 4, "--allowed-token-ids", "65,66,67,68,69,70"]


def test_history_images_and_commands(cli, tiny_qwen, tmp_path):
    noise(0).save(photo := tmp_path / "my cat.png")
    lines = f"/image gone.png\n/image {photo}\nOne\nWrong\n/undo\nTwo \\\nlines\n/imgae\n/new\n//three\n/exit\nNever"
    done = cli("chat", "-m", tiny_qwen, *LETTERS, stdin=lines.encode())
    first, _, second, third = done.out.splitlines()
    chats = [
        [user({"url": str(photo)}, "One"), {"role": "assistant", "content": first}, user("Two \nlines")],
        [user("/three")],
    ]
    rows = "\n".join(json.dumps({"messages": messages}) for messages in chats).encode()
    alike = [
        json.loads(row)
        for row in cli("generate", "-m", tiny_qwen, *LETTERS, "--input", "-", stdin=rows).out.splitlines()
    ]
    assert [second, third] == [row["text"] for row in alike]
    assert f"{alike[0]['usage']['prompt_tokens']} prompt tokens" in done.err
    assert (done.code, "gone.png" in done.err, "did you mean '/image'" in done.err) == (1, True, True)


@pytest.mark.full
def test_in_a_terminal_ctrl_c_stops_only_the_answer(tiny_text, tmp_path):
    terminal, side = pty.openpty()
    out = tmp_path / "out"
    with out.open("w") as file:
        process = subprocess.Popen([*RIGGED_VLM, "chat", "-m", tiny_text], stdin=side, stdout=file, stderr=file)
    os.write(terminal, f"SLOW SAY[[{'x' * 900}]]\n".encode())
    wait_until(lambda: "xxx" in out.read_text())
    process.send_signal(2)
    wait_until(lambda: "Stopped" in out.read_text())
    os.write(terminal, b"SAY[[Still here]]\n\x04")
    assert (process.wait(60), "Still here" in out.read_text()) == (0, True)


def test_shell_completion():
    def completed(words):
        asking = {"_VLM_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return run_process(VLM, env=os.environ | asking).stdout.split()

    assert (completed("vlm oc"), completed("vlm generate --min-acc")) == (["ocr"], ["--min-accuracy"])
    assert "--install-completion" in run_process(VLM, "--help").stdout
