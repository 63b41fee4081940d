"""Compiles the launches that the start-up check makes, for real GPUs but without one. Prints what it built.

Run it with the capabilities, such as 80 90. With --options first, it takes every value of every option. It needs a
process of its own, since a kernel that is defined for the interpreter cannot be compiled.
"""

import json
import re
import subprocess
import sys
from dataclasses import replace
from tempfile import NamedTemporaryFile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from vlm.devices.checks.choosing import TYPICAL
from vlm.devices.checks.trials import Trial
from vlm.devices.cuda.device import Cuda
from vlm.devices.kernels import GRAPHS, Kernels
from vlm.devices.layers import DeltaHeads, Heads
from vlm.devices.scaled import FP8

WITH_OPTIONS = sys.argv[1] == "--options"
launches = {}


def note(kernel, *args, grid, warmup, **options):
    named = list(zip(kernel.params, args, strict=True))
    signature = {p.name: "constexpr" if p.is_constexpr else mangle_type(value) for p, value in named}
    constants = {p.name: value for p, value in named if p.is_constexpr}
    # A launch tells the compiler which pointers and strides divide by 16, and that changes how it uses shared memory.
    numbers = [v.data_ptr() if torch.is_tensor(v) else v if type(v) is int else 1 for _, v in named]
    aligned = [p for (p, _), n in zip(named, numbers, strict=True) if n % 16 == 0 and not p.do_not_specialize]
    hints = {(p.num,): [["tt.divisibility", 16]] for p in aligned if not p.is_constexpr}
    launches[repr((kernel.__name__, signature, constants, options))] = (
        ASTSource(kernel, signature, constants, hints),
        options,
    )


def try_out(capability, dtype, shapes, *names):
    card = Cuda()
    card.capability, card._recorder = lambda: divmod(capability, 10), lambda: None
    if shapes.byte_arithmetic and shapes.byte_arithmetic not in card.byte_formats():
        return
    for name, (candidate,) in card._fused_operations(shapes, dtype).items():
        if name in GRAPHS or (name not in names if names else name.startswith("scale")):
            continue
        own = candidate.options.items() if WITH_OPTIONS else ()
        others = [{option: at} for option, values in own for at in range(1, len(values)) if type(values[at]) is not str]
        for choices in ({}, *others):
            kernels = Kernels(torch.device("cpu"), dtype, grow_cache=False).using(**{name: candidate.given(choices)})
            Trial(kernels, shapes, dtype).run(name)


def described(source, options, capability, constants):
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    facts = {"name": source.name, "sm": capability, "shared": kernel.metadata.shared, "launch": constants}
    return facts | {"mma": "mma" in kernel.asm["ptx"], "spills": int(re.search(r"STACK:(\d+)", usage)[1])}


JITFunction.run = note
built = []
for capability in map(int, sys.argv[1 + WITH_OPTIONS :]):
    launches.clear()
    half = torch.bfloat16 if capability >= 80 else torch.float16
    shapes = replace(TYPICAL, has_windows=False, delta_heads=DeltaHeads(16, 32, 128, 128, 4), is_prequantised=True)
    try_out(capability, half, shapes)
    try_out(capability, half, replace(shapes, cache_dtype=FP8), "kv_write", "attention")
    for format in ("int8", "float8"):
        in_bytes = replace(shapes, byte_arithmetic=format, is_prequantised=format == "float8")
        try_out(capability, half, in_bytes, "scale_rows", "scaled_linear", "grouped_matmul")
    try_out(capability, torch.float16, replace(shapes, heads=Heads(8, 1, 256)), "attention")
    built += [described(*launch, capability, constants) for constants, launch in launches.items()]
print(json.dumps(built))
