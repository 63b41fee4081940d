"""The package as users get it, and the rules that hold the folders apart."""

import importlib.util
import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.support.helpers import ROOT, run_process
from vlm.devices.cpu.library import compiled_versions

FOLDERS = ("api", "cli", "configs", "core", "devices", "engine", "frontend", "inputs", "launch", "models", "runners")


@pytest.fixture
def sources(tmp_path):
    leave_out = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "sources", ignore=leave_out)


def install_and_run(requirement, tmp_path, model, **variables):
    """In an environment that borrows our dependencies, but not our own editable install."""
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    next(environment.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(site.getsitepackages()[0])
    python, vlm = environment / "bin/python", environment / "bin/vlm"
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    done = run_process(python, "-m", "pip", "install", *options, requirement, cwd=tmp_path, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    assert str(environment) in run_process(python, "-c", "import vlm; print(vlm.__file__)", cwd=tmp_path).stdout
    done = run_process(vlm, "generate", "Hi", "-m", model, "--max-tokens", 3, "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["usage"]["completion_tokens"] == 3
    return done.stderr


def test_the_wheel_is_whole_and_runs_outside_the_checkout(sources, tmp_path, tiny_qwen):
    wanted = {
        "vlm/" + str(path.relative_to(sources)).removeprefix("api/")
        for folder in FOLDERS
        for path in (sources / folder).rglob("*")
        if path.is_file() and path.suffix not in (".cpp", ".h")
    }
    done = run_process(sys.executable, "-m", "build", "--no-isolation", cwd=sources)  # by way of the sdist
    assert done.returncode == 0, done.stderr
    (wheel,) = (sources / "dist").glob("*.whl")
    assert wanted - set(zipfile.ZipFile(wheel).namelist()) == set()
    log = install_and_run(wheel, tmp_path, tiny_qwen, CC="false", CXX="false")
    assert ("-cp311-abi3-" in wheel.name, f"{(*compiled_versions(), 'reference')[0]} kernels" in log) == (True, True)


def test_a_git_url_installs_even_without_a_compiler(sources, tmp_path, tiny_qwen):
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        subprocess.run(["git", *words.split()], cwd=sources, check=True)
    log = install_and_run(f"git+file://{sources}", tmp_path, tiny_qwen, CC="false", CXX="false")
    assert "reference kernels" in log
    assert "were not built" in log


def test_the_light_folders_import_neither_torch_nor_transformers():
    paths = [
        path
        for folder in ("cli", "core", "configs", "inputs", "runners/generate", "runners/protocols")
        for path in (ROOT / folder).glob("*.py")
    ]
    paths += [ROOT / name for name in ("frontend/remote.py", "frontend/keep_alive.py", "launch/cluster/actor.py")]
    modules = ["vlm." + ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    script = f"import sys, {', '.join(modules)}; from vlm import *; print(*sys.modules)"
    loaded = run_process(sys.executable, "-c", script).stdout.split()
    assert "vlm.inputs.decode" in loaded
    assert not {"torch", "transformers"} & set(loaded)


def test_the_flag_reference_is_current():
    generated = run_process(sys.executable, ROOT / "scripts/flag_reference.py").stdout
    assert generated == (ROOT / "docs/flags.md").read_text(), "run: make docs"


def test_an_ascend_host_keeps_its_own_torch(tmp_path, monkeypatch):
    specification = importlib.util.spec_from_file_location("install", ROOT / "scripts/install.py")
    install = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(install)
    for name in ("torch", "torch_npu"):
        (tmp_path / f"{name}-2.11.0.dist-info").mkdir()
        (tmp_path / f"{name}-2.11.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 2.11.0+cpu\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert install.is_ascend_host()
    assert install.keep_system_torch(tmp_path, ["torch==2.13.0", "typer==1"]) == ["torch==2.11.0+cpu", "typer==1"]
    assert (tmp_path / "system-torch.pth").read_text() == f"{tmp_path}\n"
