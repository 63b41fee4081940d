"""The files that clients upload and that batches write, in a folder that outlives the server."""

import json
import os
import re
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from vlm.configs.server import ServerSettings
from vlm.core.errors import InputError, shorten
from vlm.core.text import format_size
from vlm.runners.generate.files import replace_file, replacing
from vlm.runners.protocols.schemas import Json
from vlm.runners.serve.owners import current_owner, is_visible
from vlm.runners.serve.responses import ApiError

# Users keep this folder. A change to its records needs a new version and a migration.
FORMAT_VERSION = 2  # version 1 is the same without owners
_KINDS = {"file": "file-", "batch": "batch_"}  # with the start of their ids


class FileStore:
    """Keeps a record, ID.json, for each file and batch. The folder is made when the first is written."""

    def __init__(self, options: ServerSettings, model: str) -> None:
        home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
        usual = home / "vlm/batches" / re.sub(r"[^\w.-]", "_", f"{model}-{options.uds or options.port}")[-200:]
        self.folder, self._capacity = Path(options.batch_dir or usual).expanduser(), options.batch_dir_size
        self._options = options

    def new_id(self, kind: str) -> str:
        return _KINDS[kind] + uuid.uuid4().hex

    def make_room(self, size: int = 0) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if size + sum(entry.stat().st_size for entry in os.scandir(self.folder)) > self._capacity:
            limit = format_size(self._capacity)
            raise ApiError(413, f"The server's files would pass {limit} (batch_dir_size). Delete some.")

    def save(self, record: Json) -> None:
        stored = {"version": FORMAT_VERSION, "owner": current_owner.get(), "record": record}
        if (path := self.folder / f"{record['id']}.json").exists():
            stored["owner"] = self._stored(path).get("owner")
        replace_file(path, [json.dumps(stored)])

    def record(self, kind: str, record_id: str, param: str | None = None) -> Json:
        """Returns a record. Another key's is as unknown as one that never was."""
        path = self.folder / f"{record_id}.json"
        exists = re.fullmatch(_KINDS[kind] + "[0-9a-f]{32}", record_id) and path.is_file()
        if exists and is_visible((stored := self._stored(path)).get("owner"), self._options):
            return dict(stored["record"])
        raise ApiError(404, f"There is no {kind} '{shorten(record_id)}'.", param)

    def records(self, kind: str) -> list[Json]:
        """Returns those that the caller may see, newest first."""
        return [record for owner, record in self.with_owners(kind) if is_visible(owner, self._options)]

    def with_owners(self, kind: str) -> list[tuple[str | None, Json]]:
        paths = sorted(self.folder.glob(f"{_KINDS[kind]}*.json"), key=lambda path: -path.stat().st_mtime_ns)
        pairs = ((stored.get("owner"), stored["record"]) for stored in map(self._stored, paths))
        return sorted(pairs, key=lambda pair: -pair[1]["created_at"])

    def _stored(self, path: Path) -> Json:
        if (stored := json.loads(path.read_bytes()))["version"] > FORMAT_VERSION:
            raise ApiError(500, f"{path.stem} was stored by a newer vlm.")
        return dict(stored)

    def add(self, name: str, purpose: str, pieces: Iterable[bytes], file_id: str | None = None) -> Json:
        path = self.folder / (file_id or self.new_id("file"))
        with replacing(path) as draft, draft.open("wb") as file:
            file.writelines(pieces)
        record = {"id": path.name, "object": "file", "bytes": path.stat().st_size, "created_at": int(time.time())}
        if purpose == "ocr":  # Mistral's client needs these
            record |= {"sample_type": "ocr_input", "source": "upload"}
        self.save(record := record | {"filename": name, "purpose": purpose, "status": "processed"})
        return record

    def path(self, file_id: str, param: str | None = None) -> Path:
        return self.folder / str(self.record("file", file_id, param)["id"])

    def named_path(self, file_id: str) -> tuple[str, Path]:
        """Finds a file that a message names."""
        try:
            return self.record("file", file_id)["filename"], self.folder / file_id
        except ApiError as error:
            raise InputError(error.detail) from None

    def delete(self, file_id: str) -> None:
        path = self.path(file_id)
        path.with_suffix(".json").unlink()
        path.unlink(missing_ok=True)
