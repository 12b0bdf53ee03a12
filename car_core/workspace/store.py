"""The workspace: runs, cached rollouts and replies, and results, in one SQLite file."""

import os
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import platformdirs

from car_core.errors import CarError, WorkspaceError
from car_core.json_codec import from_json
from car_core.trace import Trace, to_json
from car_core.workspace import deletion, files, results, runs
from car_core.workspace.blobs import BlobReader, BlobWriter
from car_core.workspace.database import Database
from car_core.workspace.files import LoadedFile
from car_core.workspace.results import RESULT_KEY_CONDITION, ResultKey, StoredResult
from car_core.workspace.scoped_settings import ScopedSettings
from car_core.workspace.summary import RunSummary

WORKSPACE_FILE_NAME = "workspace.sqlite"
_MAX_SIBLINGS = 500
_SELECT_WORK_SQL = "SELECT value FROM work WHERE key = ?"
_INCREMENT_REVISION_SQL = (
    "INSERT INTO settings VALUES ('revision', 1) ON CONFLICT (key) DO UPDATE SET value = value + 1"
)


def get_data_directory() -> Path:
    configured_path = os.environ.get("CAR_WORKBENCH_HOME")
    return (
        Path(configured_path).expanduser()
        if configured_path
        else platformdirs.user_data_path("car-workbench")
    )


@dataclass(frozen=True)
class AddedRuns:
    new_run_ids: list[str]
    file_names: list[str | None]
    """The unique name of the file of each trace that was passed."""


