"""Stands in for torch-npu, in a process that has this folder's parent on its path.

It checks placement and the documented contracts. It says nothing of real kernels' numerics, asynchrony or speed.
"""

import os
import zipfile
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import yaml

from . import contracts, device, graphs

state = SimpleNamespace(soc=221, jit_compile=True)
_MEMORY = 2**27

device.install(
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    set_device=lambda index: None,
    get_device_name=lambda index=0: "Ascend910B2",
    get_soc_version=lambda: state.soc,
    get_device_properties=lambda index: SimpleNamespace(total_memory=_MEMORY),
    mem_get_info=lambda index: (_MEMORY, _MEMORY),
    empty_cache=lambda: None,
    set_compile_mode=lambda jit_compile: setattr(state, "jit_compile", jit_compile),
    Stream=graphs.Stream,
    current_stream=graphs.Stream,
    stream=lambda stream: nullcontext(),
    Event=graphs.Event,
    NPUGraph=graphs.NPUGraph,
    graph=graphs.graph,
)
contracts.state = state

# The real wheel's schemas, so that torch refuses a wrong name, order or type of argument.
with zipfile.ZipFile(os.environ["TORCH_NPU_WHEEL"]) as _wheel:
    _listing = yaml.load(_wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"), yaml.CSafeLoader)
_schemas = {entry["func"].partition("(")[0]: entry["func"] for entry in _listing["custom"]}
_library = torch.library.Library("npu", "DEF")
for _name in [name for name in vars(contracts) if name.startswith("npu_")]:
    _library.define(_schemas[_name])
    _library.impl(_name, getattr(contracts, _name), "CPU")
    globals()[_name] = getattr(torch.ops.npu, _name)

npu_fusion_attention = None  # transformers imports the name
