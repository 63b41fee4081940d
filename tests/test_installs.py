"""What each documented install resolves to, by uv's dry run against the package index that pip uses.

PyTorch's own indexes are stood in for by wheels that hold only metadata.
"""

import os
import sys
import zipfile

import pytest

from tests.support.helpers import ROOT, run_process

pytestmark = pytest.mark.full
LINUX = ("x86_64-manylinux_2_28", "aarch64-manylinux_2_28")


def resolved(platform, *options):
    asked = run_process(sys.executable, "-m", "pip", "config", "get", "global.index-url").stdout.strip()
    index = os.environ.get("PIP_INDEX_URL") or asked
    command = ["pip", "compile", "pyproject.toml", "-c", "constraints.txt", "--python-version", "3.11", "--no-annotate"]
    command += [
        "--python-platform",
        platform,
        "--system-certs",
        *(["--default-index", index] if index else []),
        *options,
    ]
    done = run_process(
        sys.executable, "-m", "uv", *command, cwd=ROOT, env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    )
    return dict(line.split("==") for line in done.stdout.splitlines() if "==" in line and line[0] != "#"), done.stderr


def torch_build(folder, build):
    with zipfile.ZipFile(folder / f"torch-2.13.0+{build}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            f"torch-2.13.0+{build}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: 2.13.0+{build}\n"
        )
    return "--find-links", folder


@pytest.mark.parametrize("platform", [*LINUX, "aarch64-apple-darwin"])
def test_the_default_is_cuda_13_on_linux_and_mps_on_a_mac(platform):
    pins, problem = resolved(platform)
    assert pins.get("torch", "").partition("+")[0] == "2.13.0", problem
    assert ("nvidia-cudnn-cu13" in pins, "triton" in pins) == (platform in LINUX,) * 2


@pytest.mark.parametrize("build", ["cpu", "cu126"])
def test_another_index_gives_its_own_torch(tmp_path, build):
    pins, problem = resolved(LINUX[0], *torch_build(tmp_path, build))
    assert (pins.get("torch"), "nvidia-cudnn-cu13" in pins) == (f"2.13.0+{build}", False), problem


@pytest.mark.parametrize("platform", LINUX)
def test_ascend_gets_the_cpu_build_or_a_refusal_and_never_cuda(tmp_path, platform):
    pins, problem = resolved(platform, "--extra", "npu")
    assert pins.get("torch") == "2.13.0+cpu" or (not pins and "2.13.0+cpu" in problem)
    pins, problem = resolved(platform, "--extra", "npu", *torch_build(tmp_path, "cpu"))
    assert (pins.get("torch"), pins.get("torch-npu")) == ("2.13.0+cpu", "2.13.0"), problem
    assert not [name for name in pins if name.startswith("nvidia")]
