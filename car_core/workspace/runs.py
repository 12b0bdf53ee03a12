"""Store each run once, merging the details from every log that contains it."""

import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from car_core.errors import InputError
from car_core.json_codec import from_json
from car_core.trace import Trace, to_json
from car_core.trace.native import FORMAT_MARKER, from_record, to_record
from car_core.workspace.blobs import BlobReader, BlobWriter
from car_core.workspace.summary import RunSummary

_TOOL_SCHEMA_KEYS = ("tools", "tools_inferred", "notes")
"""Taken from a single record, because `notes` says whether the tool schemas were inferred."""


def record_runs(
    db: sqlite3.Connection, traces: Iterable[tuple[Trace, str | None]]
) -> dict[str, Literal["new", "revised", "known"]]:
    """Store each (trace, file name) of `traces`, and return the status of each run id."""
    reader, writer = BlobReader(db), BlobWriter(db)
    statuses: dict[str, Literal["new", "revised", "known"]] = {}
    for trace, file_name in traces:
        if trace.id in statuses:
            continue
        record = to_record(trace) | {"source": file_name}
        row = db.execute("SELECT record FROM traces WHERE id = ?", (trace.id,)).fetchone()
        if row is None:
            summary = replace(RunSummary.from_trace(trace), source=file_name)
            _write_run(db, writer, trace.id, record, summary)
            db.execute("DELETE FROM deleted_runs WHERE id = ?", (trace.id,))
            statuses[trace.id] = "new"
            continue
        statuses[trace.id] = "known"
        with suppress(ValueError):  # a corrupt stored record is overwritten
            stored = {"source": None} | reader.decode_value(row[0])
            if (record := _merge_records(stored, from_json(to_json(record)))) == stored:
                continue
        _write_run(db, writer, trace.id, record, RunSummary.from_trace(from_record(record)))
        statuses[trace.id] = "revised"
    return statuses


def read_run(db: sqlite3.Connection, run_id: str, file_name: str | None) -> Trace:
    """Return the run as the file `file_name` holds it, or else as its first file does."""
    row = db.execute("SELECT record FROM traces WHERE id = ?", (run_id,)).fetchone()
    if row is None:
        raise InputError("That run is not in the workspace. Load its file again.")
    record = BlobReader(db).decode_value(row[0])
    name, details = max(
        _list_memberships(db, run_id),
        key=lambda member: (
            file_name is not None and member[0] == file_name,
            member[0] == record.get("source"),
        ),
    )
    if name != record.get("source"):
        record |= from_json(details) | {"source": name}
    return from_record(record)


def read_file_runs(
    db: sqlite3.Connection, file: int, limit: int = -1, offset: int = 0, task_id: str | None = None
) -> list[Trace]:
    """Return up to `limit` runs of `file` from `offset`, each with that file's details.

    If `task_id` is given, return only its trials among them.
    """
    query = (
        "SELECT id, details, name FROM members JOIN files USING (file) "
        "WHERE file = ? ORDER BY members.rowid LIMIT ? OFFSET ?"
    )
    record_query = (
        "SELECT record FROM runs CROSS JOIN traces USING (id) WHERE id = :id "
        "AND (:task_id IS NULL OR CAST(summary AS TEXT) ->> 'task_id' = :task_id)"
    )
    reader = BlobReader(db)
    return [
        from_record(reader.decode_value(record) | from_json(details) | {"source": name})
        for run_id, details, name in db.execute(query, (file, limit, offset))
        for (record,) in db.execute(record_query, {"id": run_id, "task_id": task_id})
    ]


def read_summaries(
    db: sqlite3.Connection,
) -> tuple[list[RunSummary], dict[str | None, list[RunSummary]]]:
    """Return each run once in insertion order, and the distinct runs of each file by its name."""
    summaries = {
        run_id: RunSummary.from_stored(from_json(summary))
        for run_id, summary in db.execute("SELECT id, summary FROM runs ORDER BY rowid")
    }
    by_file: dict[str | None, dict[str, RunSummary]] = {}
    query = "SELECT name, id, members.rowid FROM members JOIN files USING (file) ORDER BY 3"
    for name, run_id, rowid in db.execute(query):
        summary = summaries[run_id]
        if name != summary.source:
            [(details,)] = db.execute("SELECT details FROM members WHERE rowid = ?", (rowid,))
            summary = summary.apply_file_details(name, from_json(details))
        by_file.setdefault(name, {}).setdefault(run_id, summary)
    for runs in by_file.values():
        for run_id, summary in runs.items():
            if run_id not in by_file.get(summaries[run_id].source, ()):  # its file was renamed
                summaries[run_id] = summary
    return list(summaries.values()), {name: list(runs.values()) for name, runs in by_file.items()}


def reassign_run(db: sqlite3.Connection, run_id: str) -> bool:
    """Give the record the details of a file that still holds the run. Return False if none."""
    if not _list_memberships(db, run_id):
        return False
    with suppress(ValueError):  # a corrupt record must not prevent deletion
        trace = read_run(db, run_id, None)
        _write_run(db, BlobWriter(db), run_id, to_record(trace), RunSummary.from_trace(trace))
    return True


def _list_memberships(db: sqlite3.Connection, run_id: str) -> list[tuple[str | None, bytes]]:
    query = "SELECT name, details FROM members JOIN files USING (file) WHERE id = ?"
    return db.execute(f"{query} ORDER BY members.rowid", (run_id,)).fetchall()


def _write_run(
    db: sqlite3.Connection,
    writer: BlobWriter,
    run_id: str,
    record: dict[str, Any],
    summary: RunSummary,
) -> None:
    db.execute(
        "INSERT INTO runs VALUES (?, ?) ON CONFLICT DO UPDATE SET summary = excluded.summary",
        (run_id, to_json(summary)),
    )
    encoded = writer.encode_value(record, run_id)
    db.execute("INSERT OR REPLACE INTO traces VALUES (?, ?)", (run_id, encoded))


def _merge_records(stored: dict[str, Any], incoming: dict[str, Any]) -> dict[str, Any]:
    """Merge two records of a run.

    `incoming` overrides `stored` if both have the same source; otherwise it only adds missing keys.
    """
    primary, fallback = (
        (incoming, stored) if incoming.get("source") == stored.get("source") else (stored, incoming)
    )
    merged = {
        key: value for key, value in (fallback | primary).items() if key not in _TOOL_SCHEMA_KEYS
    }
    # Equal ids imply equal texts, but a later version also keeps images and signatures.
    newest_record = max(primary, fallback, key=lambda record: record[FORMAT_MARKER])
    merged |= {key: newest_record[key] for key in (FORMAT_MARKER, "messages")}
    for key in merged.keys() & {"metadata", "settings"}:
        merged[key] = fallback.get(key, {}) | primary.get(key, {})
    schema_record = max(
        primary, fallback, key=lambda record: ("tools" in record, "tools_inferred" not in record)
    )
    return merged | {key: schema_record[key] for key in _TOOL_SCHEMA_KEYS if key in schema_record}
