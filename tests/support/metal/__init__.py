"""Stands in for torch.mps.compile_shader: it compiles Metal source as C++, and runs it on CPU tensors."""

import ctypes
import re
import subprocess
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch


def compile_shader(source):
    names = re.findall(r"kernel void (\w+)", source)
    for name in names:
        source += (
            f'extern "C" bool run_{name}(void** given, uint3* threads) {{ return launch<{name}>(given, *threads); }}'
        )
    with TemporaryDirectory() as folder:
        flags = [
            "-std=c++17",
            "-O1",
            "-U_FORTIFY_SOURCE",
            "-fcf-protection=none",
            "-Wno-attributes",
            "-shared",
            "-fPIC",
        ]
        command = ["c++", *flags, "-I", Path(__file__).parent, "-x", "c++", "-", "-o", f"{folder}/shader.so"]
        subprocess.run(command, input=source, text=True, check=True)
        library = ctypes.CDLL(f"{folder}/shader.so")
    return SimpleNamespace(**{name: partial(_launch, library[f"run_{name}"]) for name in names})


def _launch(*arguments, **options):
    call(*arguments, **options)  # which a test may replace


def call(function, *arguments, threads, group_size):
    """As torch does, it passes an int in 64 bits and a float in 32."""
    assert group_size == (32, 1, 1) and threads[0] % 32 == 0
    assert all(one.is_contiguous() for one in arguments if torch.is_tensor(one))
    held = [{int: ctypes.c_int64, float: ctypes.c_float}.get(type(one), lambda same: same)(one) for one in arguments]
    addresses = [one.data_ptr() if torch.is_tensor(one) else ctypes.addressof(one) for one in held]
    function.restype = ctypes.c_bool
    assert function((ctypes.c_void_p * (len(held) + 1))(*addresses), (ctypes.c_uint * 3)(*threads))
