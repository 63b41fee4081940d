"""Chooses the devices to run on."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from vlm.configs.settings import Settings
from vlm.core.errors import DeviceError, SettingsError
from vlm.devices.base import Device, Missing
from vlm.devices.checks.choosing import TYPICAL
from vlm.devices.cpu.device import Cpu
from vlm.devices.cuda.device import Cuda
from vlm.devices.mps.device import Mps
from vlm.devices.npu.device import Npu, import_torch_npu
from vlm.devices.ranks import Ranks
from vlm.devices.spec import DeviceSpec, wanted_devices

logger = logging.getLogger(__name__)

KINDS: dict[str, type[Device]] = {"cuda": Cuda, "npu": Npu, "mps": Mps, "cpu": Cpu}


@dataclass(frozen=True)
class Selection:
    """The devices that a run will use."""

    devices: list[Device]
    ranks: int | None  # the devices that one model is split over; None until the model's size decides

    def replicas(self, fits_one: bool, is_fused: bool = True) -> list[list[Device]]:
        """Groups the devices by replica. Only the fused route splits layers, which needs devices of one kind."""
        size = self.ranks or (1 if fits_one or (is_fused and not _can_split(self.devices)) else len(self.devices))
        groups = [self.devices[start : start + size] for start in range(0, len(self.devices), size)]
        for group in groups:
            if is_fused and size > 1 and not _can_split(group):
                remedy = "use one kind of device, or --route paged to spread whole layers"
                raise SettingsError(f"One model cannot be split over {', '.join(map(str, group))}: {remedy}.")
        return groups


def _can_split(devices: list[Device]) -> bool:
    return len({device.kind for device in devices}) == 1 and devices[0].collectives is not None


def select_devices(settings: Settings) -> Selection:
    import_torch_npu()
    specs, ranks = wanted_devices(settings)
    if specs[0].kind == "auto":
        kind = _first_present(settings.cpu_fallback)
        specs = [DeviceSpec(kind, spec.index) for spec in specs]
    for kind in dict.fromkeys(spec.kind for spec in specs):
        try:
            KINDS[kind].count()
        except Missing as reason:
            if not settings.cpu_fallback:
                raise DeviceError(f"No {kind} device: {reason}.") from None
            specs, ranks = [spec for spec in specs if spec.kind != kind] or [DeviceSpec("cpu")], 1
            rest = "the CPU" if specs[0].kind == "cpu" else "the other devices"
            logger.warning("No %s device: %s. Running on %s (--no-cpu-fallback stops instead).", kind, reason, rest)
    shares = sum(spec.kind == "cpu" for spec in specs)
    return Selection([_device(spec, shares) for spec in specs], ranks)


def _device(spec: DeviceSpec, cpu_shares: int) -> Device:
    present = cpu_shares if spec.kind == "cpu" else KINDS[spec.kind].count()
    if spec.index >= present:
        indices = f"only {spec.kind}:0" if present == 1 else f"{spec.kind}:0 to {spec.kind}:{present - 1}"
        hint = " To share out the cores, list cpu:0,cpu:1 and so on." if spec.kind == "cpu" else ""
        raise DeviceError(f"There is no {spec.kind}:{spec.index}. This machine has {indices}.{hint}")
    return Cpu(spec.index, cpu_shares) if spec.kind == "cpu" else KINDS[spec.kind](spec.index)


def _first_present(cpu_fallback: bool) -> str:
    faults = []
    for name, kind in KINDS.items():
        try:
            kind.count()
            break
        except Missing as reason:
            if reason.has_hardware:
                faults.append(f"This machine has a {name} device that cannot be used: {reason}.")
    if name == "cpu" and not cpu_fallback:
        raise DeviceError(
            " ".join(faults) or "No accelerator was found, and the CPU fallback is off. `vlm devices` says why."
        )
    for fault in faults:
        logger.warning("%s Running on %s. To choose that, set --devices %s.", fault, name, name)
    return name


def survey() -> dict[str, Any]:
    """Returns what `vlm devices` shows."""
    present: list[Device] = []
    missing = {}
    for name, kind in KINDS.items():
        try:
            present += map(kind, range(kind.count()))
        except Missing as reason:
            missing[name] = str(reason)
    checked: dict[str, dict[str, Any]] = {}  # identical cards are checked once
    devices = []
    for device in present:
        memory, name = device.memory(), device.name()
        if name not in checked:
            checked[name] = _checked_kernels(device)
        facts = {"device": str(device), "kind": device.kind, "name": name, "dtypes": device.dtypes()}
        devices.append(facts | {"free_bytes": memory.free, "total_bytes": memory.total} | checked[name])
    return {"auto": str(present[0]), "torch": str(torch.__version__), "devices": devices, "missing": missing}


def _checked_kernels(device: Device) -> dict[str, Any]:
    """What passes the start-up check at a typical model's shapes."""
    facts: dict[str, Any] = {"available_kernels": device.kernel_names(), "note": device.kernel_note()}
    facts["faster_arithmetic"] = device.faster_arithmetic()
    try:
        device.activate(None)
        kernels = device.kernels(Settings(), None)
        shapes = replace(TYPICAL, block_size=device.limits.block_size)
        device.check_kernels(kernels, Settings(tune_kernels=False), shapes, Ranks())
        return facts | {"kernels": kernels.name, "operations": kernels.operation_names}
    except Exception as error:  # the other devices are still worth listing
        return facts | {"kernels": "none", "operations": {}, "note": str(error).rstrip(".")}
