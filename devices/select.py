"""Chooses the device to run on."""

import logging
from typing import Any

import torch

from vlm.core.errors import DeviceError
from vlm.devices.base import Device, Missing
from vlm.devices.cpu.device import Cpu
from vlm.devices.cuda import Cuda
from vlm.devices.mps import Mps
from vlm.devices.npu import Npu, import_torch_npu
from vlm.devices.spec import DeviceSpec

logger = logging.getLogger(__name__)

KINDS: dict[str, type[Device]] = {"cuda": Cuda, "npu": Npu, "mps": Mps, "cpu": Cpu}


def select_device(spec: DeviceSpec, cpu_fallback: bool) -> Device:
    import_torch_npu()
    if spec.kind == "auto":
        return _first_present(cpu_fallback)
    try:
        present = KINDS[spec.kind].count()
    except Missing as reason:
        if not cpu_fallback:
            raise DeviceError(f"No {spec.kind} device: {reason}.") from None
        logger.warning("No %s device: %s. Running on the CPU (--no-cpu-fallback stops instead).", spec.kind, reason)
        return Cpu()
    if spec.index >= present:
        indices = f"only {spec.kind}:0" if present == 1 else f"{spec.kind}:0 to {spec.kind}:{present - 1}"
        raise DeviceError(f"There is no {spec.kind}:{spec.index}. This machine has {indices}.")
    return KINDS[spec.kind](spec.index)


def _first_present(cpu_fallback: bool) -> Device:
    for kind in (Cuda, Npu, Mps):
        try:
            kind.count()
        except Missing:
            continue
        return kind()
    if not cpu_fallback:
        raise DeviceError("No accelerator was found, and the CPU fallback is off. `vlm devices` says why.")
    return Cpu()


def survey() -> dict[str, Any]:
    """What `vlm devices` shows."""
    present: list[Device] = []
    missing = {}
    for name, kind in KINDS.items():
        try:
            present += map(kind, range(kind.count()))
        except Missing as reason:
            missing[name] = str(reason)
    devices = [
        {
            "device": str(device),
            "kind": device.kind,
            "name": device.name(),
            "free_bytes": (memory := device.memory()).free,
            "total_bytes": memory.total,
            "dtypes": device.dtypes(),
            "kernels": device.kernel_names()[0],
            "available_kernels": device.kernel_names(),
            "note": device.kernel_note(),
        }
        for device in present
    ]
    return {"auto": str(present[0]), "torch": str(torch.__version__), "devices": devices, "missing": missing}
