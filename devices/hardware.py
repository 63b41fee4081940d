"""Signs that a machine has an accelerator, which show even when its software is not set up."""

import platform
import sys
from pathlib import Path

ROOT = Path("/")
_NVIDIA, _HUAWEI = "0x10de", "0x19e5"
_DISPLAY, _ACCELERATOR = "0x03", "0x12"  # PCI classes


def has_nvidia() -> bool:
    nodes = ("dev/nvidia[0-9]*", "proc/driver/nvidia/gpus/*", "usr/lib/wsl/lib/libcuda.so*")
    return _any_exists(*nodes) or _has_pci(_NVIDIA, _DISPLAY)


def has_ascend() -> bool:
    return _any_exists("dev/davinci[0-9]*") or _has_pci(_HUAWEI, _ACCELERATOR)


def has_apple_silicon() -> bool:
    # Under Rosetta the machine is said to be x86_64, but the kernel's version still tells.
    return sys.platform == "darwin" and "ARM64" in platform.version().upper()


def likely_accelerator(wanted: str) -> str | None:
    """Returns the kind of accelerator that `wanted`, which may be auto, will probably come to."""
    # A card that only its bus shows, as in a container that was not given it, will not be used.
    signs = {"cuda": _any_exists("dev/nvidiactl", "dev/dxg"), "npu": _any_exists("dev/davinci_manager")}
    signs["mps"] = has_apple_silicon()
    return next((kind for kind, is_there in signs.items() if is_there and wanted in ("auto", kind)), None)


def driver_version(path: str) -> str:
    """Returns a driver's own account of its version, or nothing where the system does not show it."""
    try:
        return (ROOT / path).read_text()
    except OSError:
        return ""


def _any_exists(*patterns: str) -> bool:
    return any(any(ROOT.glob(pattern)) for pattern in patterns)


def _has_pci(vendor: str, kind: str) -> bool:
    try:
        cards = (
            path.parent for path in ROOT.glob("sys/bus/pci/devices/*/vendor") if path.read_text().strip() == vendor
        )
        return any((card / "class").read_text().startswith(kind) for card in cards)
    except OSError:
        return False
