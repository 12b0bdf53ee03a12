"""Save revisions of runs to a native trace file without modifying a saved line in place.

A small file is replaced atomically on each write. A large one is appended to, so that a write costs
the size of its run, and is compacted once enough of it is superseded. Readers keep the last
revision of each recording. A lock file serializes processes.
"""

import atexit
import mmap
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from io import BufferedRandom
from pathlib import Path

from filelock import FileLock

from car_core.atomic_write import write_atomically
from car_core.errors import InputError
from car_core.json_codec import to_json
from car_core.trace import Trace
from car_core.trace.native import FORMAT_MARKER, RECORDING_KEY, to_record

MIN_APPEND_BYTES = 256 * 1024
_MAX_SUPERSEDED_SHARE = 0.25
_LOCK_TIMEOUT_SECONDS = 60
_RECORDING_ID = re.compile(rf'\{{"{FORMAT_MARKER}":\d+,"{RECORDING_KEY}":"([^"]+)"'.encode())
_UNCOMMITTED_PREFIX = f'#"{FORMAT_MARKER}"'.encode()
"""A line starts with "#", which readers skip as a comment, until all of it is on disk."""


class TraceFile:
    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, threading.RLock()
        self._superseded_bytes = 0
        atexit.register(self.compact)

    def validate_path(self) -> None:
        """Raise InputError if `path` is not writable or has content other than native traces.

        Called before the agent starts.
        """
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as stream:
                stream.seek(0)
                head = stream.read(100)
            if head.strip() and f'"{FORMAT_MARKER}"'.encode() not in head:
                raise InputError(f"{self.path} is not a native trace file. Record to another file.")
            with self._create_process_lock():
                pass
        except OSError as error:
            raise InputError(
                f"Cannot record to {self.path}: {error.strerror}. "
                "path must be a writable file in a writable directory."
            ) from None

    def write_revision(self, recording_id: str, trace: Trace, previous_size: int = 0) -> int:
        """Save `trace` as the latest revision of `recording_id`, and return its size in bytes.

        `previous_size` is the size of the revision that it supersedes.
        """
        header = dict.fromkeys([FORMAT_MARKER]) | {
            RECORDING_KEY: recording_id
        }  # fixes the key order
        line = to_json(header | to_record(trace)) + b"\n"
        with self.lock:
            with self._create_process_lock():
                self.path.touch()
                size = self.path.stat().st_size
                if size < MIN_APPEND_BYTES:
                    self._rewrite_file(line)
                else:
                    self._append_line(line)
                    self._superseded_bytes += previous_size
            if self._superseded_bytes > size * _MAX_SUPERSEDED_SHARE:
                self.compact()
        return len(line)

    def compact(self) -> None:
        """Remove superseded revisions. On failure, such as a full disk, the file remains valid."""
        with self.lock, suppress(OSError, InputError):
            if self._superseded_bytes and self.path.exists():
                self._superseded_bytes = 0
                with self._create_process_lock():
                    self._rewrite_file()

    def _create_process_lock(self) -> FileLock:
        return FileLock(self.path.with_name(f".{self.path.name}.lock"), _LOCK_TIMEOUT_SECONDS)

    def _rewrite_file(self, *new_lines: bytes) -> None:
        def iterate_lines() -> Iterator[bytes]:
            with self.path.open("rb") as stream:
                for line in stream:
                    if not line.startswith(_UNCOMMITTED_PREFIX):
                        yield line if line.endswith(b"\n") else line + b"\n"
            yield from new_lines

        recording_ids = [
            match[1] if (match := _RECORDING_ID.match(line)) else None for line in iterate_lines()
        ]
        last_indices = {recording_id: index for index, recording_id in enumerate(recording_ids)}
        write_atomically(
            self.path,
            (
                line
                for index, line in enumerate(iterate_lines())
                if index >= len(recording_ids)
                or recording_ids[index] is None
                or last_indices[recording_ids[index]] == index
            ),
        )

    def _append_line(self, line: bytes) -> None:
        with self.path.open("r+b") as stream:
            start = _prepare_append(stream)
        try:
            with self.path.open("r+b") as stream:
                stream.seek(start)
                stream.write(b"#" + line[1:])
                stream.flush()
                os.fsync(stream.fileno())
                stream.seek(start)
                stream.write(line[:1])
        except OSError:
            os.truncate(self.path, start)
            raise


def _prepare_append(stream: BufferedRandom) -> int:
    """Remove a killed writer's uncommitted line, and return the offset for the next line."""
    with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        last_line_start = content.rfind(b"\n", 0, len(content) - 1) + 1
        prefix = content[last_line_start : last_line_start + len(_UNCOMMITTED_PREFIX)]
        has_newline = content[-1:] == b"\n"
    if _UNCOMMITTED_PREFIX.startswith(prefix):
        return stream.truncate(last_line_start)
    stream.seek(0, os.SEEK_END)
    if not has_newline:
        stream.write(b"\n")
    return stream.tell()


@cache
def get_trace_file(path: Path) -> TraceFile:
    """Return the cached TraceFile for `path`, so that clients recording to it share one lock."""
    return TraceFile(path)
