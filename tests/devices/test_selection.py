"""Choosing devices and dtypes. The accelerators here are stand-ins for torch's probes."""

import json
import os
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from tests.support.helpers import VLM, greedy, run_process
from vlm import LLM, DeviceError, SettingsError
from vlm.configs.settings import Settings
from vlm.devices import hardware, host
from vlm.devices.cpu import library
from vlm.devices.cpu.device import Cpu
from vlm.devices.cuda.device import Cuda
from vlm.devices.host import Memory
from vlm.devices.mps.device import Mps
from vlm.devices.npu import device as npu
from vlm.devices.select import select_devices, survey
from vlm.devices.spec import DeviceSpec, parse_devices


def choose(text, cpu_fallback=True):
    (device,) = select_devices(Settings(devices=text, cpu_fallback=cpu_fallback)).devices
    return device


@pytest.fixture(autouse=True)
def no_accelerators(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(hardware, "has_apple_silicon", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(npu, "import_torch_npu", lambda: "torch-npu is not installed")


def add_npus(monkeypatch, count=2, soc=221):
    probes = {"device_count": count, "get_soc_version": soc, "get_device_name": "Ascend", "mem_get_info": (5, 6)}
    module = SimpleNamespace(**{name: lambda *_, value=value: value for name, value in probes.items()})
    monkeypatch.setattr(npu, "import_torch_npu", lambda: None)
    monkeypatch.setattr(npu, "_npu", lambda: module)


def add_gpu(monkeypatch, capability=(8, 0)):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    probes = {"is_available": True, "device_count": 1, "get_device_capability": capability, "get_device_name": "GPU"}
    for name, value in (probes | {"mem_get_info": (3, 4)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)


def test_parsing():
    assert parse_devices(" NPU:1, npu") == [DeviceSpec("npu", 1), DeviceSpec("npu", 0)]
    for text, message in [
        ("gpu:0", "did you mean 'cuda'"),
        ("npu:x", "must be a number"),
        ("npu:-1", "must be a number"),
        ("cuda,", "Unknown device"),
        ("auto,cpu", "part of a list"),
        ("cpu,cpu:0", "twice"),
    ]:
        with pytest.raises(SettingsError, match=message):
            parse_devices(text)


def test_auto_takes_the_first_kind_that_is_present(monkeypatch):
    assert str(choose("auto")) == "cpu"
    with pytest.raises(DeviceError, match="No accelerator"):
        choose("auto", cpu_fallback=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert str(choose("auto")) == "mps:0"
    add_npus(monkeypatch)
    assert str(choose("auto")) == "npu:0"
    add_gpu(monkeypatch)
    assert str(choose("auto")) == "cuda:0"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"dev/nvidia0": ""}, "built without CUDA"),
        ({"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/class": "0x030200\n"}, "without CUDA"),
        ({"dev/davinci3": ""}, "torch-npu is not installed"),
        ({"sys/bus/pci/devices/1/vendor": "0x19e5\n", "sys/bus/pci/devices/1/class": "0x020000\n"}, None),
    ],
)
def test_auto_says_so_when_an_accelerator_is_there_but_not_set_up(tmp_path, caplog, files, cause):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert str(choose("cpu")) == "cpu" and not caplog.text
    assert str(choose("auto")) == "cpu"
    assert [cause in record.message for record in caplog.records] == [True] * bool(cause)
    with pytest.raises(DeviceError, match=cause or "No accelerator"):
        choose("auto", cpu_fallback=False)


def test_an_old_driver_is_named_unless_the_cards_are_hidden_on_purpose(monkeypatch, caplog):
    monkeypatch.setattr(hardware, "has_nvidia", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old.", stacklevel=1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (str(choose("auto")), caplog.text) == ("cpu", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert str(choose("auto")) == "cpu"
    assert "too old; this torch is built for CUDA 13, which needs driver 580" in caplog.text


@pytest.mark.parametrize(
    ("capability", "built", "is_faulty"),
    [
        ((8, 9), "sm_80 sm_90", False),
        ((12, 0), "sm_80 sm_90a", True),
        ((12, 0), "compute_90", False),
        ((7, 0), "sm_75", True),
    ],
)
def test_a_torch_without_code_for_the_card_is_a_fault(monkeypatch, capability, built, is_faulty):
    add_gpu(monkeypatch, capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setenv("PATH", "")
    faults = " ".join(Cuda().faults())
    assert ("no code for sm_" in faults, "needs a C compiler" in faults) == (is_faulty, True)


@pytest.mark.parametrize(("soc", "has_bfloat16"), [(104, False), (202, False), (221, True), (241, False), (253, True)])
def test_which_ascend_chips_have_bfloat16(monkeypatch, soc, has_bfloat16):
    add_npus(monkeypatch, soc=soc)
    assert ("bfloat16" in choose("npu").dtypes()) == has_bfloat16


def test_a_missing_kind_falls_back_and_a_wrong_index_never_does(monkeypatch, caplog):
    assert str(choose("npu:3")) == "cpu"
    assert ["torch-npu is not installed" in record.message for record in caplog.records] == [True]
    with pytest.raises(DeviceError, match="torch-npu is not installed"):
        choose("npu:3", cpu_fallback=False)
    add_npus(monkeypatch)
    assert str(choose("npu:1")) == "npu:1"
    with pytest.raises(DeviceError, match="npu:0 to npu:1"):
        choose("npu:3")


@pytest.mark.parametrize(
    ("settings", "if_it_fits", "if_not"),
    [
        ({"devices": "npu:1,npu:3"}, "npu:1 npu:3", "npu:1+npu:3"),
        ({"tensor_parallel_size": 2, "dp_size": 2}, "npu:0+npu:1 npu:2+npu:3", None),
        ({"devices": "npu", "dp_size": 2}, "npu:0 npu:1", None),
        ({"devices": "npu:0,npu:1,npu:2,npu:3", "dp_size": 2}, "npu:0+npu:1 npu:2+npu:3", None),
        ({"devices": "npu:0,npu:1", "tensor_parallel_size": 1}, "npu:0 npu:1", None),
        ({"devices": "npu:0,cpu"}, "npu:0 cpu", None),
        ({"devices": "cpu", "tensor_parallel_size": 2}, "cpu:0+cpu:1", None),
        ({"devices": "cuda:0,cuda:1", "tensor_parallel_size": 2}, "cpu", None),
        ({"devices": "cuda:0,cpu"}, "cpu", None),
    ],
)
def test_replicas_and_ranks(monkeypatch, settings, if_it_fits, if_not):
    add_npus(monkeypatch, count=4)
    selection = select_devices(Settings(**settings))
    plans = [" ".join("+".join(map(str, group)) for group in selection.replicas(fits)) for fits in (True, False)]
    assert plans == [if_it_fits, if_not or if_it_fits]


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"devices": "npu:0", "tensor_parallel_size": 2}, SettingsError, "List 2 devices"),
        ({"devices": "npu:0,cpu", "tensor_parallel_size": 2}, SettingsError, "one kind"),
        ({"tensor_parallel_size": 4}, DeviceError, "no npu:2"),
        ({"devices": "cpu:1"}, DeviceError, "cpu:0,cpu:1"),
    ],
)
def test_impossible_arrangements(monkeypatch, settings, error, cause):
    add_npus(monkeypatch)
    with pytest.raises(error, match=cause):
        select_devices(Settings(**settings)).replicas(fits_one=True)


