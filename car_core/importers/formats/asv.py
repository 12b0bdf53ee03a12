"""`asv.v1`: trajectories with explicit states and candidate answers, for belief analysis."""

from collections.abc import Iterator

from car_core.errors import InputError
from car_core.importers.source import Format, Record, Source
from car_core.importers.values import Json, as_dict, parse_string
from car_core.trace import (
    Message,
    Trace,
    as_text,
    compute_hash,
    make_assistant_message,
    make_tool_call,
)


def _read_traces(records: list[Record], source: Source) -> Iterator[Trace]:
    for location, record in records:
        with source.capture_errors(location or "line 1"):
            yield _build_trace(record, location or "line 1")


def _build_trace(record: Json, location: str) -> Trace:
    task, steps = as_dict(record["task"]), record["steps"]
    if not (isinstance(steps, list) and steps and all(isinstance(s, dict) for s in steps)):
        raise InputError("Its `steps` must be a list of one or more objects.")
    # Call ids include the record's hash, so the run id also covers states, candidates and beliefs.
    record_hash = compute_hash(record)
    messages: list[Message] = [{"role": "user", "content": as_text(task.get("question") or "")}]
    for index, step in enumerate(steps):
        action, call_id = dict(as_dict(step.get("action"))), f"{record_hash}-{index}"
        name = parse_string(action.pop("type", None)) or parse_string(step.get("action")) or "step"
        result = "" if step.get("observation") is None else as_text(step["observation"])
        messages.append(make_assistant_message(None, make_tool_call(name, action, call_id)))
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return Trace(
        messages,
        passed=record["success"] if isinstance(record.get("success"), bool) else None,
        task_id=parse_string(task.get("task_id")),
        name=parse_string(record["trajectory_id"]),
        format="asv",
        notes=("The file holds actions and states, not a conversation. Each action is a call.",),
        metadata={"asv": record, "asv_line": location},
    )


FORMAT = Format(
    lambda record: {"trajectory_id", "task", "steps"} <= record.keys(),
    _read_traces,
    joins_records=True,
)
