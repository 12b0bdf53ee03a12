"""Identify loaded files, and track the runs of each. A run in several files is stored once.

A file's identity is its `name`, which is unique in the workspace and survives a reload. Its
`source` is the name that the importer gave it, which other files may share.
"""

import os
import sqlite3
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import PurePath

from car_core.trace import Trace, to_json

_PER_FILE_FIELDS = ("settings", "score", "label", "name", "usage", "source", "metadata")
"""Stored per file: runs of two configurations can share an id and differ in these fields."""

type _Member = tuple[str, bytes]
"""A run id, and the JSON of its `_PER_FILE_FIELDS`."""


@dataclass(frozen=True)
class LoadedFile:
    number: int
    """The row id. It changes whenever a load changes the file's content."""
    source: str | None
    """The unique name, such as `results.json (2)`. None for runs that came from no file."""
    run_ids: list[str]
    """In file order. Identical trials repeat their id."""
    original_name: str | None
    """The name that it was loaded under, such as `results.json`."""


@dataclass(frozen=True)
class _StoredFile:
    number: int
    name: str | None
    path: str | None
    members: list[_Member]

    @property
    def run_ids(self) -> set[str]:
        return {run_id for run_id, _ in self.members}


def record_file(db: sqlite3.Connection, traces: Sequence[Trace]) -> tuple[str | None, bool]:
    """Record `traces`, some or all runs of one file. Return its name, and whether it changed.

    An extended or corrected file replaces its earlier version.
    """
    source, path = traces[0].source, traces[0].source_path
    members = [(t.id, to_json({key: getattr(t, key) for key in _PER_FILE_FIELDS})) for t in traces]
    run_ids = {trace.id for trace in traces}
    candidates = _list_candidates(db, source, path)
    for file in candidates:
        if path and file.path == path and len(members) == 1 and members[0] in file.members:
            return file.name, False  # the command line's usual case: skip hashing the siblings
    file_run_ids = _get_file_run_ids(traces) if candidates else run_ids
    versions = [file for file in candidates if _is_version_of(file, path, file_run_ids)]
    if not versions:
        name = source and create_unique_name(db, source, path)
        db.execute("UPDATE files SET path = NULL WHERE path = ?", (path,))  # it was overwritten
        _insert_file(db, name, source, path, members)
        return name, True

    file = max(
        versions,
        key=lambda file: (
            file.path == path,
            -len(file.run_ids ^ file_run_ids),
            file.name == source,
        ),
    )
    if _count_run_ids(members) < _count_run_ids(file.members) or run_ids != file_run_ids:
        stored_ids = file.run_ids
        members = file.members + [member for member in members if member[0] not in stored_ids]
    if Counter(members) == Counter(file.members) and path in (None, file.path):
        return file.name, False
    _replace_file(db, file, members, path or file.path)
    for fragment in versions:
        if fragment is not file and fragment.path is None and fragment.run_ids < run_ids:
            _merge_file(db, fragment, file.name)
    return file.name, True


def find_file_name(db: sqlite3.Connection, trace: Trace) -> str | None:
    """Return the name of the stored file that `trace` came from, or None if there is none."""
    query = (
        "SELECT name FROM members CROSS JOIN files USING (file) WHERE id = :id "
        "AND coalesce(path = :path, :source IN (name, source)) "
        "ORDER BY (path = :path) IS TRUE DESC, name = :source DESC LIMIT 1"
    )
    # A run that is not stored, such as a rollout's transcript, belongs to the file that it names.
    fallback_query = "SELECT name FROM files WHERE path = :path OR :path IS NULL AND name = :source"
    values = {"id": trace.id, "path": trace.source_path, "source": trace.source}
    row = db.execute(query, values).fetchone() or db.execute(fallback_query, values).fetchone()
    return row[0] if row else None


def list_files(db: sqlite3.Connection) -> list[LoadedFile]:
    """Return the loaded files in load order."""
    files: dict[int, LoadedFile] = {}
    query = "SELECT file, name, source, id FROM members JOIN files USING (file)"
    for file, name, source, run_id in db.execute(f"{query} ORDER BY members.rowid"):
        files.setdefault(file, LoadedFile(file, name, [], source)).run_ids.append(run_id)
    return list(files.values())