def test_survey(monkeypatch):
    add_npus(monkeypatch, soc=202)
    found = survey()
    assert [device["device"] for device in found["devices"]] == ["npu:0", "npu:1", "cpu"]
    assert (found["auto"], found["devices"][0]["dtypes"]) == ("npu:0", ("float32", "float16"))
    assert list(found["missing"]) == ["cuda", "mps"]


@pytest.mark.parametrize(
    ("capability", "wanted", "checkpoint", "chosen"),
    [
        ((8, 0), "auto", "bfloat16", torch.bfloat16),
        ((8, 0), "auto", "float16", torch.float16),
        ((8, 0), "auto", "float32", torch.bfloat16),
        ((8, 0), "float32", "bfloat16", torch.float32),
        ((7, 5), "auto", "bfloat16", torch.float16),
        ((7, 5), "auto", None, torch.float16),
    ],
)
def test_dtype_choice(monkeypatch, capability, wanted, checkpoint, chosen):
    add_gpu(monkeypatch, capability)
    assert Cuda().kernels(Settings(dtype=wanted), checkpoint).dtype == chosen
    assert Cpu().kernels(Settings(dtype=wanted), checkpoint).dtype == torch.float32


def test_what_a_device_lacks_is_refused(monkeypatch):
    add_gpu(monkeypatch, (7, 5))
    with pytest.raises(SettingsError, match="has no bfloat16"):
        Cuda().kernels(Settings(dtype="bfloat16"), None)
    with pytest.raises(SettingsError, match="'avx2' cannot run on mps:0"):
        Mps().kernels(Settings(kernels="avx2"), None)
    with pytest.raises(SettingsError, match="has no kv_cache_dtype fp8"):
        Mps().kernels(Settings(kv_cache_dtype="fp8"), None)


def test_without_compiled_kernels_the_reference_runs_and_says_so(tiny_text, text_llm, monkeypatch, caplog):
    monkeypatch.setattr(library, "native_module", lambda: None)
    assert "were not built" in survey()["devices"][0]["note"]
    with LLM(tiny_text) as llm:
        (ours,) = llm.generate("Hello", greedy())
    monkeypatch.undo()
    assert "were not built" in caplog.text
    assert ours.outputs == text_llm.generate("Hello", greedy())[0].outputs


def test_a_model_that_cannot_fit_is_refused_before_it_loads(tiny_text, monkeypatch):
    monkeypatch.setattr(Cpu, "memory", lambda _: Memory(1024, 2048))
    with pytest.raises(DeviceError, match=r"The weights need \d+ KiB.*1 KiB free"):
        LLM(tiny_text)


def test_a_broken_torch_npu_is_explained_and_the_cpu_still_runs(tiny_qwen, tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    metadata = tmp_path / "torch_npu-2.13.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: torch-npu\nVersion: 2.13.0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TORCH_")} | {"PYTHONPATH": str(tmp_path)}
    assert run_process(sys.executable, "-c", "import torch", env=environment).returncode == 1
    done = run_process(
        VLM, "generate", "Hi", "-m", tiny_qwen, "-d", "npu", "--max-tokens", 2, "--json", env=environment
    )
    assert "source its set_env.sh" in done.stderr
    assert json.loads(done.stdout)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app", {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000", "pod/memory.max": "1000"}),
        (
            "2:cpu,cpuacct:/a\n1:memory:/a",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "1000",
            },
        ),
    ],
)
def test_container_limits(tmp_path, monkeypatch, membership, files):
    usage = {"pod/memory.stat": "anon 300\nfile 600", "memory/a/memory.stat": "total_rss 300", "self": membership}
    for name, content in (files | usage).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "self")
    assert (host.usable_cores(), host.host_memory()) == (1, Memory(700, 1000))
