"""Call user-supplied functions, synchronous or async, from the event loop."""

import asyncio
import inspect
import sqlite3
import sys
from annotationlib import Format
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from time import perf_counter
from typing import Any

from car_core.errors import CarError, InputError
from car_core.models.base import (
    NO_USAGE,
    InfrastructureError,
    JobCancelledError,
    ModelResponse,
    Request,
    RetryableError,
)
from car_core.models.usage import parse_usage
from car_core.trace import Usage, clean_message, make_assistant_message, truncate_text
from car_core.trace.history_cache import copy_messages
from car_core.trace.secrets import mask_text

_SLOW_SECONDS = 0.005
_SLOW_CALL_THRESHOLD = 3
_USAGE_KEYS = frozenset({"input_tokens", "output_tokens", "prompt_tokens", "cost"})


class Callback:
    """An awaitable wrapper around a user function.

    A synchronous function runs inline until three consecutive calls exceed 5 ms, and then moves to
    the thread pool, unless it uses a SQLite connection of this thread. No call is repeated.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        get_executor: Callable[[], Executor],
        is_thread_bound: bool,
    ) -> None:
        """If `is_thread_bound` is True, slow calls do not move `function` to the thread pool."""
        self.function, self._get_executor = function, get_executor
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._slow_call_count = 0
        self._is_thread_bound = is_thread_bound

    @cached_property
    def parameters(self) -> frozenset[str]:
        try:
            signature = inspect.signature(self.function, annotation_format=Format.STRING)
            return frozenset(signature.parameters)
        except TypeError, ValueError:  # some built-ins have no signature
            return frozenset()

    @property
    def is_concurrent(self) -> bool:
        """True if calls can overlap: the function is async or runs in the thread pool."""
        is_slow = self._slow_call_count >= _SLOW_CALL_THRESHOLD and not self._is_thread_bound
        return self.is_async or is_slow

    @property
    def is_instant(self) -> bool:
        return not (self._slow_call_count or self.is_concurrent)

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_async:
            return await self.function(*args, **kwargs)
        if self.is_concurrent:
            try:
                result = await asyncio.wrap_future(
                    self._get_executor().submit(self._call_timed, args, kwargs)
                )
            except sqlite3.ProgrammingError as error:
                if "same thread" not in str(error):
                    raise
                self._is_thread_bound = True  # it used no connection while it was observed
                raise InfrastructureError(
                    f"{get_function_name(self.function)} used a SQLite connection of another "
                    "thread. Set `concurrency=1` in the harness, or connect in each call."
                ) from error
        else:
            result = self._call_inline(args, kwargs)
        if type(result) not in (dict, str, bool) and inspect.isawaitable(result):
            self.is_async = True
            return await result
        return result

    def _call_inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `function` on this thread with no running event loop, so it can use `asyncio.run`.

        Retrying it on another thread would repeat its side effects, and always using a thread would
        break objects that are bound to this one. These are asyncio's hooks for loop implementers.
        """
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        asyncio._leave_task(loop, task)
        asyncio._set_running_loop(None)
        try:
            if self._slow_call_count == _SLOW_CALL_THRESHOLD - 1 and not self._is_thread_bound:
                with self._detect_sqlite_use():
                    return self._call_timed(args, kwargs)
            return self._call_timed(args, kwargs)
        finally:
            asyncio._set_running_loop(loop)
            asyncio._enter_task(loop, task)

    @contextmanager
    def _detect_sqlite_use(self) -> Iterator[None]:
        """Bind `function` to this thread if the block uses a connection that it did not open."""
        has_connected = False

        def observe_call(_frame: object, event: str, callee: Any) -> None:
            nonlocal has_connected
            if event == "c_call" and not has_connected:
                has_connected = callee is sqlite3.connect
                if isinstance(callee.__self__, sqlite3.Connection | sqlite3.Cursor):
                    self._is_thread_bound = True

        previous_profiler = sys.getprofile()
        sys.setprofile(observe_call)
        try:
            yield
        finally:
            sys.setprofile(previous_profiler)

    def _call_timed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start_time = perf_counter()
        result = self.function(*args, **kwargs)
        self._slow_call_count = (
            self._slow_call_count + 1 if perf_counter() - start_time > _SLOW_SECONDS else 0
        )
        return result


def get_function_name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def to_infrastructure_error(role: str, function: object, error: Exception) -> Exception:
    """Convert an exception from a user function to an InfrastructureError that names its `role`.

    The engine's own errors are returned unchanged. Connection errors and timeouts become retryable.
    """
    if isinstance(error, CarError | InfrastructureError | JobCancelledError):
        return error
    error_type = (
        RetryableError if isinstance(error, ConnectionError | TimeoutError) else InfrastructureError
    )
    return error_type(
        f"The {role} {get_function_name(function)} raised {type(error).__name__}: "
        f"{truncate_text(mask_text(str(error)), 200)}. Fix it and run again."
    )


class FunctionModel:
    """A backend that calls `function(messages)`, which returns an assistant message or its text.

    `tools` and `seed` are also passed if the function declares them. A returned dict may
    report `usage`.
    """

    def __init__(self, callback: Callback) -> None:
        self.callback = callback
        self._optional_parameters = [
            name for name in ("tools", "seed") if name in callback.parameters
        ]

    async def complete(self, request: Request) -> ModelResponse:
        optional_arguments = {name: getattr(request, name) for name in self._optional_parameters}
        try:
            result = await self.callback(copy_messages(request.messages), **optional_arguments)
        except Exception as error:
            raise to_infrastructure_error("function", self.callback.function, error) from error
        if isinstance(result, ModelResponse):
            return result
        if isinstance(result, str):
            return ModelResponse(make_assistant_message(result))
        usage = NO_USAGE
        try:
            if type(result) is dict and "usage" in result:
                result = dict(result)
                usage = _parse_reported_usage(result.pop("usage"))
            message = clean_message(
                {"role": "assistant", **result} if type(result) is dict else result
            )
            if message["role"] != "assistant":
                raise InputError(f"its role is {message['role']}")
        except InputError as error:
            raise InputError(
                f"{get_function_name(self.callback.function)} returned "
                f"something unusable: {error}. "
                "Return an assistant message as a dict, or its text."
            ) from None
        return ModelResponse(message, usage)


def _parse_reported_usage(reported: Any) -> Usage:
    """Accept a `Usage`, or the usage of an OpenAI or Anthropic reply as a dict or an SDK object."""
    if reported is None:
        return NO_USAGE
    fields = asdict(reported) if isinstance(reported, Usage) else reported
    fields = fields.model_dump() if hasattr(fields, "model_dump") else fields
    try:
        usage = parse_usage(fields)[0]
        counts = usage.input_tokens, usage.output_tokens, usage.cached_tokens
        is_valid = all(type(count) is int and count >= 0 for count in counts)
        is_valid &= not _USAGE_KEYS.isdisjoint(fields)
        is_valid &= usage.cost is not None or fields.get("cost") is None
    except AttributeError, TypeError:
        is_valid = False
    if not is_valid:
        raise InputError(
            "its `usage` needs `input_tokens` and `output_tokens` as counts, or `cost` in US "
            f"dollars, got {reported!r:.60}"
        )
    return usage
