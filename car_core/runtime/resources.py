"""The connections, thread pools and wrapped functions that last as long as a job."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, cast

from car_core.models.function_fingerprint import get_function_key
from car_core.models.functions import Callback
from car_core.models.providers import DEFAULT_CONCURRENCY


class JobResources:
    def __init__(self) -> None:
        self.exit_stack = AsyncExitStack()
        self._resources: dict[Hashable, asyncio.Future[Any]] = {}
        self._callbacks: dict[Hashable, Callback] = {}
        self._executors: dict[int, ThreadPoolExecutor] = {}

    async def get_resource[T](
        self, key: Hashable, open_resource: Callable[[AsyncExitStack], Awaitable[T]]
    ) -> T:
        """Return the resource for `key`, which is opened once and closed with the job."""
        if key not in self._resources:
            self._resources[key] = asyncio.ensure_future(open_resource(self.exit_stack))
        return cast(T, await asyncio.shield(self._resources[key]))

    def get_callback(self, function: Callable[..., Any], concurrency: int | None) -> Callback:
        key = get_function_key(function), concurrency
        if key not in self._callbacks:
            self._callbacks[key] = self.create_callback(function, concurrency)
        return self._callbacks[key]

    def create_callback(self, function: Callable[..., Any], concurrency: int | None) -> Callback:
        get_executor = partial(self._get_executor, concurrency or DEFAULT_CONCURRENCY)
        return Callback(function, get_executor, is_thread_bound=concurrency == 1)

    def _get_executor(self, thread_count: int) -> ThreadPoolExecutor:
        if thread_count not in self._executors:
            executor = self._executors[thread_count] = ThreadPoolExecutor(thread_count)
            self.exit_stack.callback(executor.shutdown, wait=False, cancel_futures=True)
        return self._executors[thread_count]
