"""Encode JSON values so that each long string is stored once, in the `blobs` table.

An encoded value is either plain JSON, or a Zstandard frame of JSON in which each long string is
replaced by a reference. `blob_references` lists the holders of each blob: a run id for the run's
record and cache entries, or the hash of a result's primary key.
"""

import hashlib
import sqlite3
import sys
from collections.abc import Callable, Iterable
from compression import zstd
from typing import Any

from car_core.json_codec import from_json
from car_core.trace import to_json

MIN_BLOB_LENGTH = 256
"""A shorter string saves less than its blob's index entries cost."""
_MIN_COMPRESSED_BYTES = 1024
_REFERENCE_PREFIX = "\0"
"""Followed by a blob id. A string that itself starts with it is always stored as a blob."""
_ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"
"""Invalid as UTF-8, so no uncompressed value starts with it."""


class BlobWriter:
    """Encodes values inside one write transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._blob_ids: dict[str, int] = {}

    def encode_value(self, value: Any, holder: str) -> bytes:
        """Return the encoding of `value`, and record that `holder` references its blobs."""
        referenced_ids = set()

        def replace_text(text: str) -> str:
            if text not in self._blob_ids:
                self._blob_ids[text] = self._insert_blob(text)
            referenced_ids.add(blob_id := self._blob_ids[text])
            return f"{_REFERENCE_PREFIX}{blob_id}"

        serialized = to_json(_map_blob_strings(value, replace_text))
        if not referenced_ids:
            return _compress_if_large(serialized)
        self._db.executemany(
            "INSERT OR IGNORE INTO blob_references VALUES (?, ?)",
            [(holder, blob_id) for blob_id in referenced_ids],
        )
        return zstd.compress(serialized, 1)

    def encode_bytes(self, content: bytes, holder: str) -> bytes:
        """Like `encode_value` for serialized JSON. Other `content` is returned unchanged."""
        if len(content) < MIN_BLOB_LENGTH:
            return content
        try:
            value = from_json(content)
        except ValueError:
            return content
        return self.encode_value(value, holder)

    def _insert_blob(self, text: str) -> int:
        content = text.encode(errors="surrogatepass")
        digest = hashlib.sha256(content).digest()[:16]
        for (blob_id,) in self._db.execute("SELECT id FROM blobs WHERE hash = ?", (digest,)):
            return int(blob_id)
        row = digest, _compress_if_large(content)
        return self._db.execute("INSERT INTO blobs VALUES (NULL, ?, ?)", row).lastrowid or 0


class BlobReader:
    """Decodes values inside one transaction. Corrupt data raises `ValueError`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._texts: dict[str, str] = {}

    def decode_value(self, encoded: bytes) -> Any:
        value = from_json(decompress(encoded))
        return _map_blob_strings(value, self._read_blob) if _is_compressed(encoded) else value

    def decode_scalar_fields(self, encoded: bytes) -> dict[str, Any]:
        """Decode the fields of a JSON object that are neither objects nor arrays."""
        fields = from_json(decompress(encoded))
        scalars = {key: v for key, v in fields.items() if not isinstance(v, dict | list)}
        if _is_compressed(encoded):
            scalars = _map_blob_strings(scalars, self._read_blob)
        return scalars

    def decode_bytes(self, encoded: bytes) -> bytes:
        return to_json(self.decode_value(encoded)) if _is_compressed(encoded) else encoded

    def _read_blob(self, reference: str) -> str:
        if reference not in self._texts:
            query = "SELECT content FROM blobs WHERE id = ?"
            [(content,)] = self._db.execute(query, (int(reference[1:]),))
            # Interning gives all decoded values one copy, which is freed with the last of them.
            self._texts[reference] = sys.intern(decompress(content).decode(errors="surrogatepass"))
        return self._texts[reference]


def release_references(db: sqlite3.Connection, holders: Iterable[str]) -> set[int]:
    """Delete the references of `holders`, and return the ids of the blobs that they referenced."""
    query = "DELETE FROM blob_references WHERE holder = ? RETURNING blob"
    return {blob_id for holder in holders for (blob_id,) in db.execute(query, (holder,))}


def delete_unreferenced_blobs(db: sqlite3.Connection, blob_ids: Iterable[int]) -> None:
    db.executemany(
        "DELETE FROM blobs WHERE id = ? "
        "AND NOT EXISTS (SELECT 1 FROM blob_references WHERE blob = blobs.id)",
        zip(blob_ids),
    )


def decompress(encoded: bytes) -> bytes:
    """Return the uncompressed bytes of `encoded`, with blob references unresolved."""
    try:
        return zstd.decompress(encoded) if _is_compressed(encoded) else encoded
    except zstd.ZstdError as error:
        raise ValueError(error) from None


def _is_compressed(encoded: bytes) -> bool:
    return encoded[:4] == _ZSTANDARD_MAGIC


def _compress_if_large(content: bytes) -> bytes:
    return zstd.compress(content, 1) if len(content) >= _MIN_COMPRESSED_BYTES else content


def _map_blob_strings(value: Any, convert: Callable[[str], str]) -> Any:
    """Return a copy of `value` with `convert` applied to each long string and each reference."""
    if isinstance(value, str):
        is_blob = len(value) >= MIN_BLOB_LENGTH or value.startswith(_REFERENCE_PREFIX)
        return convert(value) if is_blob else value
    if isinstance(value, dict):
        return {key: _map_blob_strings(item, convert) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_map_blob_strings(item, convert) for item in value]
    return value
