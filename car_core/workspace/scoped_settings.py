"""Settings that apply to one file, or to one run in a file, and are deleted with it."""

from collections.abc import Iterable
from typing import NamedTuple

from car_core.workspace.database import Database
from car_core.workspace.deletion import require_runs


class Scope(NamedTuple):
    file_name: str | None
    """None for a run that is in no file."""
    run_id: str | None = None
    """None for the whole file."""


class ScopedSettings:
    def __init__(self, database: Database) -> None:
        self._db = database

    def get_value(self, key: str, scope: Scope) -> str | None:
        query = "SELECT value FROM scoped_settings WHERE (file, run, key) = (?, ?, ?)"
        rows = self._db.fetch_rows(query, *_to_columns(scope), key)
        return rows[0][0] if rows else None

    def list_values(self, key: str) -> dict[Scope, str]:
        query = "SELECT file, run, value FROM scoped_settings WHERE key = ?"
        rows = self._db.fetch_rows(query, key)
        return {Scope(file or None, run_id or None): value for file, run_id, value in rows}

    def set_value(
        self, key: str, scope: Scope, value: str, replacing: Iterable[Scope] = ()
    ) -> None:
        """Set `key` in `scope`, and delete it in the scopes of `replacing`, atomically."""
        with self._db.open_transaction() as db:
            require_runs(db, filter(None, [scope.run_id]))
            db.executemany(
                "DELETE FROM scoped_settings WHERE (file, run, key) = (?, ?, ?)",
                [(*_to_columns(replaced_scope), key) for replaced_scope in replacing],
            )
            row = (*_to_columns(scope), key, value)
            db.execute("INSERT OR REPLACE INTO scoped_settings VALUES (?, ?, ?, ?)", row)


def _to_columns(scope: Scope) -> tuple[str, str]:
    """Return the `file` and `run` columns, which are in the primary key and cannot be NULL."""
    return scope.file_name or "", scope.run_id or ""
