"""What a job has done, in an SQLite file beside its output. It survives `kill -9`, and keeps memory flat."""

import json
import pickle
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from vlm.core.errors import InputError
from vlm.runners.generate.notes import Notes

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
    CREATE TEMP TABLE seen (position INTEGER PRIMARY KEY, id TEXT UNIQUE, sidecar TEXT UNIQUE, notes BLOB);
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

    @classmethod
    def copy_of(cls, path: Path) -> "Ledger":
        """Returns a ledger that starts as this file is, and lasts only for this run."""
        copy = cls(None)
        if path.exists():
            with closing(cls(path)) as original:
                for table, marks in (("facts", "?, ?"), ("results", "?, ?, ?, ?")):
                    rows = original._database.execute(f"SELECT * FROM {table}")
                    copy._database.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)
        return copy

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

    def see(self, position: int, row_id: str, sidecar: Path | None, notes: Notes) -> None:
        """Notes a row of this run's input. That table is temporary, so only this process unpickles it."""
        values = (position, row_id, sidecar and ascii(sidecar), pickle.dumps(notes))
        self._run("INSERT INTO seen VALUES (?, ?, ?, ?)", *values)

    def unseen(self) -> int:
        """Counts the good results whose rows are not in this run's input."""
        return int(self._run("SELECT count(*) FROM results WHERE NOT failed AND id NOT IN (SELECT id FROM seen)")[0][0])

    def earlier_results(self) -> Iterator[dict[str, Any]]:
        return (json.loads(row) for (row,) in self._database.execute("SELECT row FROM results WHERE NOT failed"))

    def in_order(self) -> Iterator[tuple[dict[str, Any], Notes]]:
        """Yields this run's rows, each with its notes."""
        rows = self._database.execute("SELECT row, notes FROM seen JOIN results USING (id) ORDER BY position")
        return ((json.loads(row), pickle.loads(notes)) for row, notes in rows)

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()
