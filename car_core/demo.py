"""The public demo's sandbox: all I/O is denied, except what the server grants at startup.

An audit hook enforces this for files, sockets and processes, so new code needs no check of its own.
"""

import errno
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from car_core.errors import InputError
from car_core.file_access import WRITE_FLAGS
from car_core.paths import APP_DIRECTORY, SAMPLES_DIRECTORY

DEMO_ENV_VAR = "CAR_WORKBENCH_DEMO"
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")

Capability = Literal["network", "process", "user code", "regular expression", "read", "write"]

_ACTIONS: dict[Capability, str] = {
    "network": "contact a server",
    "process": "start a program",
    "user code": "run your code",
    "regular expression": "run a regular expression",
    "read": "open files",
    "write": "save files",
}
_EVENT_CAPABILITIES: dict[str, Capability] = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), "network"),
    **dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname"), "network"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.fork"), "process"),
    **dict.fromkeys(("os.spawn", "os.posix_spawn", "os.forkpty", "os.startfile"), "process"),
    **dict.fromkeys(("open", "os.listdir", "os.scandir"), "read"),
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "os.truncate", "os.chmod"), "write"),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), "write"),
    **dict.fromkeys(("shutil.rmtree", "sqlite3.connect"), "write"),
}
_TWO_PATH_EVENTS = ("os.rename", "os.link", "os.symlink")


class CapabilityError(InputError, PermissionError):
    """An operation was not granted. It is an OSError, which libraries expect from denied I/O."""

    def __str__(self) -> str:
        return str(self.strerror)


@dataclass(frozen=True)
class Grants:
    readable_paths: Sequence[Path] = ()
    writable_paths: Sequence[Path] = ()
    trusted_thread: threading.Thread | None = None
    """The web server's own thread, which is not restricted. Pages and jobs run in other threads."""

    def allows(self, capability: Capability, path: str | None) -> bool:
        if threading.current_thread() is self.trusted_thread:
            return True
        if path is None:
            return False
        roots = [*self.writable_paths, *(self.readable_paths if capability == "read" else ())]
        resolved_path = Path(os.path.realpath(path))
        return any(resolved_path.is_relative_to(root) for root in roots)


_grants: Grants | None = None


def is_demo() -> bool:
    """Return True if the server was asked to run as the demo."""
    return os.environ.get(DEMO_ENV_VAR, "") not in ("", "0")


def check_address(address: str, demo: bool) -> None:
    if address not in LOOPBACK_HOSTS and not demo:
        raise InputError(
            f"The dashboard has no login and can read your files, so it will not listen on "
            f"{address}. Use 127.0.0.1, or show the samples to others with car-workbench --demo."
        )


def build_demo_grants(scratch_directory: Path, trusted_thread: threading.Thread | None) -> Grants:
    """Grant reading the samples and the installed code, and writing in `scratch_directory`."""
    from site import getusersitepackages
    from zoneinfo import TZPATH

    library_paths = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    library_paths += [getusersitepackages(), *(p for p in sys.path if p.endswith("-packages"))]
    application_paths = [APP_DIRECTORY / name for name in ("app.py", "pages", ".streamlit")]
    paths: list[str | Path] = [
        *library_paths,
        *TZPATH,
        *application_paths,
        Path(__file__).parent,
        SAMPLES_DIRECTORY,
    ]
    readable_paths = [Path(os.path.realpath(path)) for path in paths]
    return Grants(readable_paths, [scratch_directory.resolve()], trusted_thread)


@contextmanager
def restrict_process(grants: Grants) -> Iterator[None]:
    """Deny every capability that `grants` does not allow, in all threads, until the block ends."""
    global _grants
    _install_audit_hook()
    previous_grants, _grants = _grants, grants
    try:
        yield
    finally:
        _grants = previous_grants


def require_capability(capability: Capability, path: str | None = None) -> None:
    """Raise CapabilityError if the process is restricted and `capability` was not granted.

    Call it only for an operation that may raise no audit event.
    """
    if _grants is not None and not _grants.allows(capability, path):
        message = f"The demo cannot {_ACTIONS[capability]}. Install the workbench to do that."
        raise CapabilityError(errno.EACCES, message)


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_check_audit_event)


def _check_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _grants is None or (capability := _EVENT_CAPABILITIES.get(event)) is None:
        return
    caller = sys._getframe(1)
    if capability not in ("read", "write"):
        if caller.f_code.co_name != "_fallback_socketpair":  # asyncio's wake-up socket on Windows
            require_capability(capability)
        return
    if event == "open" and arguments[2] & WRITE_FLAGS:
        capability = "write"
    for argument in arguments[: 2 if event in _TWO_PATH_EVENTS else 1]:
        if isinstance(argument, int):  # a file descriptor, checked when it was opened
            continue
        path = os.fsdecode(argument or ".")
        # The importer lists sys.path, and rmtree uses names relative to a checked directory.
        is_import_scan = event == "os.listdir" and caller.f_code.co_name == "_fill_cache"
        if not (is_import_scan or caller.f_code.co_name.startswith("_rmtree")):
            require_capability(capability, path)
