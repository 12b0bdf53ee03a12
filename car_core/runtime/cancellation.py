"""Why a job is ending, and the cancellation of the waits that are in progress."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Literal

from car_core.errors import CarError
from car_core.models.base import JobCancelledError

StopReason = Literal["stopped", "over_budget", "failed"]


class Cancellation:
    """Only `stop` is thread-safe."""

    def __init__(self) -> None:
        self.reason: StopReason | None = None
        self.error: CarError | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self._scopes: set[asyncio.Timeout] = set()

    def stop(self) -> None:
        """Stop the job. In-flight requests are cancelled, and received responses are kept."""
        self.reason = "failed" if self.error else "stopped"
        if self.loop is not None:
            with suppress(RuntimeError):  # the job has already ended
                self.loop.call_soon_threadsafe(self._cancel_scopes)

    def fail(self, error: CarError) -> None:
        self.error = self.error or error
        self.stop()

    def mark_over_budget(self) -> None:
        """Send no further request. Those in flight are paid for, so they may finish."""
        self.reason = self.reason or "over_budget"

    async def await_unless_stopped[T](self, awaitable: Awaitable[T]) -> T:
        """Await `awaitable`, or raise JobCancelledError as soon as the job stops or fails."""
        scope = asyncio.timeout(0 if self.reason in ("stopped", "failed") else None)
        try:
            async with scope:
                self._scopes.add(scope)
                return await awaitable
        except TimeoutError:
            raise JobCancelledError from None
        finally:
            self._scopes.discard(scope)

    def create_no_result_error(self) -> CarError:
        if self.reason == "stopped":
            return CarError("Stopped before there was a result. Run again to go on.")
        return CarError("The budget ran out before there was a result. Raise it and run again.")

    def _cancel_scopes(self) -> None:
        for scope in self._scopes:
            if not scope.expired():
                scope.reschedule(0)
