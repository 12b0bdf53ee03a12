"""Named migrations that upgrade a workspace database to the current format version.

A database's `user_version` is 1 plus the number of migrations applied to it. A new database is
created as version 1 and then migrated, like an existing one.
"""

import json
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from car_core.errors import WorkspaceError
from car_core.json_codec import from_json
from car_core.workspace.blobs import BlobWriter
from car_core.workspace.files import create_unique_name
from car_core.workspace.results import RESULT_KEY_CONDITION, write_result

BASE_VERSION = 1


@dataclass(frozen=True)
class Migration:
    name: str
    apply: Callable[[sqlite3.Connection], object]
    """Runs inside the caller's transaction. `commit` and `executescript` raise an error."""


def _name_files(db: sqlite3.Connection) -> None:
    """Give each file a unique name, and each a copy of the settings that namesakes shared."""
    db.execute("ALTER TABLE files ADD COLUMN name TEXT")
    db.execute("ALTER TABLE files ADD COLUMN path TEXT")
    db.execute("CREATE UNIQUE INDEX files_by_name ON files (name)")
    db.execute("CREATE INDEX files_by_path ON files (path)")
    db.execute(
        "CREATE TABLE scoped_settings (file TEXT NOT NULL, run TEXT NOT NULL, key TEXT NOT NULL, "
        "value TEXT NOT NULL, PRIMARY KEY (file, run, key)) WITHOUT ROWID"
    )
    db.execute("CREATE INDEX scoped_settings_by_run ON scoped_settings (run)")
    query = "SELECT file, source FROM files WHERE source IS NOT NULL ORDER BY file"
    for file, source in db.execute(query).fetchall():
        name = create_unique_name(db, source)
        db.execute("UPDATE files SET name = ? WHERE file = ?", (name, file))
    query = "DELETE FROM settings WHERE key GLOB ? OR key GLOB ? RETURNING key, value"
    for old_key, value in db.execute(query, ("harness/*/*", "evidence/*/*")).fetchall():
        key, scope, subject = old_key.split("/", 2)
        scopes_query = (
            "SELECT name, '' FROM files WHERE source = ?"
            if scope == "file"
            else "SELECT coalesce(name, ''), id FROM members JOIN files USING (file) WHERE id = ?"
        )
        scopes = db.execute(scopes_query, (subject,)).fetchall()
        if not scopes and scope == "run":
            scopes = [("", subject)]
        db.executemany(
            "INSERT OR REPLACE INTO scoped_settings VALUES (?, ?, ?, ?)",
            [(*row, key, value) for row in scopes],
        )


def _create_deleted_runs(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE deleted_runs (id TEXT PRIMARY KEY) WITHOUT ROWID")


def _extract_blobs(db: sqlite3.Connection) -> None:
    """Move long strings to `blobs`, one row at a time. A corrupt row is left as it is."""
    db.execute(
        "CREATE TABLE blobs (id INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, "
        "content BLOB NOT NULL)"
    )
    db.execute(
        "CREATE TABLE blob_references (holder TEXT NOT NULL, blob INTEGER NOT NULL, "
        "PRIMARY KEY (holder, blob)) WITHOUT ROWID"
    )
    db.execute("CREATE INDEX blob_references_by_blob ON blob_references (blob)")
    for table, holder_column, column in (("traces", "id", "record"), ("work", "owner", "value")):
        for (rowid,) in db.execute(f"SELECT rowid FROM {table}").fetchall():
            query = f"SELECT {column}, {holder_column} FROM {table} WHERE rowid = ?"
            encoded = BlobWriter(db).encode_bytes(*db.execute(query, (rowid,)).fetchone())
            db.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (encoded, rowid))
    for key in db.execute("SELECT owner, kind, key, harness FROM results").fetchall():
        query = f"SELECT saved, value FROM results WHERE {RESULT_KEY_CONDITION}"
        [(saved_at, value)] = db.execute(query, key)
        with suppress(json.JSONDecodeError):
            write_result(db, key, saved_at, from_json(value))


MIGRATIONS: list[Migration] = [
    Migration("give files unique names", _name_files),
    Migration("record deleted runs", _create_deleted_runs),
    Migration("store long strings once", _extract_blobs),
]
"""Append only: never edit, reorder or remove a released migration. One that changes the `work` or
`results` table must also update `sample_traces/*.dump`, which hold those rows by position."""


def get_current_version() -> int:
    """Return the format version that this program writes."""
    return BASE_VERSION + len(MIGRATIONS)


def apply_migrations(connection: sqlite3.Connection, version: int, path: Path) -> None:
    """Upgrade the database at `path` from `version`, inside the caller's write transaction.

    Raises `WorkspaceError` if a migration fails; the caller must then roll back.
    """
    connection.set_authorizer(_reject_transaction_control)
    try:
        for migration in MIGRATIONS[version - BASE_VERSION :]:
            try:
                migration.apply(connection)
            except Exception as error:
                raise WorkspaceError(
                    f"The migration {migration.name!r} failed on the workspace {path} "
                    f"({type(error).__name__}: {error}). The file is unchanged, at format version "
                    f"{version}. Fix the cause and run again, or use the previous release."
                ) from error
    finally:
        connection.set_authorizer(None)
    connection.execute(f"PRAGMA user_version = {get_current_version()}")


def _reject_transaction_control(action: int, *_details: str | None) -> int:
    """Deny BEGIN, COMMIT and ROLLBACK, which could leave a database partly migrated."""
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_TRANSACTION else sqlite3.SQLITE_OK
