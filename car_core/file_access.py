"""Observe which files the user's code imports, reads and writes, through an audit hook."""

import hashlib
import os
import stat
import sys
import sysconfig
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT

_MAX_HASHED_BYTES = 32_000_000
"""A larger file is identified by its size and modification time."""
_TIMESTAMP_RESOLUTION_SECONDS = 2
"""A file modified more recently can change again under the same timestamp, so it is not cached."""
_SYSTEM_PREFIXES = (f"{sysconfig.get_path('stdlib')}{os.sep}", "/proc/", "/sys/", "/dev/")
_APPLICATION_PREFIX = f"{Path(__file__).parent}{os.sep}"
_EVENTS = frozenset(
    ("open", "exec", "os.listdir", "os.scandir", "os.rename", "sqlite3.connect", "subprocess.Popen")
)

type FileHashes = dict[str, str | None]
"""Hashes by absolute path, or by a pattern `DIRECTORY/*.SUFFIX`. None means no such file."""


class AccessLog:
    """The files that one module's import, or one part of a harness during a job, has used."""

    def __init__(self) -> None:
        self.reads: FileHashes = {}
        self.writes: set[str] = set()
        self.handles: FileHashes = {}
        """Files given to SQLite or a subprocess, which may read or write them."""
        self.modules: set[str] = set()
        """Source files. Threads that run their code are attributed to this log."""
        self.listed_directories: set[str] = set()

    def record_read(self, path: str) -> None:
        if path in self.writes:
            return
        content_hash = hash_file(path)
        earlier_hash = str(self.reads.setdefault(path, content_hash))
        if not earlier_hash.endswith(str(content_hash)):  # edited while in use: matches no file
            self.reads[path] = f"{earlier_hash} then {content_hash}"
        if os.path.dirname(path) in self.listed_directories:  # noqa: PTH120
            pattern = str(Path(path).with_name(f"*{Path(path).suffix}"))
            if pattern not in self.reads:
                self.reads[pattern] = hash_file(pattern)

    def record_write(self, path: str) -> None:
        self.writes.add(path)
        self.reads.pop(path, None)


import_logs: dict[str, AccessLog] = {}
"""What each user module read during its latest import, by source file."""
open_logs: list[AccessLog] = []
"""The logs of running jobs."""
_current_log: ContextVar[AccessLog | None] = ContextVar("file access log", default=None)
_is_recording: ContextVar[bool] = ContextVar("inside the audit hook", default=False)


def record_access(log: AccessLog | None) -> AbstractContextManager[object]:
    """In a `with` statement, attribute the user code that runs to `log`, unless it is None."""
    return nullcontext() if log is None else _current_log.set(log)


def hash_file(path: str) -> str | None:
    """Return a hash of the file's content, or of the file names that match a pattern."""
    file = Path(path)
    try:
        if file.name.startswith("*"):
            names = sorted(match.name for match in file.parent.glob(file.name))
            return _hash_bytes(ascii(names).encode())
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            return None
        if status.st_size > _MAX_HASHED_BYTES:
            return f"{status.st_size}/{status.st_mtime_ns}"
        if time.time() - max(status.st_mtime, status.st_ctime) < _TIMESTAMP_RESOLUTION_SECONDS:
            return _hash_bytes(file.read_bytes())
        return _hash_unchanged_file(file, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    except OSError, ValueError:
        return None


def is_user_file(path: str) -> bool:
    """Return False for the files of the system, installed packages and car_core."""
    return not (
        path.startswith(("<", _APPLICATION_PREFIX, *_SYSTEM_PREFIXES))
        or f"-packages{os.sep}" in path
        or "__pycache__" in path
    )


@cache
def install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


@lru_cache(4096)
def _hash_unchanged_file(file: Path, *_status: int) -> str:
    return _hash_bytes(file.read_bytes())


def _hash_bytes(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=10).hexdigest()


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or _is_recording.get():
        return
    token = _is_recording.set(True)
    # An exception here would abort the audited operation, which reports bad arguments itself.
    with suppress(OSError, TypeError, ValueError):
        if event == "exec":
            _record_import(getattr(arguments[0], "co_filename", "<"), sys._getframe(1))
        elif not (caller := sys._getframe(1)).f_code.co_filename.startswith("<frozen importlib"):
            for log in _find_logs(caller):
                _record_file_event(log, event, arguments)
    _is_recording.reset(token)


def _record_import(source_file: str, caller: FrameType) -> None:
    if is_user_file(source_file):
        path = _to_absolute_path(source_file)
        import_logs[path] = AccessLog()
        import_logs[path].record_read(path)
        for log in _find_logs(caller):
            log.modules.add(path)


def _record_file_event(log: AccessLog, event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("sqlite3.connect", "subprocess.Popen"):
        candidates = arguments[1] if event == "subprocess.Popen" else arguments
        for candidate in candidates if isinstance(candidates, list | tuple) else ():
            path = _to_absolute_path(os.fsdecode(candidate).removeprefix("file:").partition("?")[0])
            if path not in log.handles and is_user_file(path) and Path(path).is_file():
                log.handles[path] = hash_file(path)
        return
    path = _to_absolute_path(arguments[1] if event == "os.rename" else arguments[0] or ".")
    if not is_user_file(path):
        return
    if event in ("os.listdir", "os.scandir"):
        log.listed_directories.add(path)
    elif event == "os.rename" or arguments[2] & WRITE_FLAGS:
        log.record_write(path)
    else:
        log.record_read(path)


def _find_logs(caller: FrameType) -> list[AccessLog]:
    """Return the logs of the user code on whose behalf `caller` runs."""
    frame: FrameType | None = caller
    user_files = set()
    while frame and not (file := frame.f_code.co_filename).startswith(_APPLICATION_PREFIX):
        if frame.f_code.co_name == "<module>":
            # A notebook cell has no __file__. Its reads belong to no function.
            is_user_module = is_user_file(file) and frame.f_globals.get("__file__")
            if not is_user_module:
                return []
            return [import_logs.setdefault(_to_absolute_path(file), AccessLog())]
        if is_user_file(file):
            user_files.add(file)
        frame = frame.f_back
    if frame and not user_files:
        return []  # car_core's own I/O
    if log := _current_log.get():
        return [log]
    # A worker thread does not inherit the context.
    return [log for log in [*open_logs] if not log.modules.isdisjoint(user_files)]


def _to_absolute_path(path: str | bytes | os.PathLike[str]) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100 - a symlink may be redirected later