def create_unique_name(db: sqlite3.Connection, source: str, path: str | None = None) -> str:
    """Return `source`, qualified by the directory of `path` or by a number if it is taken."""
    directory = PurePath(path.removesuffix(source)).name if path else ""
    head, separator, tail = source.partition("/")
    qualifiers = chain([directory] if directory else [], map(str, count(2)))
    names = chain([source], (f"{head} ({text}){separator}{tail}" for text in qualifiers))
    query = "SELECT 1 FROM files WHERE name = ?"
    return next(name for name in names if not db.execute(query, (name,)).fetchone())


def _list_candidates(
    db: sqlite3.Connection, source: str | None, path: str | None
) -> list[_StoredFile]:
    """Return the stored files with this `source` or `path`, except those at another path.

    A file whose path no longer exists may have been moved, so it is included.
    """
    query = "SELECT file, name, path FROM files WHERE source IS ? OR name = ? OR path = ?"
    members_query = "SELECT id, details FROM members WHERE file = ? ORDER BY rowid"
    return [
        _StoredFile(number, name, stored_path, db.execute(members_query, (number,)).fetchall())
        for number, name, stored_path in db.execute(query, (source, source, path)).fetchall()
        if path is None or stored_path in (None, path) or not os.path.lexists(stored_path)
    ]


def _get_file_run_ids(traces: Sequence[Trace]) -> set[str]:
    """Return the ids of all runs in the file that `traces` were taken from."""
    run_ids = {trace.id for trace in traces}
    sibling_ids = {run.id for run in traces[0].siblings() if run.source == traces[0].source}
    return sibling_ids if run_ids <= sibling_ids else run_ids


def _is_version_of(file: _StoredFile, path: str | None, run_ids: set[str]) -> bool:
    """Return True if `file` is another version of the file at `path` that holds `run_ids`."""
    stored_ids = file.run_ids
    if path and file.path == path:
        return not stored_ids.isdisjoint(run_ids)
    return stored_ids <= run_ids or run_ids <= stored_ids


def _replace_file(
    db: sqlite3.Connection, file: _StoredFile, members: list[_Member], path: str | None
) -> None:
    """Replace the members of `file`. Runs that it loses keep their results, in a separate file."""
    [(source,)] = db.execute("SELECT source FROM files WHERE file = ?", (file.number,))
    _delete_file(db, file)
    run_ids = {run_id for run_id, _ in members}
    if removed_members := [member for member in file.members if member[0] not in run_ids]:
        name = create_unique_name(db, f"{file.name} (replaced runs)")
        _insert_file(db, name, name, None, removed_members)
        _copy_settings(db, file.name, name)
    _insert_file(db, file.name, source, path, members)


def _merge_file(db: sqlite3.Connection, fragment: _StoredFile, name: str | None) -> None:
    """Remove `fragment`, all of whose runs are in the file `name`, and move its settings there."""
    _delete_file(db, fragment)
    _copy_settings(db, fragment.name, name)
    db.execute("DELETE FROM scoped_settings WHERE file = ?", (fragment.name,))


def _copy_settings(db: sqlite3.Connection, old_name: str | None, new_name: str | None) -> None:
    db.execute(
        "INSERT OR IGNORE INTO scoped_settings "
        "SELECT ?, run, key, value FROM scoped_settings WHERE file = ?",
        (new_name, old_name),
    )


def _insert_file(
    db: sqlite3.Connection,
    name: str | None,
    source: str | None,
    path: str | None,
    members: list[_Member],
) -> None:
    query = "INSERT INTO files (name, source, path) VALUES (?, ?, ?)"
    file = db.execute(query, (name, source, path)).lastrowid
    db.executemany("INSERT INTO members VALUES (?, ?, ?)", [(file, *member) for member in members])


def _delete_file(db: sqlite3.Connection, file: _StoredFile) -> None:
    for table in ("files", "members"):
        db.execute(f"DELETE FROM {table} WHERE file = ?", (file.number,))


def _count_run_ids(members: list[_Member]) -> Counter[str]:
    return Counter(run_id for run_id, _ in members)
