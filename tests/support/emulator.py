"""The kernels cross-compiled for AArch64 and run under qemu-user, behind the same interface as the native ones."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support.helpers import ROOT
from vlm.devices.cpu.library import Library

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
SHARED_BYTES = 2**33  # a sparse file


class EmulatedLibrary(Library):
    """Each tensor whose address is asked for gets a twin in the shared file, synchronised around every call."""

    def __init__(self, version, process, shared):
        super().__init__(version)
        self._process, self._shared = process, shared
        self._base, self._used, self._twins = int(process.stdout.readline()), 4096, {}

    def instructions(self):
        return "emulated", None

    def address(self, tensor):
        storage = tensor.untyped_storage()
        key = StorageWeakRef(storage)
        if key not in self._twins:
            self._twins[key] = self._used
            self._used += storage.nbytes() + -storage.nbytes() % 64
        return self._base + self._twins[key] + tensor.data_ptr() - storage.data_ptr()

    def call(self, operation, arguments):
        self._twins = {key: offset for key, offset in self._twins.items() if not key.expired()}
        pairs = []
        for key, offset in self._twins.items():
            own = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_with_weak_ptr(key.cdata))
            pairs.append((own, self._shared[offset : offset + len(own)].copy_(own)))
        packed = bytearray(arguments)
        self._shared[: len(packed)] = torch.frombuffer(packed, dtype=torch.uint8)
        print(self.version, operation, len(packed), file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "1\n"
        for own, twin in pairs:
            own.copy_(twin)


@contextmanager
def emulated_neon(folder):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.fail(f"This needs {COMPILER} and {EMULATOR}: apt-get install g++-aarch64-linux-gnu qemu-user")
    native, program, shared = ROOT / "devices/cpu/native", folder / "kernels", folder / "shared"
    sources = [Path(__file__).with_suffix(".cpp"), *(p for p in native.glob("*.cpp") if p.name != "module.cpp")]
    flags = ["-std=c++17", "-O3", "-ffp-contract=off", "-Wall", "-Werror", "-static", "-pthread"]
    subprocess.run([COMPILER, *flags, f"-I{native}", *sources, "-o", program], check=True)
    with shared.open("wb") as file:
        file.truncate(SHARED_BYTES)
    memory = torch.from_file(str(shared), shared=True, size=SHARED_BYTES, dtype=torch.uint8)
    with subprocess.Popen(
        [EMULATOR, program, shared], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield EmulatedLibrary("neon", process, memory)
    shared.unlink()
