"""Expected failures. Each carries a message for people, and an exit code and a type for scripts."""

from collections.abc import Iterable
from difflib import get_close_matches


class VlmError(Exception):
    """The run failed: a download, say, or a step of the model."""

    exit_code = 1
    type = "run_error"

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # the part of a request that is at fault


class InputError(VlmError, ValueError):
    """A prompt, image or sampling value that cannot be used."""

    exit_code = 2
    type = "invalid_input"


class ContextLengthError(InputError):
    """A prompt that is too long for the context."""

    lengths: tuple[int, int] | None = None  # the prompt's, and the most that fits


class SettingsError(VlmError, ValueError):
    """A flag, config or model that cannot be used."""

    exit_code = 2
    type = "invalid_settings"


class DeviceError(VlmError):
    """The device is missing or too small."""

    exit_code = 3
    type = "device_error"


def of_type(name: object) -> type[VlmError]:
    """Returns the class of an error that another process has reported by its `type`."""
    return next((kind for kind in (InputError, SettingsError, DeviceError) if kind.type == name), VlmError)


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(name.lower(), list(known), n=1, cutoff=cutoff)), None)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns the end of a sentence about an unknown name."""
    match = nearest(name, known)
    return f"; did you mean '{match}'?" if match else "."


def summary(error: BaseException) -> str:
    """Returns another library's error as one line."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__


def shorten(value: object, limit: int = 80) -> str:
    text = str(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
