import io
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

if "TEST_DEVICE" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, and transformers may import Triton

from vlm.devices.npu.device import import_torch_npu  # noqa: E402

import_torch_npu()

import torch  # noqa: E402

from tests.support import tiny  # noqa: E402
from vlm import LLM  # noqa: E402
from vlm.cli.main import run  # noqa: E402
from vlm.core.notices import warn_once  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("VLM_")]:
    del os.environ[variable]
os.environ["VLM_DEVICES"] = "cpu"  # the expected values are those of float32
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core runs tests already, and teams of threads would only wait for each other.
    os.environ |= {"VLM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded_tensors():
    """Or they would depend on which tests this process ran before."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_warnings():
    """Each is given once in a process, and an earlier test may have had it."""
    warn_once.__self__._told.clear()


@pytest.fixture(autouse=True)
def usual_log_level():
    """A command that ran in this process for an earlier test has changed it."""
    logging.getLogger("vlm").setLevel(logging.NOTSET)


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    os.environ["VLM_WEIGHT_CACHE_DIR"] = str(tmp_path_factory.mktemp("rounded"))
    os.environ["HF_HOME"] = constants.HF_HOME  # which would follow the next one
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    os.environ.setdefault("KERNEL_CACHE_DIR", str(usual / "vlm/kernels"))  # or the wheel's test would compile again
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    return tiny.make_qwen_vl(tmp_path_factory.mktemp("qwen2_5_vl"))


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory):
    return tiny.make_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def tiny_text(tmp_path_factory):
    return tiny.make_text_model(tmp_path_factory.mktemp("qwen2"), "qwen2")


@pytest.fixture(scope="session")
def old_llama(tmp_path_factory):
    return tiny.make_llama_of_2023(tmp_path_factory.mktemp("llama_2023"))


@pytest.fixture(scope="module")
def qwen_llm(tiny_qwen):
    with LLM(tiny_qwen) as llm:
        yield llm


@pytest.fixture(scope="module")
def text_llm(tiny_text):
    with LLM(tiny_text) as llm:
        yield llm


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command line in this process, which spares each test the import of torch."""

    def invoke(*arguments, stdin=b""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        code = run(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    yield invoke
    logging.getLogger("vlm").handlers.clear()
