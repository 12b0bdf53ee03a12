"""Replace a file so that a crash or a full disk leaves its previous content intact."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from uuid import uuid4

from car_core.errors import InputError


def write_atomically(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> None:
    """Write `chunks` to `path`, following symlinks and keeping an existing file's permissions."""
    target = Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser fails on "~nobody"
    try:
        if target.exists() and not target.is_file():  # a device or pipe, such as /dev/stdout
            with target.open("wb") as stream:
                stream.writelines(chunks)
        else:
            _replace_file(target.resolve(), chunks)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. "
            "Name a writable file in an existing directory with free space."
        ) from None


def _replace_file(target: Path, chunks: Iterable[bytes]) -> None:
    temporary_path = target.with_name(f".{uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as stream:
            if target.exists():
                target.open("r+b").close()  # a rename would ignore that the file is read-only
                shutil.copymode(target, temporary_path)
            stream.writelines(chunks)
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
