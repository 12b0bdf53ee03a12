"""Execute a tool's function, and convert its return value or exception to a result."""

from collections.abc import Callable
from json import JSONDecodeError
from typing import NamedTuple

from car_core.errors import CarError
from car_core.models.functions import Callback, to_infrastructure_error
from car_core.trace import ToolCall, as_text, parse_arguments

_POSSIBLE_ARGUMENT_ERRORS = (LookupError, TypeError, ArithmeticError, FileNotFoundError)


class ToolResult(NamedTuple):
    content: str
    is_error: bool = False

    @classmethod
    def from_call(cls, recorded_call: ToolCall) -> ToolResult:
        return cls(recorded_call.result or "", recorded_call.is_error)


def create_invalid_arguments_result(call: ToolCall) -> ToolResult:
    return ToolResult(f"Error: the arguments of {call.name} are not a JSON object.", is_error=True)


async def run_tool(
    callback: Callback, call: ToolCall, has_recorded_success: Callable[[], bool]
) -> ToolResult:
    """Execute `call`. Argument errors become error results; others raise InfrastructureError."""
    arguments = parse_arguments(call.raw_arguments)
    if arguments is None:
        return create_invalid_arguments_result(call)
    try:
        result = await callback(**arguments)
    except Exception as error:
        if _is_argument_error(error, has_recorded_success):
            return ToolResult(f"Error: {error}", is_error=True)
        raise to_infrastructure_error("tool", callback.function, error) from error
    if isinstance(result, ToolResult):
        return result
    return ToolResult("" if result is None else as_text(result))


def _is_argument_error(error: Exception, has_recorded_success: Callable[[], bool]) -> bool:
    """Return True if `error` should be sent to the agent as a tool error.

    ValueError qualifies, except CarError and JSONDecodeError. `_POSSIBLE_ARGUMENT_ERRORS` qualify
    only if the same call did not succeed in the recording.
    """
    if isinstance(error, CarError | JSONDecodeError):
        return False
    may_be_argument_error = isinstance(error, _POSSIBLE_ARGUMENT_ERRORS)
    return isinstance(error, ValueError) or (may_be_argument_error and not has_recorded_success())
