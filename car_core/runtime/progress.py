"""Publish rate-limited snapshots of a job's partial result, and notices of long retries."""

import asyncio
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import monotonic
from typing import Any

REPORT_SECONDS = 0.1
LONG_RETRY_SECONDS = 2.0
RETRY_NOTICE_INTERVAL_SECONDS = 10.0


@dataclass(frozen=True)
class Progress:
    partial: Any = None
    """The partial result, of the type that the job returns."""
    fraction: float | None = None
    note: str = ""


class ProgressReporter:
    def __init__(self, listener: Callable[[Progress], None] | None) -> None:
        self._listener, self._next_publish_time = listener, 0.0
        self._latest_report: tuple[Callable[[], object], float | None, str] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def report(
        self, partial: Callable[[], object], fraction: float | None = None, note: str = ""
    ) -> None:
        """Publish `partial()` at most ten times a second. A timer publishes a deferred report."""
        if self._listener is None:
            return
        self._latest_report = partial, fraction, note
        if (delay := self._next_publish_time - monotonic()) <= 0:
            self._publish()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(delay, self._publish)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None

    def _publish(self) -> None:
        self.cancel()
        if self._listener and self._latest_report:
            start_time, (partial, fraction, note) = monotonic(), self._latest_report
            self._listener(Progress(partial(), fraction, note))
            # Back off after a slow snapshot, so reporting takes at most 20% of the time.
            self._next_publish_time = monotonic() + REPORT_SECONDS + 4 * (monotonic() - start_time)


class RetryReporter:
    """Holds the latest retryable error, and passes long retries and drops to `listener`."""

    def __init__(self, listener: Callable[[str], None] | None) -> None:
        self._listener, self._next_notice_time = listener, 0.0
        self.reason: str | None = None
        self._reported_settings: set[tuple[str, str]] = set()

    def report_dropped_settings(self, model_name: str, names: Iterable[str]) -> None:
        for name in names:
            if self._listener and (model_name, name) not in self._reported_settings:
                self._reported_settings.add((model_name, name))
                self._listener(f"{model_name} does not take {name}, so requests go without it.")

    def report_retry(self, reason: str, elapsed_seconds: float, delay_seconds: float) -> None:
        """Record that a request, first sent `elapsed_seconds` ago, waits `delay_seconds`."""
        self.reason = reason
        is_long = elapsed_seconds + delay_seconds >= LONG_RETRY_SECONDS
        if self._listener and is_long and monotonic() >= self._next_notice_time:
            self._next_notice_time = monotonic() + RETRY_NOTICE_INTERVAL_SECONDS
            self._listener(f"Retrying in {math.ceil(delay_seconds)} s. {reason}")
