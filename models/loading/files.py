"""Finds a model's files: in a folder, in the Hub cache without any network, or on the Hub."""

import json
import logging
import os
import sys
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants

from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError, VlmError, summary
from vlm.core.text import decode_text
from vlm.models.loading.originals import replacement

logger = logging.getLogger(__name__)

_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_SMALL_FILES = (
    *("config.json", "generation_config.json", "*processor_config.json", "chat_template.*", "*.index.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", *_VOCABULARIES),
    *(
        "modules.json",
        "[0-9]_Pooling/config.json",
        "sentence_bert_config.json",
    ),  # how sentence-transformers pools this model
)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; each may have an index instead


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
    """Returns a model's own folder, or its folder in the Hub's cache, without asking the Hub."""
    return next(filter(os.path.isdir, (Path(name).expanduser(), _snapshot(name, revision))), None)


def _snapshot(name: str, revision: str | None) -> Path:
    # The Hub's own lookup comes with its HTTP stack, which takes a fifth of a second to import.
    repository = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    commit = revision = revision or "main"
    with suppress(OSError, ValueError):
        commit = (repository / "refs" / revision).read_text().strip()
    return repository / "snapshots" / commit


class ModelFiles:
    """A model's folder. Making one downloads the small files; the weights wait, so bad input is refused first."""

    def __init__(self, name: str, revision: str | None, with_code: bool, tokenizer_only: bool = False) -> None:
        self.name = name
        self._listing: list[str] | None = None  # the Hub's, once it has been asked
        self._has_asked, self._lock = False, threading.Lock()
        self._is_local = Path(name).expanduser().is_dir()
        if self._is_local:
            self.folder = Path(name).expanduser()
            if revision:
                logger.warning("revision=%r has no effect: the model is a local folder.", revision)
        else:
            cached = self._cached_folder(revision, tokenizer_only)
            if (
                cached
                and with_code
                and read_json(cached / "config.json").get("auto_map")
                and not any(cached.glob("*.py"))
            ):
                cached = None
            self.folder = cached or self._download_small_files(revision, with_code)
        if not tokenizer_only and not (self.folder / "config.json").is_file():
            raise SettingsError(f"'{name}' has no config.json, so it is not a transformers model{self._instead()}")

    @staticmethod
    def may_read(path: Path) -> bool:
        return path.suffix in (".safetensors", ".bin", ".py") or any(fnmatch(path.name, name) for name in _SMALL_FILES)

    def weights(self) -> list[Path]:
        """Returns the weight files, after downloading any that are missing."""
        names = self._weight_names(self.folder)
        if not names:
            raise SettingsError(f"'{self.name}' has no {' or '.join(_WEIGHT_FILES)}{self._instead()}")
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and self._is_local:
            raise SettingsError(f"'{self.name}' lacks {missing[0]}, which its index lists. Copy or download it again.")
        for number, name in enumerate(missing, start=1):
            logger.info("Downloading %s from %s (%d of %d).", name, self.name, number, len(missing))
            with self._hub_errors(), _bars(shown=sys.stderr.isatty()):
                hub.hf_hub_download(self.name, name, revision=self.folder.name)
        return [self.folder / name for name in names]

    def with_pooling_files(self) -> Path:
        """Returns the folder, after fetching the files that say how to pool: transformers' downloads omit them."""
        with self._lock:
            if not (self._is_local or self._listing or self._has_asked or (self.folder / "modules.json").is_file()):
                self._has_asked = True
                try:
                    self._download_small_files(self.folder.name, with_code=False)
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

    def _weight_names(self, folder: Path) -> list[str]:
        present = self._names(folder)
        for name in _WEIGHT_FILES:
            if name in present:
                return [name]
            if f"{name}.index.json" in present:
                return sorted(set(read_json(folder / f"{name}.index.json").get("weight_map", {}).values()))
        return []

    def _instead(self) -> str:
        present = self._names(self.folder)
        if any(name.endswith(".gguf") for name in present):
            return ". It holds GGUF files; use the safetensors model that they were made from."
        if "adapter_config.json" in present:
            return ". It holds a LoRA adapter; merge that into its base model first."
        return "." + replacement(self.name)

    def _cached_folder(self, revision: str | None, tokenizer_only: bool) -> Path | None:
        folder = _snapshot(self.name, revision)
        if not os.path.isfile(folder / "tokenizer_config.json"):  # noqa: PTH113 (it may be too long for a path)
            return None
        # Another tool, or an interrupted download, may have cached only some of the files.
        present = self._names(folder)
        complete = any(name in present for name in _VOCABULARIES)
        if not tokenizer_only:
            weights, config = self._weight_names(folder), read_json(folder / "config.json")
            complete &= bool(config and weights) and all(name in present for name in weights)
            complete &= "vision_config" not in config or any(name.endswith("processor_config.json") for name in present)
        return folder if complete else None

    def _download_small_files(self, revision: str | None, with_code: bool) -> Path:
        patterns = (*_SMALL_FILES, "*.py") if with_code else _SMALL_FILES
        with self._hub_errors(), _bars(shown=False):
            self._listing = hub.list_repo_files(self.name, revision=revision)
            names = [name for name in self._listing if any(_matches(name, pattern) for pattern in patterns)]
            if not names:
                raise SettingsError(f"'{self.name}' is not a transformers model{self._instead()}")
            # Asking by the revision's name records its commit, which a start without network needs.
            folder = Path(hub.hf_hub_download(self.name, names[0], revision=revision)).parents[names[0].count("/")]
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda name: hub.hf_hub_download(self.name, name, revision=folder.name), names[1:]))
        return folder

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        from huggingface_hub import errors as hub_errors

        try:
            yield
        except VlmError:
            raise
        except hub_errors.GatedRepoError:
            remedy = f"Accept its terms at huggingface.co/{self.name}, then run `hf auth login` or set HF_TOKEN."
            raise SettingsError(f"The model '{self.name}' is gated. {remedy}") from None
        except hub_errors.RevisionNotFoundError:
            raise SettingsError(f"The model '{self.name}' has no such revision.") from None
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, hub_errors.HFValidationError):
                raise SettingsError(
                    f"Unknown model '{self.name}': it is no folder or shipped config (see `vlm models`), and the Hub "
                    "does not offer it. If it is private, set HF_TOKEN."
                ) from None
            raise VlmError(f"Cannot download '{self.name}', which is not in the cache: {summary(error)}.") from error


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and fnmatch(name, pattern)


@contextmanager
def _bars(shown: bool) -> Iterator[None]:
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    if shown:
        yield
    else:
        with disable_progress_bars():
            yield