class Workspace:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        """Open `path`, a directory or a `.sqlite` or `.db` file (default: the data directory)."""
        location = get_data_directory() if path is None else Path(path)
        is_file = location.suffix in (".sqlite", ".sqlite3", ".db")
        self._db = Database(location if is_file else location / WORKSPACE_FILE_NAME)
        self.directory = self._db.path.parent
        self.scoped_settings = ScopedSettings(self._db)
        self._get_cached_summaries = lru_cache(1)(self._read_summaries)
        self._get_cached_trace = lru_cache(64)(self._read_trace)
        self._get_cached_first_runs = lru_cache(2)(self._read_first_runs)
        self._get_cached_later_trials = lru_cache(64)(self._read_later_trials)
        self._get_cached_header = lru_cache(4096)(self._read_header)
        self._get_cached_result: Any = lru_cache(128)(self._read_result)

    def close(self) -> None:
        self._db.close()

    def add(self, traces: Sequence[Trace]) -> list[str]:
        """Store `traces` and return the ids of the new ones. Existing runs' details are updated."""
        return self.add_runs(traces).new_run_ids

    def add_runs(self, traces: Sequence[Trace]) -> AddedRuns:
        """Like `add`, but also return the names that the workspace gave to the files."""
        by_file: dict[tuple[str | None, str | None], list[Trace]] = {}
        for trace in traces:
            by_file.setdefault((trace.source, trace.source_path), []).append(trace)
        with self._db.open_transaction() as db:
            recorded = {key: files.record_file(db, group) for key, group in by_file.items()}
            file_names = [recorded[trace.source, trace.source_path][0] for trace in traces]
            statuses = runs.record_runs(db, zip(traces, file_names, strict=True))
            has_changed_file = any(is_changed for _, is_changed in recorded.values())
            if has_changed_file or set(statuses.values()) - {"known"}:
                db.execute(_INCREMENT_REVISION_SQL)
        return AddedRuns([key for key, status in statuses.items() if status == "new"], file_names)

    def list_runs(self) -> list[RunSummary]:
        """Return each run once, in insertion order. The list is cached until the runs change."""
        return self._get_cached_summaries(self._revision)[0]

    def list_runs_by_file(self) -> dict[str | None, list[RunSummary]]:
        """Return the runs of each file by its unique name. A shared run is listed for each."""
        return self._get_cached_summaries(self._revision)[1]

    def list_file_runs(self, trace: Trace) -> list[RunSummary]:
        """Return the runs of the file that `trace` came from."""
        return self.list_runs_by_file().get(self.find_file(trace), [])

    def find_file(self, trace: Trace) -> str | None:
        """Return the unique name of the file that `trace` came from, or None."""
        with self._read() as db:
            return files.find_file_name(db, trace)

    def list_files(self) -> list[LoadedFile]:
        with self._read() as db:
            return files.list_files(db)

    def load_file_runs(self, file: int) -> list[Trace]:
        """Return the runs of `file`, each with that file's metadata, settings and usage."""
        with self._read() as db:
            traces = runs.read_file_runs(db, file)
        siblings: list[Trace] = []
        siblings += [replace(trace, siblings=lambda: siblings) for trace in traces]
        return siblings

    def has_run(self, run_id: str) -> bool:
        return bool(self._db.fetch_rows("SELECT 1 FROM runs WHERE id = ?", run_id))

    def load_trace(self, run_id: str, file_name: str | None = None) -> Trace:
        """Return the run as the file `file_name` holds it, or else as its first file does."""
        return self._get_cached_trace(run_id, file_name, self._revision)

    def delete(self, run_ids: Iterable[str]) -> None:
        """Delete the runs from every file, with all that is stored for them or references them."""
        with self._open_deletion() as db:
            self._delete_runs(db, set(run_ids))

    def remove_from_files(self, members: Collection[tuple[str | None, str]]) -> set[str]:
        """Remove each (file name, run id) of `members`.

        Runs that no other file holds are deleted, and their ids returned.
        """
        with self._open_deletion() as db:
            self._delete_runs(db, deleted_ids := deletion.remove_members(db, members))
        return deleted_ids

    def is_deleted(self, run_id: str) -> bool:
        """Return True if the run was deleted and has not been added since."""
        with self._read() as db:
            return deletion.is_deleted(db, run_id)

    def require_runs(self, run_ids: Iterable[str]) -> None:
        """Raise `InputError` if any process deleted one of `run_ids`."""
        with self._read() as db:
            deletion.require_runs(db, run_ids)

    def has(self, key: str) -> bool:
        return bool(self._db.fetch_rows("SELECT 1 FROM work WHERE key = ?", key))

    def get(self, key: str) -> bytes | None:
        with self._read() as db:
            row = db.execute(_SELECT_WORK_SQL, (key,)).fetchone()
            return BlobReader(db).decode_bytes(row[0]) if row else None

    def get_json(self, key: str) -> Any:
        """Return the parsed value of `key`, or None. Values share their long strings in memory."""
        with self._read() as db:
            row = db.execute(_SELECT_WORK_SQL, (key,)).fetchone()
            return BlobReader(db).decode_value(row[0]) if row else None

    def put(self, key: str, value: bytes, owner: str) -> None:
        with self._db.open_transaction() as db:
            deletion.require_runs(db, [owner])
            db.execute("DELETE FROM work WHERE key > ? AND key < ?", (f"{key}/", f"{key}0"))
            encoded = BlobWriter(db).encode_bytes(value, owner)
            db.execute("INSERT OR REPLACE INTO work VALUES (?, ?, ?)", (key, owner, encoded))

    def save_result(
        self, owner: str, kind: str, value: Any, key: str = "", harness: str = ""
    ) -> None:
        """Store the dataclass `value`, replacing one of the same owner, kind, key and harness."""
        # Unlike `dump_json`, this does not copy a string for each rollout that contains it.
        json_value = results.get_type_adapter(value.__class__).dump_python(value, mode="json")
        with self._db.open_transaction() as db:
            deletion.require_runs(db, [owner])
            results.write_result(db, (owner, kind, key, harness), time.time(), json_value)

    def load_results[T](
        self, owner: str, kind: str, result_type: type[T], harness: str | None = None
    ) -> list[StoredResult[T]]:
        """Return the results of `owner` and `kind`, newest first. Values are decoded lazily.

        If `harness` is a fingerprint, only results stored under it are returned.
        """
        rows = self._db.fetch_rows(
            "SELECT key, harness, saved FROM results WHERE owner = ? AND kind = ? "
            "AND harness = coalesce(?, harness) ORDER BY saved DESC",
            *(owner, kind, harness),
        )
        entries = []
        for key, fingerprint, saved_at in rows:
            version = (owner, kind, key, fingerprint), saved_at
            load_value = partial(self._get_cached_result, result_type, *version)
            load_header = partial(self._get_cached_header, *version)
            entries.append(StoredResult(key, fingerprint, saved_at, load_value, load_header))
        return entries

    def load_result[T](
        self, owner: str, kind: str, result_type: type[T], key: str = "", harness: str = ""
    ) -> T | None:
        """Return the result that `save_result` stored under the same arguments, or None."""
        result_key = owner, kind, key, harness
        query = f"SELECT saved FROM results WHERE {RESULT_KEY_CONDITION}"
        for (saved_at,) in self._db.fetch_rows(query, *result_key):
            result: T = self._get_cached_result(result_type, result_key, saved_at)
            return result
        return None

    def delete_result(self, owner: str, kind: str, key: str = "") -> None:
        query = "SELECT owner, kind, key, harness FROM results WHERE (owner, kind, key) = (?, ?, ?)"
        with self._db.open_transaction() as db:
            results.delete_results(db, db.execute(query, (owner, kind, key)).fetchall())

    def load_latest_result[T](
        self, owner: str, kind: str, result_type: type[T], harness: str | None = None
    ) -> T | None:
        return next(
            (entry.value for entry in self.load_results(owner, kind, result_type, harness)), None
        )

    def get_setting(self, key: str) -> str | None:
        rows = self._db.fetch_rows("SELECT value FROM settings WHERE key = ?", key)
        return rows[0][0] if rows else None

    def get_settings(self, prefix: str) -> dict[str, str]:
        return dict(
            self._db.fetch_rows("SELECT key, value FROM settings WHERE instr(key, ?) = 1", prefix)
        )

    def set_setting(self, key: str, value: str) -> None:
        with self._db.open_transaction() as db:
            db.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (key, value))

    def link_settings(self, keys: Iterable[str], owner: str) -> None:
        """Record that `owner` uses the settings `keys`. Each is deleted with its last owner."""
        rows = [(owner, deletion.SETTING_LINK_PREFIX + key) for key in keys]
        with self._db.open_transaction() as db:
            if not deletion.is_deleted(db, owner):
                db.executemany("INSERT OR IGNORE INTO scoped_settings VALUES ('', ?, ?, '')", rows)

    def dump(self, owners: Iterable[str]) -> bytes:
        """Return the rollouts and results of `owners` as JSON lines, for `restore`."""
        with self._read() as db:
            reader = BlobReader(db)
            return b"".join(
                to_json([table, *row, reader.decode_value(value)]) + b"\n"
                for owner in owners
                for table in ("work", "results")
                for *row, value in db.execute(f"SELECT * FROM {table} WHERE owner = ?", (owner,))
            )

    def restore(self, content: bytes) -> None:
        """Insert the rows that `dump` returned, except existing ones and those of deleted runs."""
        with self._db.open_transaction() as db:
            for table, *row, value in map(from_json, content.splitlines()):
                if table == "work":
                    key, owner = row
                    if not self.has(key) and not deletion.is_deleted(db, owner):
                        encoded = BlobWriter(db).encode_value(value, owner)
                        db.execute("INSERT INTO work VALUES (?, ?, ?)", (key, owner, encoded))
                    continue
                owner, kind, key, harness, saved_at = row
                query = f"SELECT 1 FROM results WHERE {RESULT_KEY_CONDITION}"
                is_stored = db.execute(query, (owner, kind, key, harness)).fetchone()
                if not is_stored and not deletion.is_deleted(db, owner):
                    results.write_result(db, (owner, kind, key, harness), saved_at, value)

    @property
    def _revision(self) -> str | None:
        """A counter that any process increments when it changes the runs. It keys the caches."""
        return self.get_setting("revision")

    def _read_summaries(
        self, _revision: str | None
    ) -> tuple[list[RunSummary], dict[str | None, list[RunSummary]]]:
        with self._read() as db:
            return runs.read_summaries(db)

    def _read_trace(self, run_id: str, file_name: str | None, _revision: str | None) -> Trace:
        with self._read() as db:
            trace = runs.read_run(db, run_id, file_name)

        return replace(trace, siblings=partial(self._load_siblings, run_id, trace))

    def _load_siblings(self, run_id: str, trace: Trace) -> list[Trace]:
        [(file,)] = self._db.fetch_rows(
            "SELECT min(file) FROM members JOIN files USING (file) WHERE id = ? AND name IS ?",
            *(run_id, trace.source),
        )
        return self._list_siblings(file, trace.task_id)

    def _list_siblings(self, file: int, task_id: str | None) -> list[Trace]:
        """Return the first `_MAX_SIBLINGS` runs of `file`, then its later trials of `task_id`."""
        revision = self._revision
        first_runs = self._get_cached_first_runs(file, revision)
        if task_id is None or len(first_runs) < _MAX_SIBLINGS:
            return first_runs
        return first_runs + self._get_cached_later_trials(file, task_id, revision)

    def _read_first_runs(self, file: int, _revision: str | None) -> list[Trace]:
        with self._read() as db:
            return self._link_siblings(file, runs.read_file_runs(db, file, _MAX_SIBLINGS))

    def _read_later_trials(self, file: int, task_id: str, _revision: str | None) -> list[Trace]:
        with self._read() as db:
            traces = runs.read_file_runs(db, file, offset=_MAX_SIBLINGS, task_id=task_id)
        return self._link_siblings(file, traces)

    def _link_siblings(self, file: int, traces: list[Trace]) -> list[Trace]:
        return [
            replace(trace, siblings=partial(self._list_siblings, file, trace.task_id))
            for trace in traces
        ]

    def _read_result(self, result_type: type, key: ResultKey, _saved_at: float) -> Any:
        adapter = results.get_type_adapter(result_type)
        with self._read() as db:
            encoded = results.read_encoded_result(db, key)
            return adapter.validate_python(BlobReader(db).decode_value(encoded))

    def _read_header(self, key: ResultKey, _saved_at: float) -> dict[str, Any]:
        with self._read() as db:
            return BlobReader(db).decode_scalar_fields(results.read_encoded_result(db, key))

    @contextmanager
    def _read(self) -> Iterator[sqlite3.Connection]:
        """Open a read transaction, and convert decoding errors to `WorkspaceError`."""
        try:
            with self._db.open_snapshot() as db:
                yield db
        except CarError:
            raise
        except TypeError, ValueError, LookupError:
            raise WorkspaceError(
                f"An entry in the workspace {self._db.path} is damaged. Delete its run on the Runs "
                "page, or restore the workspace from a backup."
            ) from None

    def _delete_runs(self, db: sqlite3.Connection, run_ids: set[str]) -> None:
        deletion.delete_runs(db, run_ids)
        deletion.delete_mark_files(db, self.directory / "harnesses", run_ids)

    @contextmanager
    def _open_deletion(self) -> Iterator[sqlite3.Connection]:
        with self._db.open_transaction() as db:
            yield db
            db.execute(_INCREMENT_REVISION_SQL)
        self._db.fetch_rows("PRAGMA wal_checkpoint(TRUNCATE)")  # the log still holds the old pages
        self._get_cached_result.cache_clear()
