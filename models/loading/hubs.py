"""Where a model that is not a folder comes from: the Hugging Face Hub, or ModelScope under vLLM's variable."""

import io
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import huggingface_hub
from huggingface_hub import constants

from vlm.core.errors import SettingsError, VlmError, summary


class Repository(Protocol):
    """One revision of a repository on a hub, and its copy in that hub's cache."""

    revision: str | None  # once a file is found, as exact as the hub allows

    def cached_folder(self) -> Path:
        """Returns where the files would be, without any network."""

    def list_files(self) -> list[str]: ...

    def download(self, file: str) -> Path: ...

    def tensor_shapes(self, file: str) -> dict[str, list[int]]:
        """Fetches only the header of a safetensors file."""

    def without_bars(self) -> AbstractContextManager[Any]:
        """Hides the client's progress bars. That holds for the whole process, so enter it on one thread only."""


def repository(name: str, revision: str | None, kind: str = "model") -> Repository:
    """`kind` is what to call it in errors."""
    uses_modelscope = os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")
    return (_ModelScope if uses_modelscope else _HuggingFace)(name, revision, kind)


def _unknown(name: str, kind: str, hub: str, variable: str) -> SettingsError:
    local = "folder or shipped config (see `vlm models`)" if kind == "model" else "folder"
    return SettingsError(
        f"Unknown {kind} '{name}': it is no {local}, and {hub} does not offer it. If it is private, set {variable}."
    )


def _unreachable(name: str, error: Exception) -> VlmError:
    return VlmError(f"Cannot download '{name}', which is not in the cache: {summary(error)}.")


class _HuggingFace:
    def __init__(self, name: str, revision: str | None, kind: str) -> None:
        self._name, self.revision, self._kind = name, revision, kind

    def cached_folder(self) -> Path:
        # The Hub's own lookup comes with its HTTP stack, which takes a fifth of a second to import.
        folder = Path(constants.HF_HUB_CACHE, "models--" + self._name.replace("/", "--"))
        commit = revision = self.revision or "main"
        with suppress(OSError, ValueError):
            commit = (folder / "refs" / revision).read_text().strip()
        return folder / "snapshots" / commit

    def list_files(self) -> list[str]:
        with self._errors():
            return huggingface_hub.list_repo_files(self._name, revision=self.revision)

    def without_bars(self) -> AbstractContextManager[Any]:
        from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

        return disable_progress_bars()

    def download(self, file: str) -> Path:
        with self._errors():
            # The first asks by the revision's name, which records its commit for a start without network.
            path = Path(huggingface_hub.hf_hub_download(self._name, file, revision=self.revision))
        self.revision = path.parents[file.count("/")].name
        return path

    def tensor_shapes(self, file: str) -> dict[str, list[int]]:
        with self._errors():
            header = huggingface_hub.parse_safetensors_file_metadata(self._name, file, revision=self.revision)
        return {name: tensor.shape for name, tensor in header.tensors.items()}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            remedy = f"Accept its terms at huggingface.co/{self._name}, then run `hf auth login` or set HF_TOKEN."
            raise SettingsError(f"The {self._kind} '{self._name}' is gated. {remedy}") from None
        except errors.RevisionNotFoundError:
            raise SettingsError(f"The {self._kind} '{self._name}' has no such revision.") from None
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise _unknown(self._name, self._kind, "the Hub", "HF_TOKEN") from None
            raise _unreachable(self._name, error) from error


class _ModelScope:
    def __init__(self, name: str, revision: str | None, kind: str) -> None:
        self._name, self.revision, self._kind = name, revision, kind

    def cached_folder(self) -> Path:
        cache = Path(os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope").expanduser()
        owner, _, model = self._name.partition("/")
        # Its client goes on using the folders of its earlier releases.
        older = (base / "models" / owner / model.replace(".", "___") for base in (cache, cache / "hub"))
        usual = cache / "models" / f"{owner}--{model}" / "snapshots" / (self.revision or "master")
        return next((folder for folder in older if os.path.isdir(folder) and any(folder.iterdir())), usual)  # noqa: PTH112

    def list_files(self) -> list[str]:
        with self._errors():
            return list(self._files)

    def without_bars(self) -> AbstractContextManager[Any]:
        return redirect_stderr(io.StringIO())  # its client has no switch

    def download(self, file: str) -> Path:
        with self._errors():
            listed = self._files[file]
            checks = {"expected_sha256": listed.sha256 or None, "file_size": listed.size or None}
            return Path(self._api.download_file(self._name, "model", file, revision=self.revision, **checks))

    def tensor_shapes(self, file: str) -> dict[str, list[int]]:
        raise SettingsError(f"ModelScope's client fetches only whole files. Run vlm pull {self._name} first.")

    @cached_property
    def _api(self) -> Any:
        try:
            from modelscope_hub import HubApi
        except ImportError:
            raise SettingsError("VLLM_USE_MODELSCOPE needs ModelScope's client: pip install modelscope-hub") from None
        return HubApi()

    @cached_property
    def _files(self) -> dict[str, Any]:
        listed = self._api.list_repo_files(self._name, "model", revision=self.revision)
        return {file.path: file for file in listed if file.type != "tree"}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except VlmError:
            raise
        except Exception as error:
            if getattr(error, "status_code", None) in (401, 403, 404):
                raise _unknown(self._name, self._kind, "ModelScope", "MODELSCOPE_API_TOKEN") from None
            raise _unreachable(self._name, error) from error
