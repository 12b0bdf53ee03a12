"""A lock per job key, across threads and processes. The system releases it if its holder dies."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from car_core.errors import WorkspaceError
from car_core.trace import compute_hash

_POLL_SECONDS = 0.1


class JobLock:
    def __init__(self, workspace_directory: Path, job_key: str) -> None:
        from filelock import FileLock

        self._path = workspace_directory / "locks" / f"{compute_hash(job_key)}.lock"
        # In a notebook, the thread that releases the lock is not the one that acquired it.
        self._lock = FileLock(self._path, thread_local=False)

    async def acquire(self, on_wait: Callable[[], None]) -> None:
        """Wait for the lock. `on_wait` is called once if another run of the job holds it."""
        if not self._try_acquire():
            on_wait()
            while not self._try_acquire():
                await asyncio.sleep(_POLL_SECONDS)

    def release(self) -> None:
        if self._lock.is_locked:
            # filelock rejects an unlinked inode, so a waiter locks a new file. Windows refuses to
            # unlink an open file, and there filelock deletes it.
            with suppress(OSError):
                self._path.unlink()
        self._lock.release()

    def _try_acquire(self) -> bool:
        try:
            self._lock.acquire(blocking=False)
        except TimeoutError:
            return False
        except OSError as error:
            raise WorkspaceError(
                f"Cannot create {self._path} ({error.strerror}). Make its directory writable."
            ) from None
        return True
