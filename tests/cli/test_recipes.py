"""Runs the shell blocks of docs/scripts.md as they stand, on a tiny model."""

import json
import os
import re
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, VLM, noise, run_process
from tests.support.server import serving
from vlm.devices.select import survey

RECIPES = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/scripts.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_recipe(recipe, tiny_qwen, tmp_path):
    (tmp_path / "photos").mkdir()
    for seed, name in enumerate(["a.png", "b c.png"]):
        noise(seed).save(tmp_path / "photos" / name)
    with (
        tempfile.TemporaryDirectory() as sockets,
        serving(tiny_qwen) if "--server" in recipe else nullcontext() as server,
    ):
        variables = {"PATH": f"{Path(VLM).parent}:{os.environ['PATH']}", "XDG_RUNTIME_DIR": sockets}
        variables |= {"SERVER_URL": server.url} if server else {"VLM_MODEL": str(tiny_qwen)}
        done = run_process("bash", "-euo", "pipefail", "-c", recipe, cwd=tmp_path, env=os.environ | variables)
    if (kind := re.search(r"--devices (\w+)", recipe)) and kind[1] in survey()["missing"]:
        assert done.returncode == 3, done.stderr
        return
    assert done.returncode == 0, done.stderr
    if "--keep-alive" in recipe:
        assert re.fullmatch(r"photos/a.png: (Yes|No)\nphotos/b c.png: (Yes|No)\n", done.stdout)
    elif "--schema" in recipe:
        assert list(json.loads(done.stdout)) == ["legible"]
    elif "--output" in recipe:
        assert (tmp_path / "captions.jsonl").read_bytes().count(b"\n") == 2
