"""Rows of the `results` table. A result is any dataclass, stored as JSON."""

import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from car_core.errors import InputError
from car_core.trace import compute_hash
from car_core.workspace.blobs import BlobWriter, delete_unreferenced_blobs, release_references

if TYPE_CHECKING:
    from pydantic import TypeAdapter

type ResultKey = tuple[str, str, str, str]
"""Owner, kind, key and harness fingerprint."""

RESULT_KEY_CONDITION = "(owner, kind, key, harness) = (?, ?, ?, ?)"


@dataclass(frozen=True)
class StoredResult[T]:
    key: str
    harness: str
    saved_at: float
    _load_value: Callable[[], T] = field(repr=False, compare=False)
    _load_header: Callable[[], dict[str, Any]] = field(repr=False, compare=False)

    @cached_property
    def value(self) -> T:
        """Decoded on first access, so that listing results costs no more than their keys."""
        return self._load_value()

    @property
    def header(self) -> dict[str, Any]:
        """The value's top-level scalar fields, to filter by without keeping `value` in memory."""
        return self._load_header()


def read_encoded_result(db: sqlite3.Connection, key: ResultKey) -> bytes:
    row = db.execute(f"SELECT value FROM results WHERE {RESULT_KEY_CONDITION}", key).fetchone()
    if row is None:
        raise InputError("That result was deleted from the workspace. Run its job again.")
    return bytes(row[0])


def write_result(db: sqlite3.Connection, key: ResultKey, saved_at: float, value: Any) -> None:
    """Insert or replace the result `key`. `value` consists of JSON types."""
    holder = compute_hash(*key)
    previous_blob_ids = release_references(db, [holder])
    row = (*key, saved_at, BlobWriter(db).encode_value(value, holder))
    db.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?)", row)
    delete_unreferenced_blobs(db, previous_blob_ids)


def delete_results(db: sqlite3.Connection, keys: Sequence[ResultKey]) -> None:
    db.executemany(f"DELETE FROM results WHERE {RESULT_KEY_CONDITION}", keys)
    delete_unreferenced_blobs(db, release_references(db, (compute_hash(*key) for key in keys)))


@cache
def get_type_adapter(result_type: type) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(result_type)
