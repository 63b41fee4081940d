"""Reads one named value, under any accepted spelling, into the settings it stands for."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from vlm.configs.foreign import CONVERTED, FOREIGN, accept_foreign
from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError, nearest, suggestion
from vlm.core.options import options_of, spellings_of

logger = logging.getLogger(__name__)

KNOWN_NAMES = (*spellings_of(Settings), *CONVERTED, *FOREIGN)
_ENVIRONMENT_PREFIX = "VLM_"
# What Kubernetes sets in every pod beside a Service whose name is or starts with vlm.
_SERVICE_LINK = re.compile(r"\w*(_SERVICE_(HOST|PORT)\w*=|_PORT_\d+_(TCP|UDP|SCTP)\w*=|_PORT=(tcp|udp|sctp)://)")


def normal_name(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def read_setting(
    into: dict[str, Any], spelt: object, value: object, where: str = "", declared: type = Settings
) -> None:
    """Adds the value to `into`, under our own name. `where` opens any error message."""
    name, known = normal_name(spelt), KNOWN_NAMES if declared is Settings else spellings_of(declared)
    if name not in known:
        raise SettingsError(f"{where}unknown setting '{spelt}'{suggestion(name, known)}")
    if value is None:
        return
    try:
        values = _translate(name, value, declared)
    except ValueError as error:
        raise SettingsError(f"{where}{spelt} {error}.") from None
    for own_name, parsed in values.items():
        if into.setdefault(own_name, parsed) != parsed:
            raise SettingsError(f"{where}{own_name} is given twice, with different values.")


def _translate(name: str, value: object, declared: type) -> dict[str, Any]:
    if name in spellings_of(declared):
        own_name, negated = spellings_of(declared)[name]
        parsed = options_of(declared)[own_name].type.parse(value)
        return {own_name: not parsed if negated else parsed}
    if name in CONVERTED:
        return CONVERTED[name](value)
    return accept_foreign(name, value)


def read_keywords(keywords: Mapping[str, object], declared: type = Settings) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in keywords.items():
        read_setting(values, name, value, declared=declared)
    return values


def read_environment(environment: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Reads the engine's and the server's settings from VLM_* variables."""
    engine: dict[str, Any] = {}
    server: dict[str, Any] = {}
    strangers = []
    for variable, value in environment.items():
        if not variable.startswith(_ENVIRONMENT_PREFIX) or not value or _SERVICE_LINK.match(f"{variable}={value}"):
            continue
        name = variable.removeprefix(_ENVIRONMENT_PREFIX).lower()
        match = nearest(name, (*KNOWN_NAMES, *spellings_of(ServerSettings)), cutoff=0.85)
        if match in KNOWN_NAMES:
            read_setting(engine, name, value, f"{variable}: ")
        elif match:
            read_setting(server, name, value, f"{variable}: ", ServerSettings)
        else:
            strangers.append(variable)  # it may be another program's
    if strangers:
        logger.warning("Not a setting of vlm, so not used: %s.", ", ".join(strangers))
    if environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        server.setdefault("allow_runtime_lora_updating", True)
    if key := environment.get("VLLM_API_KEY"):
        server.setdefault("api_key", (key,))  # a server that was locked under vLLM must not come up open
    return engine, server
