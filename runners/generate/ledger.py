"""What a job has done, in an SQLite file beside its output. It survives `kill -9`, and keeps memory flat."""

import json
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm.core.errors import InputError

# Users keep these files. A change to the tables, the facts or the fingerprints needs a new version and a migration.
FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"vlmj")
_TABLES = f"""
    BEGIN EXCLUSIVE;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE IF NOT EXISTS results (id TEXT PRIMARY KEY, fingerprint TEXT, failed INTEGER, row TEXT);
    COMMIT;
    CREATE TEMP TABLE seen (position INTEGER PRIMARY KEY, id TEXT UNIQUE, sidecar TEXT UNIQUE, thumbnail BLOB);
"""


class Ledger:
    """Stores a job's settings, and each row's result with a fingerprint of its input."""

    def __init__(self, path: Path | None) -> None:
        """With no path it lasts for this run. The lock on the file is what keeps a second job out."""
        self._lock = threading.Lock()
        self._database = sqlite3.connect(path or "", timeout=0, isolation_level=None, check_same_thread=False)
        try:
            self._run("PRAGMA locking_mode = EXCLUSIVE")
            ((owner,),), ((version,),) = self._run("PRAGMA application_id"), self._run("PRAGMA user_version")
            if self._run("SELECT 1 FROM sqlite_master") and (owner, version) != (_APPLICATION_ID, FORMAT_VERSION):
                raise sqlite3.DatabaseError(f"its version is {version}, and this vlm reads {FORMAT_VERSION}")
            self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;" + _TABLES)
        except sqlite3.DatabaseError as error:
            self.close()
            if "locked" in str(error):
                raise InputError(f"Another job is using {path}. Wait for it, or pick another --output.") from None
            if isinstance(error, sqlite3.OperationalError):
                raise
            raise InputError(f"Cannot resume from {path}: {error}. Move it away, or pick another --output.") from None

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def fact(self, name: str) -> Any:
        return next((json.loads(value) for (value,) in self._run("SELECT value FROM facts WHERE name = ?", name)), None)

    def set_fact(self, name: str, value: Any) -> None:
        self._run("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, json.dumps(value))

    def forget_results(self) -> None:
        self._run("DELETE FROM results")

    def has_answers(self) -> bool:
        return bool(self._run("SELECT 1 FROM results WHERE NOT failed LIMIT 1"))

    def is_done(self, row_id: str, fingerprint: str) -> bool:
        return bool(
            self._run("SELECT 1 FROM results WHERE id = ? AND fingerprint = ? AND NOT failed", row_id, fingerprint)
        )

    def result(self, row_id: str) -> dict[str, Any] | None:
        return next((json.loads(row) for (row,) in self._run("SELECT row FROM results WHERE id = ?", row_id)), None)

    def store(self, row: dict[str, Any], fingerprint: str) -> None:
        values = (row["id"], fingerprint, bool(row["error"]), json.dumps(row))
        self._run("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", *values)

    def has_seen(self, row_id: str) -> bool:
        return bool(self._run("SELECT 1 FROM seen WHERE id = ?", row_id))

    def owner_of(self, sidecar: Path) -> str | None:
        return next((owner for (owner,) in self._run("SELECT id FROM seen WHERE sidecar = ?", ascii(sidecar))), None)

    def see(self, position: int, row_id: str, sidecar: Path | None, thumbnail: bytes | None) -> None:
        self._run("INSERT INTO seen VALUES (?, ?, ?, ?)", position, row_id, sidecar and ascii(sidecar), thumbnail)

    def unseen(self) -> int:
        """Counts the good results whose rows are not in this run's input."""
        return int(self._run("SELECT count(*) FROM results WHERE NOT failed AND id NOT IN (SELECT id FROM seen)")[0][0])

    def earlier_results(self) -> Iterator[dict[str, Any]]:
        return (json.loads(row) for (row,) in self._database.execute("SELECT row FROM results WHERE NOT failed"))

    def in_order(self, errors_first: bool = False) -> Iterator[tuple[dict[str, Any], bytes | None]]:
        """Yields this run's rows, each with its thumbnail."""
        query = (
            f"SELECT row, thumbnail FROM seen JOIN results USING (id) ORDER BY {'failed DESC, ' * errors_first}position"
        )
        return ((json.loads(row), thumbnail) for row, thumbnail in self._database.execute(query))

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()
