"""YAML model configs: finding them, checking them and following `extends`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm.configs.reading import KNOWN_NAMES, read_setting
from vlm.configs.server import OcrSettings, PoolingSettings, ServerSettings
from vlm.configs.settings import DEVICE_KINDS
from vlm.configs.yaml_file import Section, read_yaml
from vlm.core.errors import InputError, SettingsError, suggestion
from vlm.core.sampling import CARD_FIELDS, SamplingParams

FORMAT_VERSION = 1
_SHIPPED = Path(__file__).parent / "models"
_KEYS = (
    *("version", "extends", "description", "model", "prompt"),
    *("engine", "processor", "sampling", "per_device", "server", "pooling", "ocr"),
)
_OWN_SECTIONS = {"server": ServerSettings, "pooling": PoolingSettings, "ocr": OcrSettings}
_MAY_BE_PATHS = (
    "model",
    "lora",
    "tokenizer",
    "draft_model",
    "chat_template",
    "encoder_cache_dir",
    "weight_cache_dir",
    "allowed_local_media_path",
    "batch_dir",
    "api_key_file",
    "ssl_certfile",
    "ssl_keyfile",
)
# These choose the model and the device, so they are needed before a per_device section can be picked.
_NOT_PER_DEVICE = (
    "model",
    "config",
    "devices",
    "cpu_fallback",
    "tensor_parallel_size",
    "dp_size",
    "lora",
    "lora_modules",
)


@dataclass
class ModelConfig:
    """The content of one YAML config, with what it extends."""

    description: str = ""
    prompt: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    per_device: dict[str, dict[str, Any]] = field(default_factory=dict)
    server: dict[str, Any] = field(default_factory=dict)
    pooling: dict[str, Any] = field(default_factory=dict)
    ocr: dict[str, Any] = field(default_factory=dict)
    card_sampling: dict[str, Any] = field(default_factory=dict)

    def under(self, other: "ModelConfig") -> "ModelConfig":
        return ModelConfig(
            other.description or self.description,
            other.prompt or self.prompt,
            layered(self.engine, other.engine),
            self.sampling | other.sampling,
            {
                kind: layered(overridden(self.per_device.get(kind, {}), other.engine), other.per_device.get(kind, {}))
                for kind in self.per_device | other.per_device
            },
            self.server | other.server,
            self.pooling | other.pooling,
            self.ocr | other.ocr,
            other.card_sampling or self.card_sampling,
        )


def layered(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Merges two sets of settings. `upper` wins, and processor settings merge key by key."""
    merged = {**lower, **upper}
    if "mm_processor_kwargs" in lower and "mm_processor_kwargs" in upper:
        merged["mm_processor_kwargs"] = lower["mm_processor_kwargs"] | upper["mm_processor_kwargs"]
    return merged


