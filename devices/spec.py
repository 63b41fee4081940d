"""Parses `--devices`, without torch."""

import re
from dataclasses import dataclass

from vlm.configs.settings import DEVICE_KINDS, Settings
from vlm.core.errors import SettingsError, nearest

CLUSTER_RESOURCES = {"cuda": "GPU", "npu": "NPU", "cpu": "CPU"}  # Ray's names, in the order that `auto` tries them
_OTHER_NAMES = {"gpu": "cuda", "nvidia": "cuda", "ascend": "npu", "metal": "mps"}


@dataclass(frozen=True)
class DeviceSpec:
    """One entry of --devices."""

    kind: str  # or "auto"
    index: int = 0


def parse_devices(text: str) -> list[DeviceSpec]:
    specs = [_parse_one(word.strip().lower()) for word in text.split(",")]
    if len(specs) > 1 and DeviceSpec("auto") in specs:
        raise SettingsError(f"devices '{text}': 'auto' cannot be part of a list.")
    if len(set(specs)) < len(specs):
        raise SettingsError(f"devices '{text}' names a device twice.")
    return specs


def wanted_devices(settings: Settings) -> tuple[list[DeviceSpec], int | None]:
    """Returns the devices, and how many of them share one model, if the settings say."""
    specs, ranks, replicas = parse_devices(settings.devices), settings.tensor_parallel_size, settings.dp_size
    total = (ranks or 1) * (replicas or 1)
    if len(specs) == 1 and ":" not in settings.devices:
        specs = [DeviceSpec(specs[0].kind, index) for index in range(total)]
    if len(specs) % total or (ranks and replicas and len(specs) != total):
        sizes = {"tensor_parallel_size": ranks, "dp_size": replicas}
        given = " and ".join(f"{name} {size}" for name, size in sizes.items() if size)
        raise SettingsError(f"devices '{settings.devices}' cannot be divided by {given}. List {total} devices.")
    return specs, ranks or (len(specs) // replicas if replicas else None)


def _parse_one(word: str) -> DeviceSpec:
    kind, colon, index = word.partition(":")
    if word == "auto":
        return DeviceSpec("auto")
    if kind not in DEVICE_KINDS:
        match = _OTHER_NAMES.get(kind) or nearest(kind, DEVICE_KINDS)
        hint = f"; did you mean '{match}'?" if match else "."
        raise SettingsError(
            f"Unknown device '{word}'{hint} Use auto or one of {', '.join(DEVICE_KINDS)}, as in 'npu:0'."
        )
    if colon and not re.fullmatch("[0-9]{1,4}", index):
        raise SettingsError(f"Bad device '{word}': the index must be a number, as in '{kind}:0'.")
    return DeviceSpec(kind, int(index or 0))
