"""Compiles every launch that the start-up check makes, for real GPUs but without one. Prints what it built.

It needs a process of its own, since a kernel defined for the interpreter cannot be compiled.
"""

import json
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from vlm.devices.check import TYPICAL
from vlm.devices.cuda import attention, delta_rule, elementwise, products
from vlm.devices.layers import DeltaHeads, Heads
from vlm.devices.operations import Operations
from vlm.devices.trials import Trial

launches = {}


def note(kernel, *args, grid, warmup, **options):
    named = list(zip(kernel.params, args, strict=True))
    signature = {p.name: "constexpr" if p.is_constexpr else mangle_type(value) for p, value in named}
    constants = {p.name: value for p, value in named if p.is_constexpr}
    # A launch tells the compiler which pointers and strides divide by 16, and that changes how it uses shared memory.
    numbers = [v.data_ptr() if torch.is_tensor(v) else v if type(v) is int else 1 for _, v in named]
    aligned = [p for (p, _), n in zip(named, numbers, strict=True) if n % 16 == 0 and not p.do_not_specialize]
    hints = {(p.num,): [["tt.divisibility", 16]] for p in aligned if not p.is_constexpr}
    launches[repr((kernel.__name__, signature, constants))] = ASTSource(kernel, signature, constants, hints), options


JITFunction.run = note
fused = Operations(
    elementwise.add_and_norm, elementwise.rotate, elementwise.swiglu, elementwise.write_kv,
    attention.TritonAttention, attention.attend_within, quantised_linear=products.multiply_quantised,
    grouped_product=products.TritonProduct, delta_rule=delta_rule.TritonRecurrence,
)  # fmt: skip
attention._BUSY_PROGRAMS = 24
for name in ("norm", "rotary", "swiglu", "kv_write", "attention", "vision_attention"):
    getattr(Trial(TYPICAL, torch.bfloat16, torch.bfloat16, torch.device("cpu")), name)(fused)
for dtype, heads in [(torch.float16, Heads(8, 1, 256)), (torch.float32, Heads(9, 3, 64))]:
    Trial(replace(TYPICAL, heads=heads), dtype, dtype, torch.device("cpu")).attention(fused)
hybrid = replace(TYPICAL, delta_heads=DeltaHeads(16, 32, 128, 128, 4), is_prequantised=True)
for name in ("quantised_linear", "grouped_product", "delta_rule"):
    getattr(Trial(hybrid, torch.bfloat16, torch.bfloat16, torch.device("cpu")), name)(fused)
built = []
for source, options in launches.values():
    for capability in (80, 90):
        kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        built.append([source.name, capability, len(kernel.asm["cubin"]), kernel.metadata.shared])
print(json.dumps(built))
