"""Write a command's output file without overwriting one of its inputs or a trace."""

import os
from collections.abc import Iterable
from pathlib import Path

from car_core.atomic_write import write_atomically
from car_core.errors import InputError
from car_core.importers.archives import ARCHIVE_MAGICS
from car_core.importers.diagnosis import NotATraceError
from car_core.importers.loading import read_path

type PathLike = str | os.PathLike[str]


def write_output(path: PathLike, content: bytes, inputs: Iterable[PathLike | None] = ()) -> Path:
    """Validate `path`, then write `content` to it atomically."""
    validate_output_path(path, inputs)
    write_atomically(path, [content])
    return Path(path)


def validate_output_path(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """Raise InputError if `path` is a trace, one of `inputs` or a link to one, or has no directory.

    A command that spends money calls this first.
    """
    target = os.path.expanduser(path)  # noqa: PTH111 - pathlib raises on some invalid names
    if os.path.isdir(target) or not os.path.isdir(Path(target).parent):  # noqa: PTH112
        raise InputError(f"Cannot write {path}. Name a file in an existing directory.")
    if not os.path.isfile(target):  # noqa: PTH113
        return
    if any(item and os.path.isfile(item) and Path(target).samefile(item) for item in inputs):  # noqa: PTH113
        raise InputError(f"The output would overwrite the input {path}. Name a new file.")
    if _may_contain_trace(Path(target)):
        raise InputError(
            f"The output would overwrite the trace {path}. Name a new file, or delete that one."
        )


def _may_contain_trace(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            head = stream.read(4096).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")
    except OSError:
        return True
    try:
        read_path(path)
    except NotATraceError:
        return False
    except InputError:  # a damaged or oversized trace, or one of a newer format version
        return head.startswith((b"{", b"[", *ARCHIVE_MAGICS))
    return True
