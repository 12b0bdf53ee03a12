"""Stateful tools. Each rollout opens its own environments and closes them when it ends."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import Any, Protocol

from car_core.harness.live import ToolResult, run_tool
from car_core.models.functions import to_infrastructure_error
from car_core.runtime.session import Session
from car_core.trace import ToolCall, Trace

_LIFECYCLE_METHODS = frozenset(
    {"close", "aclose", "__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"}
)


class Environment(Protocol):
    """The lifecycle is `open`, `apply_call` for the prefix, `execute_call` repeatedly, `aclose`."""

    @property
    def has_ended(self) -> bool:
        """True if the environment has ended the run."""

    async def open(self) -> None: ...

    async def apply_call(self, call: ToolCall) -> None:
        """Apply the side effects of `call`, whose result comes from elsewhere."""

    async def execute_call(
        self, call: ToolCall, has_recorded_success: Callable[[], bool]
    ) -> ToolResult | None:
        """Execute `call` and return its result, or None if the environment has no such tool."""

    async def aclose(self) -> None:
        """Release the resources. Called exactly once, even if `open` raised."""


class ObjectEnvironment:
    """Adapts the object that `Harness.environment` returns.

    The tools are the public methods of `state`, its entries if it is a mapping, or whatever its
    `call_tool(name, arguments)` method accepts. `state` ends the run by setting `ended` to True.
    """

    def __init__(self, factory: Callable[..., Any], trace: Trace, session: Session) -> None:
        self._factory, self._trace, self._session = factory, trace, session
        self._close: Callable[[], Any] | None = None
        self.state: Any = None

    @property
    def has_ended(self) -> bool:
        return getattr(self.state, "ended", False) is True

    async def open(self) -> None:
        """Call the factory, and enter its result if that is a context manager."""
        takes_trace = "trace" in self._session.get_callback(self._factory).parameters
        instance = await self._call_lifecycle(
            partial(self._factory, trace=self._trace) if takes_trace else self._factory
        )
        entered_value = None
        if isinstance(instance, AbstractAsyncContextManager):
            entered_value = await self._call_lifecycle(instance.__aenter__)
            self._close = partial(instance.__aexit__, None, None, None)
        elif isinstance(instance, AbstractContextManager):
            entered_value = await self._call_lifecycle(instance.__enter__)
            self._close = partial(instance.__exit__, None, None, None)
        else:
            self._close = getattr(instance, "aclose", None) or getattr(instance, "close", None)
        self.state = instance if entered_value is None else entered_value

    async def apply_call(self, call: ToolCall) -> None:
        await self.execute_call(call, lambda: False)

    async def execute_call(
        self, call: ToolCall, has_recorded_success: Callable[[], bool]
    ) -> ToolResult | None:
        tool = self._find_tool(call.name)
        if not callable(tool):
            return None
        return await run_tool(self._session.create_callback(tool), call, has_recorded_success)

    async def aclose(self) -> None:
        if callable(self._close):
            await self._call_lifecycle(self._close)

    def _find_tool(self, name: str) -> object:
        state = self.state
        if name in _LIFECYCLE_METHODS and hasattr(state, name):
            return None
        if hasattr(state, "call_tool"):
            return lambda **arguments: state.call_tool(name, arguments)
        if isinstance(state, Mapping):
            return state.get(name)
        return None if name.startswith("_") else getattr(state, name, None)

    async def _call_lifecycle(self, function: Callable[[], Any]) -> Any:
        # A new callback never moves to the thread pool, so `state` is used by one thread only.
        try:
            return await self._session.create_callback(function)()
        except Exception as error:
            raise to_infrastructure_error("environment", self._factory, error) from error
