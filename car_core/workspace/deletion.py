"""Delete runs with everything stored for them, and reject later writes for them."""

import re
import sqlite3
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from car_core.errors import InputError
from car_core.workspace.blobs import decompress, delete_unreferenced_blobs, release_references
from car_core.workspace.results import delete_results
from car_core.workspace.runs import reassign_run

MARK_PREFIX = "marked-"
"""The name of a mark's harness file is this, then the first 8 characters of the run id."""

SETTING_LINK_PREFIX = "setting/"
"""A scoped setting with this prefix records that its run uses the setting that the rest names."""

_OWNER_COLUMNS = {
    "runs": "id",
    "traces": "id",
    "members": "id",
    "work": "owner",
    "scoped_settings": "run",
}


def is_deleted(db: sqlite3.Connection, run_id: str) -> bool:
    return bool(db.execute("SELECT 1 FROM deleted_runs WHERE id = ?", (run_id,)).fetchone())


def require_runs(db: sqlite3.Connection, run_ids: Iterable[str]) -> None:
    for run_id in run_ids:
        if is_deleted(db, run_id):
            raise InputError(
                f"The run {run_id[:8]} was deleted from the workspace. Load its file again, or "
                "add the samples on the Runs page."
            )


def remove_members(db: sqlite3.Connection, members: Collection[tuple[str | None, str]]) -> set[str]:
    """Remove each (file name, run id) of `members`. Return the ids that no file holds any more."""
    db.executemany(
        "DELETE FROM members WHERE file IN (SELECT file FROM files WHERE name IS ?) AND id = ?",
        members,
    )
    db.executemany("DELETE FROM scoped_settings WHERE file = ? AND run = ?", members)
    return {run_id for _, run_id in members if not reassign_run(db, run_id)}


def delete_runs(db: sqlite3.Connection, run_ids: set[str]) -> None:
    """Delete `run_ids`, the results that reference them, and the files that are left empty."""
    linked_settings = _list_linked_settings(db)
    for table, column in _OWNER_COLUMNS.items():
        db.executemany(f"DELETE FROM {table} WHERE {column} = ?", zip(run_ids))
    unused_settings = linked_settings - _list_linked_settings(db)
    db.executemany("DELETE FROM settings WHERE key = ?", zip(unused_settings))
    db.executemany("INSERT OR IGNORE INTO deleted_runs VALUES (?)", zip(run_ids))
    empty_files = db.execute(
        "DELETE FROM files WHERE file NOT IN (SELECT file FROM members) RETURNING name"
    ).fetchall()
    db.executemany("DELETE FROM scoped_settings WHERE file = ?", empty_files)
    rows = db.execute("SELECT owner, kind, key, harness, value FROM results")
    delete_results(
        db,
        [row[:4] for row in rows if row[0] in run_ids or _has_reference(row[4], run_ids)],
    )
    delete_unreferenced_blobs(db, release_references(db, run_ids))


def delete_mark_files(db: sqlite3.Connection, directory: Path, run_ids: set[str]) -> None:
    """Delete the marks of `run_ids` in `directory`, which quote them, and any assignment of one."""
    stems = tuple(f"{MARK_PREFIX}{run_id[:8]}" for run_id in run_ids)
    for path in directory.glob(f"{MARK_PREFIX}*.toml"):
        if path.name.startswith(stems):
            db.execute("DELETE FROM scoped_settings WHERE value = ?", (str(path),))
            path.unlink(missing_ok=True)


def _list_linked_settings(db: sqlite3.Connection) -> set[str]:
    query = "SELECT DISTINCT key FROM scoped_settings WHERE instr(key, ?) = 1"
    rows = db.execute(query, (SETTING_LINK_PREFIX,))
    return {key.removeprefix(SETTING_LINK_PREFIX) for (key,) in rows}


def _has_reference(encoded: bytes, run_ids: set[str]) -> bool:
    with suppress(ValueError):  # a corrupt result must not prevent deletion
        hashes = re.findall(rb'"([0-9a-f]{20})"', decompress(encoded))
        return not run_ids.isdisjoint(map(bytes.decode, hashes))
    return False
