"""The server's API keys, each with its name and its rate limits."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.configs.yaml_file import Section, read_yaml
from vlm.core.errors import SettingsError, suggestion
from vlm.core.values import TEXT, integer

_LIMITS = ("requests_per_minute", "tokens_per_minute")


class Allowance:
    """A minute's worth of something, which refills evenly. It may be overdrawn, since tokens are counted afterwards."""

    def __init__(self, per_minute: int) -> None:
        self.per_minute, self._left, self._counted_at = per_minute, float(per_minute), time.monotonic()

    def spend(self, amount: int) -> None:
        earlier, self._counted_at = self._counted_at, time.monotonic()
        self._left = min(self.per_minute, self._left + (self._counted_at - earlier) * self.per_minute / 60) - amount

    def seconds_to_wait(self) -> int:
        self.spend(0)
        return max(0, math.ceil((1 - self._left) * 60 / self.per_minute))


@dataclass(frozen=True)
class ApiKey:
    """A secret, and the name that the log has for it."""

    name: str
    secret: str = field(repr=False)
    limits: dict[str, Allowance] = field(default_factory=dict)

    def spend(self, limit: str, amount: int) -> None:
        if limit in self.limits:
            self.limits[limit].spend(amount)


def read_keys(options: ServerSettings) -> list[ApiKey]:
    """No error quotes a value, which may be a secret."""
    keys = [ApiKey(f"key{number}", secret) for number, secret in enumerate(dict.fromkeys(options.api_key), start=1)]
    if not options.api_key_file:
        return keys
    if not (named := read_yaml(Path(options.api_key_file).expanduser(), Settings.max_nesting, "NAME: KEY")):
        raise SettingsError(f"{options.api_key_file} has no keys.")
    for name, (_, value, where) in zip(named, named.entries(), strict=True):
        fields = {own: item for own, item, _ in value.entries()} if isinstance(value, Section) else {"key": value}
        if unknown := fields.keys() - {"key", *_LIMITS}:
            raise SettingsError(
                f"{where}{name} has the unknown field '{min(unknown)}'{suggestion(min(unknown), _LIMITS)}"
            )
        try:
            limits = {limit: Allowance(integer(1).parse(fields[limit])) for limit in _LIMITS if limit in fields}
            key = ApiKey(
                str(name), TEXT.parse(fields["key"] if isinstance(fields["key"], str) else None).strip(), limits
            )
        except (KeyError, ValueError):
            raise SettingsError(f"{where}{name} needs a key that is text, and limits that are whole numbers.") from None
        if same := next((other for other in keys if other.secret == key.secret), None):
            raise SettingsError(f"{where}{name} has the same key as {same.name}.")
        keys.append(key)
    return keys
