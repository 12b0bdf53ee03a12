"""Limit concurrent requests, and lower the limit while the provider is rate-limiting."""

import asyncio
from collections import deque
from time import monotonic


class AdaptiveConcurrencyLimiter:
    """An AIMD semaphore: a rate limit halves the limit, and each success adds 1 / limit."""

    def __init__(self, max_concurrency: int) -> None:
        self.max_concurrency = max_concurrency
        self.in_flight = 0
        self._limit = float(max_concurrency)
        self._reduced_at = 0.0
        self._waiters: deque[asyncio.Future[None]] = deque()

    def try_acquire(self) -> bool:
        if self._waiters or self.in_flight >= int(self._limit):
            return False
        self.in_flight += 1
        return True

    async def acquire(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._notify_waiters()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self.in_flight -= 1
        if self._waiters:
            self._notify_waiters()

    def record_success(self) -> None:
        if self._limit < self.max_concurrency:
            self._limit = min(self.max_concurrency, self._limit + 1 / self._limit)

    def record_rate_limit(self, sent_at: float) -> None:
        # Ignore requests sent before the last reduction: they report the same rate limit.
        if sent_at >= self._reduced_at:
            self._limit, self._reduced_at = max(1.0, self._limit / 2), monotonic()

    def _notify_waiters(self) -> None:
        while self._waiters and self.in_flight < int(self._limit):
            waiter = self._waiters.popleft()
            if not waiter.done():
                self.in_flight += 1
                waiter.set_result(None)
