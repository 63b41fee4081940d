"""Optional packages: which one a failure is about, and how to get it."""

import importlib
import importlib.util
import re
import sys
from functools import cache

from vlm.core.errors import SettingsError, summary

_QUANTISERS = {
    "awq": "gptqmodel",
    "gptq": "gptqmodel",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed_tensors",
    "torchao": "torchao",
    "hqq": "hqq",
}
_MATCHING_TORCHVISION = "Install the torchvision that was built for your torch, from the same index."


@cache
def hide_broken_torchvision() -> str | None:
    """Hides a torchvision that fails to import, and returns why it does. It would break every processor."""
    if importlib.util.find_spec("torchvision") is None:
        return None
    try:
        importlib.import_module("torchvision")
    except Exception as error:
        sys.modules["torchvision"] = None  # type: ignore[assignment]
        return summary(error)
    return None


def missing_package(error: BaseException) -> str | None:
    """Returns advice, if this error comes from a package that is not there."""
    if "torchvision" in str(error).lower():
        if problem := hide_broken_torchvision():
            return f"It needs torchvision, which is installed but does not import ({problem}). {_MATCHING_TORCHVISION}"
        if importlib.util.find_spec("torchvision") is None:
            return f"It needs torchvision. {_MATCHING_TORCHVISION}"
    if not isinstance(error, ImportError):
        return None
    named = re.search(r"pip install (?:-\S+ )*['\"`]?([\w.-]+(?: [\w.-]+(?=[ `]))*)|No module named '(\w+)", str(error))
    return f"It needs a package that is not installed: pip install {named[1] or named[2]}" if named else None


def require_quantiser(name: str, method: str, reason: str) -> None:
    """Raises a SettingsError unless transformers has the package for a scheme that we do not unpack."""
    if (package := _QUANTISERS.get(method)) and importlib.util.find_spec(package):
        return
    remedy = "Use a copy in AWQ, GPTQ, FP8 or compressed-tensors, or the 16-bit one with --quantization int8."
    if package:
        remedy += f" Or let transformers try it, on a slower route: pip install {package.replace('_', '-')}"
    raise SettingsError(f"Cannot load '{name}': {reason}, which vlm does not read. {remedy}")