def overridden(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `lower`'s own keys, with `upper`'s values where it has them."""
    return {name: value for name, value in layered(lower, upper).items() if name in lower}


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.yaml"))}


def find_config(name: str, folder: Path = Path()) -> Path | None:
    """Returns the file that `name` stands for, or None if it names a model's folder or a Hub id."""
    path = folder / Path(name).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        return path
    return shipped_configs().get(name.lower())


def model_named(name: str, max_nesting: int) -> str:
    """Returns the folder or the Hub id that a config stands for, or else the name itself."""
    path = find_config(name)
    return str(load_config(path, max_nesting).engine.get("model", name)) if path else name


def config_for_hub_id(model: str) -> Path | None:
    """Returns the shipped config that was written for this model, if there is one."""
    line = f"\nmodel: {model}\n".lower()  # parsing them all would slow every start
    return next((path for path in shipped_configs().values() if line in path.read_text("utf-8").lower()), None)


def require_config(name: str, folder: Path = Path(), where: str = "") -> Path:
    path = find_config(name, folder) or folder / name
    if not path.is_file():
        raise SettingsError(f"{where}no config named '{name}'{suggestion(name, shipped_configs())}")
    return path


def load_config(path: Path, max_nesting: int, extended_by: tuple[Path, ...] = ()) -> ModelConfig:
    if path.resolve() in extended_by:
        raise SettingsError(f"{path}: 'extends' leads back to this file.")
    entries = list(read_yaml(path, max_nesting).entries())
    base, config = ModelConfig(), ModelConfig()
    # The version comes first: a newer file may well have keys that this release does not know.
    for key, value, where in sorted(entries, key=lambda entry: entry[0] != "version"):
        if key not in _KEYS:
            hint = "; it belongs under 'engine'." if key in KNOWN_NAMES else suggestion(key, _KEYS)
            raise SettingsError(f"{where}unknown key '{key}'{hint}")
        if value is None:
            continue
        if key == "version" and str(value).removesuffix(".0") != str(FORMAT_VERSION):
            raise SettingsError(f"{where}version is {value!r}, and this vlm reads version {FORMAT_VERSION}.")
        if key == "extends":
            parent = require_config(_text(key, value, where), path.parent, where)
            base = load_config(parent, max_nesting, (*extended_by, path.resolve()))
        elif key in ("description", "prompt"):
            setattr(config, key, _text(key, value, where))
        elif key == "model":
            read_setting(config.engine, key, value, where)
        elif key == "processor":
            read_setting(config.engine, "mm_processor_kwargs", {k: v for k, v, _ in _entries(key, value, where)}, where)
        elif key == "engine":
            _read_engine(config.engine, _entries(key, value, where), forbidden=("config",))
        elif key == "sampling":
            config.sampling = _read_sampling(_entries(key, value, where))
        elif key == "per_device":
            config.per_device = _read_per_device(_entries(key, value, where))
        elif key in _OWN_SECTIONS:
            for name, item, at in _entries(key, value, where):
                read_setting(getattr(config, key), name, item, at, _OWN_SECTIONS[key])
    for settings in (config.engine, config.server, *config.per_device.values()):
        _anchor_paths(settings, path.parent)
    if path.parent == _SHIPPED:  # these yield as a whole to a caller who says how to sample
        config.card_sampling = {name: config.sampling.pop(name) for name in CARD_FIELDS if name in config.sampling}
    return base.under(config)


Entries = Iterator[tuple[str, Any, str]]


def _text(key: str, value: object, where: str) -> str:
    if not isinstance(value, str):
        raise SettingsError(f"{where}{key} must be text. Put it in quotes.")
    return value


def _entries(key: str, value: object, where: str) -> Entries:
    if value is None:
        return iter(())
    if not isinstance(value, Section):
        raise SettingsError(f"{where}{key} must hold 'key: value' lines.")
    return value.entries()


def _read_engine(into: dict[str, Any], entries: Entries, forbidden: tuple[str, ...]) -> dict[str, Any]:
    for key, value, where in entries:
        read_setting(into, key, value, where)
        if any(name in into for name in forbidden):
            raise SettingsError(f"{where}{key} cannot be set in this section.")
    return into


def _read_sampling(entries: Entries) -> dict[str, Any]:
    sampling: dict[str, Any] = {}
    for key, value, where in entries:
        try:
            sampling = SamplingParams(**sampling | {key: value}).given()
        except InputError as error:
            raise SettingsError(f"{where}{error}") from None
    return sampling


def _read_per_device(entries: Entries) -> dict[str, dict[str, Any]]:
    sections = {}
    for kind, value, where in entries:
        if kind not in DEVICE_KINDS:
            raise SettingsError(f"{where}unknown kind of device '{kind}'. The kinds are {', '.join(DEVICE_KINDS)}.")
        sections[kind] = _read_engine({}, _entries(kind, value, where), _NOT_PER_DEVICE)
    return sections


def _anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    def anchored(value: str) -> str:
        is_path = "{" not in value and (value.startswith(".") or (folder / value).exists())
        return str((folder / value).resolve()) if is_path else value

    settings |= {name: anchored(settings[name]) for name in _MAY_BE_PATHS if settings.get(name)}
    if modules := [module.split("=", 1) for module in settings.get("lora_modules", ())]:
        settings["lora_modules"] = tuple(f"{name}={anchored(path)}" for name, path in modules)
