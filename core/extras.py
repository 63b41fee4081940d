"""Packages that only some commands need."""

from importlib.util import find_spec

from vlm.core.errors import SettingsError

_MODULES = {"parquet": ("pyarrow", "pyarrow")}


def require_extra(extra: str, purpose: str) -> None:
    """Raises unless the extra is installed. It imports nothing."""
    module, package = _MODULES[extra]
    if find_spec(module) is None:
        raise SettingsError(f"{purpose} needs {package}. Run: pip install {package}")
