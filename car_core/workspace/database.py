"""Open, validate and migrate the workspace's SQLite file."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from car_core.errors import WorkspaceError
from car_core.workspace.migrations import BASE_VERSION, apply_migrations, get_current_version

APPLICATION_ID = 0x43415257  # "CARW"
_MAX_INTEGRITY_CHECK_BYTES = 8_000_000
"""The check reads the whole file. In a larger one, a later query reports any corruption."""
_MAX_IDLE_LOG_BYTES = 4_000_000

# The schema of version 1. Change the schema by appending to `migrations.MIGRATIONS`.
_BASE_SCHEMA = (
    """CREATE TABLE runs (id TEXT PRIMARY KEY, summary BLOB NOT NULL)""",
    """CREATE TABLE files (file INTEGER PRIMARY KEY AUTOINCREMENT, source TEXT)""",
    """CREATE INDEX files_by_source ON files (source)""",
    """CREATE TABLE members (file INTEGER NOT NULL, id TEXT NOT NULL, details BLOB NOT NULL)""",
    """CREATE INDEX members_by_file ON members (file)""",
    """CREATE INDEX members_by_run ON members (id)""",
    """CREATE TABLE traces (id TEXT PRIMARY KEY, record BLOB NOT NULL)""",
    """CREATE TABLE work (key TEXT PRIMARY KEY, owner TEXT NOT NULL, value BLOB NOT NULL)""",
    """CREATE INDEX work_by_owner ON work (owner)""",
    """CREATE TABLE results (
        owner TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL, harness TEXT NOT NULL,
        saved REAL NOT NULL, value BLOB NOT NULL, PRIMARY KEY (owner, kind, key, harness))""",
    """CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL)""",
)


class Database:
    """One connection for all threads. Other processes may have the file open too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        with self._translate_errors():
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            if not path.exists():
                path.touch(mode=0o600)  # logs hold customers' data
            self._connection = sqlite3.connect(
                path, timeout=30, isolation_level=None, check_same_thread=False
            )
        try:
            self._initialize()
        except WorkspaceError:
            self.close()
            raise

    def fetch_rows(self, query: str, *values: object) -> list[Any]:
        with self._lock, self._translate_errors():
            return self._connection.execute(query, values).fetchall()

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._translate_errors(), self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def open_snapshot(self) -> Iterator[sqlite3.Connection]:
        """Open a read transaction, or join this thread's open one. It sees no later commit."""
        with self._lock, self._translate_errors():
            if self._connection.in_transaction:
                yield self._connection
                return
            with self._connection as connection:
                connection.execute("BEGIN")
                yield connection

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _initialize(self) -> None:
        if self._is_new():
            with self.open_transaction() as connection:
                if self._is_new():  # another process may have created the schema
                    for statement in _BASE_SCHEMA:
                        connection.execute(statement)
                    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                    connection.execute(f"PRAGMA user_version = {BASE_VERSION}")
        if self.fetch_rows("PRAGMA application_id")[0][0] != APPLICATION_ID:
            raise WorkspaceError(f"{self.path} is another program's database. Pick another path.")
        version = self._read_supported_version()
        is_small = self.path.stat().st_size <= _MAX_INTEGRITY_CHECK_BYTES
        if is_small and self.fetch_rows("PRAGMA quick_check(1)") != [("ok",)]:
            raise WorkspaceError(self._corruption_message)
        self.fetch_rows("PRAGMA secure_delete = ON")
        if version < get_current_version():
            with self.open_transaction() as connection:
                # Another process may have migrated the file before this one got the write lock.
                apply_migrations(connection, self._read_supported_version(), self.path)
            if not is_small:
                with suppress(WorkspaceError):  # if it fails, later writes reuse the free pages
                    self.fetch_rows("VACUUM")
        self._use_write_ahead_log()
        self.fetch_rows(f"PRAGMA journal_size_limit = {_MAX_IDLE_LOG_BYTES}")
        self.fetch_rows("PRAGMA synchronous = NORMAL")

    def _read_supported_version(self) -> int:
        """Return the file's format version. Raise `WorkspaceError` if it is invalid or newer."""
        version: int = self.fetch_rows("PRAGMA user_version")[0][0]
        if version < BASE_VERSION:
            raise WorkspaceError(self._corruption_message)
        if version > get_current_version():
            raise WorkspaceError(
                f"The workspace {self.path} has format version {version}, and this program reads "
                f"version {get_current_version()}. It was left untouched. Upgrade car-workbench "
                "to open it."
            )
        return version

    def _use_write_ahead_log(self) -> None:
        """Enable WAL mode, with retries: SQLite's busy timeout does not apply to this lock."""
        for _ in range(100):
            with suppress(WorkspaceError):
                self.fetch_rows("PRAGMA journal_mode = WAL")
                return
            time.sleep(0.02)
        self.fetch_rows("PRAGMA journal_mode = WAL")

    def _is_new(self) -> bool:
        return not self.fetch_rows("SELECT 1 FROM sqlite_master LIMIT 1")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise WorkspaceError(self._describe_error(error)) from None

    @property
    def _corruption_message(self) -> str:
        return (
            f"The workspace {self.path} is damaged, and was left untouched. Restore it from a "
            "backup, move it aside, or set CAR_WORKBENCH_HOME to another directory."
        )

    def _describe_error(self, error: Exception) -> str:
        code = getattr(error, "sqlite_errorname", "")
        if code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return self._corruption_message
        if code.startswith("SQLITE_BUSY"):
            return f"Another program has locked the workspace {self.path}. Close it and run again."
        return (
            f"The workspace {self.path} cannot be written ({error}). What it holds is kept. Free "
            "some disk space, or set CAR_WORKBENCH_HOME to a writable directory."
        )
