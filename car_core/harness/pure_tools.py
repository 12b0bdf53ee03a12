"""Compute the results of scratchpad and calculator tools, which depend only on their arguments.

An implementation is used only if it reproduces every recorded result of the tool.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from car_core.harness.writes import is_error_result
from car_core.trace import ToolCall

type PureTool = Callable[[ToolCall], str | None]
"""Returns None for a call that it cannot answer."""

_SCRATCHPAD_NAME = re.compile(r"(^|__)(think|thought|reflect|noop|TodoWrite)$", re.IGNORECASE)
_CALCULATOR_NAME = re.compile(r"(^|__)(calculate|calculator)$", re.IGNORECASE)
_ARITHMETIC = re.compile(r"(?!.*\*\*)[\d+\-*/(). ]{1,500}")
_MAX_ACKNOWLEDGEMENT_LENGTH = 200
"""A longer result that was recorded only once may depend on the arguments."""
_NUMBER_FORMATS: tuple[Callable[[float], str], ...] = (
    lambda value: str(round(value, 10)),
    lambda value: str(round(float(value), 10)),
    lambda value: str(round(float(value), 2)),
    lambda value: str(round(value, 2)),
    lambda value: str(value),
    lambda value: str(float(value)),
)


def infer_pure_tool(name: str, recorded_calls: Sequence[ToolCall]) -> PureTool | None:
    """Return an implementation of the tool `name` that agrees with `recorded_calls`, or None."""
    calls = [call for call in recorded_calls if not is_error_result(call)]
    for tool in _iterate_candidates(name, calls):
        if all(tool(call) == call.result for call in calls):
            return tool
    return None


def _iterate_candidates(name: str, calls: Sequence[ToolCall]) -> Iterator[PureTool]:
    if _CALCULATOR_NAME.search(name):
        yield from (partial(_calculate, number_format) for number_format in _NUMBER_FORMATS)
    elif _SCRATCHPAD_NAME.search(name):
        result = (calls[0].result or "") if calls else ""
        if calls and (text := _get_text_argument(calls[0])) and text in result:
            prefix, _, suffix = result.partition(text)
            yield lambda call: f"{prefix}{_get_text_argument(call) or ''}{suffix}"
        if len({call.key for call in calls}) > 1 or len(result) <= _MAX_ACKNOWLEDGEMENT_LENGTH:
            yield lambda call: result


def _get_text_argument(call: ToolCall) -> str | None:
    match list(call.arguments.values()):
        case [str(text)]:
            return text
    return None


def _calculate(number_format: Callable[[float], str], call: ToolCall) -> str | None:
    from simpleeval import InvalidExpression, simple_eval

    expression = _get_text_argument(call) or ""
    if not _ARITHMETIC.fullmatch(expression):
        return None
    try:
        return number_format(simple_eval(expression))
    except InvalidExpression, SyntaxError, ArithmeticError, TypeError, RecursionError:
        return None  # only the real tool knows its error text
