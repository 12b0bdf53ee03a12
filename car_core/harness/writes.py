"""Compare the writes of a run with an expected list, or with a benchmark's reference solution."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from car_core.errors import InputError
from car_core.trace import ToolCall, ToolKind, Trace, compute_hash

GetToolKind = Callable[[str], ToolKind]
NamedCall = tuple[str, Mapping[str, Any]]


def matches_writes(
    run: Trace, from_step: int, actions: Sequence[Mapping[str, Any]], get_tool_kind: GetToolKind
) -> bool:
    """Return True if the successful writes of `run` equal those in `actions`, in any order."""
    expected_writes, actual_writes = (
        _count_writes(calls, run, get_tool_kind)
        for calls in (_list_actions(actions), _list_successful_calls(run, from_step))
    )
    return expected_writes == actual_writes


def matches_reference_writes(run: Trace, from_step: int, get_tool_kind: GetToolKind) -> bool:
    """Return True if `run` makes the writes of its reference actions or of a passing trial.

    The benchmarks compare final databases, which other writes than the reference's can produce.
    """
    if run.reference_actions is None:
        raise InputError(
            "This run's file has no reference actions. List the writes in `writes_equal`."
        )

    def count_writes(calls: Iterable[NamedCall]) -> Counter[str]:
        sorted_calls = ((name, _sort_list_arguments(arguments)) for name, arguments in calls)
        return _count_writes(sorted_calls, run, get_tool_kind)

    writes = count_writes(_list_successful_calls(run, from_step))
    return writes == count_writes(_list_actions(run.reference_actions)) or any(
        writes == count_writes(_list_successful_calls(trial, from_step))
        for trial in list_task_trials(run)
        if trial.passed
    )


def list_task_trials(run: Trace) -> list[Trace]:
    """Return the runs in the file of `run` that have its task and a recorded outcome."""
    if run.task_id is None or run.reference_actions is None:
        return []
    return [
        trial
        for trial in run.siblings()
        if trial.task_id == run.task_id
        and trial.passed is not None
        and trial.reference_actions == run.reference_actions
    ]


def is_error_result(call: ToolCall) -> bool:
    """Return True if `call.is_error` is set or, as in many logs, its result starts with "error"."""
    return call.is_error or (call.result or "").lstrip()[:5].lower() == "error"


def normalize_numbers(value: Any) -> Any:
    """Convert integral floats in `value` to int, recursively, so 250.0 hashes like 250."""
    if isinstance(value, dict):
        return {key: normalize_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(normalize_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _list_actions(actions: Sequence[Mapping[str, Any]]) -> list[NamedCall]:
    return [(action["name"], action.get("arguments", {})) for action in actions]


def _list_successful_calls(run: Trace, from_step: int) -> list[NamedCall]:
    calls = (call for step in run.steps[from_step:] for call in step.calls)
    return [(call.name, call.arguments) for call in calls if not is_error_result(call)]


def _count_writes(
    calls: Iterable[NamedCall], run: Trace, get_tool_kind: GetToolKind
) -> Counter[str]:
    return Counter(
        compute_hash(name, normalize_numbers(arguments))
        for name, arguments in calls
        if get_tool_kind(name) in ("write", "unknown") and name not in run.ending_tools
    )


def _sort_list_arguments(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Sort the arguments that are lists of strings, such as item ids.

    Several lists are sorted as the columns of one table, so that paired items stay paired. If
    their lengths differ, `arguments` is returned unchanged.
    """
    columns = {
        name: value
        for name, value in sorted(arguments.items())
        if isinstance(value, list) and value and all(isinstance(item, str) for item in value)
    }
    if len(set(map(len, columns.values()))) != 1:
        return arguments
    rows = sorted(zip(*columns.values(), strict=True))
    return {**arguments, **{name: [row[i] for row in rows] for i, name in enumerate(columns)}}
