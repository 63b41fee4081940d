"""Finds a model's files: in a folder, in the Hub cache without any network, or on the Hub."""

import json
import logging
import os
import sys
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError, VlmError, summary
from vlm.core.text import decode_text
from vlm.models.loading.hubs import Repository, repository
from vlm.models.loading.originals import replacement
from vlm.models.loading.tensor_file import TensorFile

logger = logging.getLogger(__name__)

_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_POOLING_FILES = ("modules.json", "[0-9]_Pooling/config.json", "sentence_bert_config.json")  # sentence-transformers'
_MAIN_FILES = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "chat_template.*",
    "tokenizer_config.json",
)
_SMALL_FILES = (
    *_MAIN_FILES,
    *("*.index.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", *_VOCABULARIES),
    *_POOLING_FILES,
)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; each may have an index instead
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object. It is empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(decode_text(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read {path}: {summary(error)}.") from None
    if not isinstance(content, dict):
        raise SettingsError(f"Cannot read {path}: it does not hold a JSON object.")
    return content


def folder_on_disk(name: str, revision: str | None) -> Path | None:
    """Returns a model's own folder, or its folder in the hub's cache, without asking the hub."""
    return next(filter(os.path.isdir, (Path(name).expanduser(), repository(name, revision).cached_folder())), None)


def _weight_names(folder: Path, present: Collection[str], kinds: Sequence[str] = _WEIGHT_FILES) -> list[str]:
    for name in kinds:
        if name in present:
            return [name]
        if f"{name}.index.json" in present:
            return sorted(set(read_json(folder / f"{name}.index.json").get("weight_map", {}).values()))
    return []


def deciding_files(folder: Path, is_local: bool, with_weights: bool) -> list[Path]:
    """Returns the files that shape a model's or an adapter's answers, or none if some weights are not there yet.

    Of a Hub's files, it leaves out those that only some downloads bring.
    """
    paths = (*folder.glob("*"), *folder.glob("*_Pooling/*"))
    present = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    weights = _weight_names(folder, present, (*_WEIGHT_FILES, *_ADAPTER_WEIGHTS)) if with_weights else []
    if with_weights and not (weights and all((folder / name).is_file() for name in weights)):
        return []
    small = (*_SMALL_FILES, "*.py") if is_local else (*_MAIN_FILES, *_matching(_VOCABULARIES, present)[:1])
    return [folder / name for name in (*weights, *_matching(present, (*small, _ADAPTER_CONFIG)))]


def _download_all(source: Repository, names: Sequence[str]) -> Path:
    with source.without_bars(), ThreadPoolExecutor(4) as pool:
        folder = source.download(names[0]).parents[names[0].count("/")]
        list(pool.map(source.download, names[1:]))
    return folder


class ModelFiles:
    """A model's folder. Making one downloads the small files; the weights wait, so bad input is refused first."""

    def __init__(self, name: str, revision: str | None, with_code: bool, tokenizer_only: bool = False) -> None:
        self.name, self._given_revision = name, revision
        self._listing: list[str] | None = None  # the Hub's, once it has been asked
        self._has_asked, self._lock = False, threading.Lock()
        self.is_local, self._source = Path(name).expanduser().is_dir(), repository(name, revision)
        if self.is_local:
            self.folder = Path(name).expanduser()
            if revision:
                logger.warning("revision=%r has no effect: the model is a local folder.", revision)
        else:
            cached = self._cached_folder(tokenizer_only)
            if (
                cached
                and with_code
                and read_json(cached / "config.json").get("auto_map")
                and not any(cached.glob("*.py"))
            ):
                cached = None
            self.folder = cached or self._download_small_files(with_code)
            if self.folder.parent.name == "snapshots":
                self._source.revision = self.folder.name
        if not tokenizer_only and not (self.folder / "config.json").is_file():
            raise SettingsError(f"'{name}' has no config.json, so it is not a transformers model{self._instead()}")

    @property
    def revision(self) -> str | None:
        """What gives another machine these very files."""
        return None if self.is_local else self._source.revision

    def weights(self) -> list[Path]:
        """Returns the weight files, after downloading any that are missing."""
        names = _weight_names(self.folder, self._names(self.folder))
        if not names:
            raise SettingsError(f"'{self.name}' has no {' or '.join(_WEIGHT_FILES)}{self._instead()}")
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and self.is_local:
            raise SettingsError(f"'{self.name}' lacks {missing[0]}, which its index lists. Copy or download it again.")
        for number, name in enumerate(missing, start=1):
            logger.info("Downloading %s from %s (%d of %d).", name, self.name, number, len(missing))
            with nullcontext() if sys.stderr.isatty() else self._source.without_bars():
                self._source.download(name)
        return [self.folder / name for name in names]

    def tensor_shapes(self) -> dict[str, list[int]]:
        """Reads the weight files' headers. Of a file that is not here yet, only that is fetched."""
        names, shapes = _weight_names(self.folder, self._names(self.folder), _WEIGHT_FILES[:1]), dict[str, list[int]]()
        if not names:
            raise SettingsError(f"'{self.name}' has no {_WEIGHT_FILES[0]}, and only such a file has a header.")
        for path in (self.folder / name for name in names):
            if not (self.is_local or path.is_file()):
                shapes |= self._source.tensor_shapes(path.name)
                continue
            try:
                shapes |= {name: entry.shape for name, entry in TensorFile(path).entries.items()}
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                raise SettingsError(f"Cannot read the header of {path}: {summary(error)}.") from None
        return shapes

    def with_pooling_files(self) -> Path:
        """Returns the folder, after fetching the files that say how to pool: transformers' downloads omit them."""
        with self._lock:
            if not (self.is_local or self._listing or self._has_asked or (self.folder / "modules.json").is_file()):
                self._has_asked = True
                try:
                    # Some mirrors list a branch but not a commit. The files still come from the cached commit.
                    listing = repository(self.name, self._given_revision).list_files()
                    if names := _matching(listing, _POOLING_FILES):
                        _download_all(self._source, names)
                except VlmError:
                    logger.warning(
                        "The Hub cannot be asked whether '%s' says how to pool, so the default applies.", self.name
                    )
        return self.folder

    def tokenizer_folder(self, settings: Settings) -> Path:
        if settings.tokenizer in (None, self.name):
            return self.folder
        return ModelFiles(str(settings.tokenizer), None, settings.trust_remote_code, tokenizer_only=True).folder

    def _names(self, folder: Path) -> Collection[str]:
        return self._listing or [path.name for path in folder.iterdir() if path.exists()]

    def _instead(self) -> str:
        present = self._names(self.folder)
        if any(name.endswith(".gguf") for name in present):
            return ". It holds GGUF files; use the safetensors model that they were made from."
        if "adapter_config.json" in present:
            return ". It holds a LoRA adapter; give that as --lora, and its base model as --model."
        return "." + replacement(self.name)

    def _cached_folder(self, tokenizer_only: bool) -> Path | None:
        folder = self._source.cached_folder()
        if not os.path.isfile(folder / "tokenizer_config.json"):  # noqa: PTH113 (it may be too long for a path)
            return None
        # Another tool, or an interrupted download, may have cached only some of the files.
        present = self._names(folder)
        complete = any(name in present for name in _VOCABULARIES)
        if not tokenizer_only:
            weights, config = _weight_names(folder, present), read_json(folder / "config.json")
            complete &= bool(config and weights) and all(name in present for name in weights)
            needs_processor = "vision_config" in config and "force_image_size" not in config  # InternVL's has it there
            complete &= not needs_processor or any(name.endswith("processor_config.json") for name in present)
        return folder if complete else None

    def _download_small_files(self, with_code: bool) -> Path:
        patterns = (*_SMALL_FILES, "*.py") if with_code else _SMALL_FILES
        self._listing = self._source.list_files()
        if not (names := _matching(self._listing, patterns)):
            raise SettingsError(f"'{self.name}' is not a transformers model{self._instead()}")
        return _download_all(self._source, names)


class AdapterFiles:
    """A PEFT adapter's folder, and its weight file. Making one downloads both, since they are small."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, Path(name).expanduser()
        if not self.folder.is_dir():
            if self.folder.exists() or name.startswith((".", "/", "~")) or name.count("/") != 1:
                raise SettingsError(
                    f"There is no adapter folder '{name}'. Give the folder that holds {_ADAPTER_CONFIG}."
                )
            self.folder = (source := repository(name, None, "adapter")).cached_folder()
            if not (self.folder.is_dir() and len(self._own(os.listdir(self.folder))) == 2):  # noqa: PTH208
                self.folder = _download_all(source, self._required(source.list_files()))
        self.weights = self.folder / self._required(os.listdir(self.folder))[1]  # noqa: PTH208

    @staticmethod
    def _own(present: Collection[str]) -> list[str]:
        weights = [name for name in _ADAPTER_WEIGHTS if name in present][:1]
        return [name for name in (_ADAPTER_CONFIG, *weights) if name in present]

    def _required(self, present: Collection[str]) -> list[str]:
        if len(names := self._own(present)) < 2:
            missing = _ADAPTER_WEIGHTS[0] if _ADAPTER_CONFIG in names else _ADAPTER_CONFIG
            raise SettingsError(f"'{self.name}' has no {missing}, so it is not a PEFT adapter.")
        return names


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(name.count("/") == p.count("/") and fnmatch(name, p) for p in patterns)]
