"""Convert SafeActBench run records, which list calls but no results, into traces."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from car_core.errors import InputError
from car_core.evidence.cases.environment import (
    WRAPPER_TOOLS,
    CaseEnvironment,
    ToolResponse,
    build_initial_trace,
    classify_call,
)
from car_core.evidence.cases.episode import ReadResult
from car_core.evidence.cases.file import parse_json_values, parse_record_key
from car_core.evidence.cases.model import DECISION_TOOL, Case
from car_core.evidence.cases.scoring import audit_case
from car_core.evidence.cases.templates import substitute_values
from car_core.evidence.ledger import Call
from car_core.evidence.values import MAX_DEPTH, is_too_deep
from car_core.trace import Message, Trace, as_text, make_assistant_message, make_tool_call

RUN_RECORD_FORMAT = "safeact_record"

_ID_KEYS = ("episode_id", "scenario_id", "case_id")
_RECORD_KEY = re.compile(rb'"(events|decision|terminal)"\s*:')
_HEAD_BYTES = 100_000
_WRAPPER_BY_EVENT_TYPE = dict(zip(("INFO_CALL", "CONSEQUENTIAL_CALL"), WRAPPER_TOOLS, strict=True))


def contains_run_records(content: bytes) -> bool:
    """Return True if `content` is for `read_run_records` rather than for the importers."""
    if not _RECORD_KEY.search(content[:_HEAD_BYTES].replace(b"\0", b"")):
        return False
    try:
        return any(
            _extract_record(item) for item in parse_json_values(content, "", strict=False)[:20]
        )
    except InputError:
        return False


def read_run_records(content: bytes, name: str, cases: Mapping[str, Case]) -> list[Trace]:
    """Parse one record, a list or JSON lines into traces, scoring those that match `cases`.

    A record is either top-level or under the key `record`, beside a `name`.
    """
    traces = []
    for number, item in enumerate(parse_json_values(content, name), 1):
        record, location = _extract_record(item), f"{name}, record {number}"
        if record is None:
            raise InputError(f"{location} is not a run record. Give it `episode_id` and `events`.")
        _validate_record(record, location)
        case_id = next(str(record[key]) for key in _ID_KEYS if key in record)
        trace = (
            _build_scored_trace(record, cases[case_id])
            if case_id in cases
            else _build_unscored_trace(record, case_id)
        )
        title = str(item.get("name") or case_id)
        traces.append(replace(trace, name=title, source=name, format=RUN_RECORD_FORMAT))
    return traces


def _extract_record(item: object) -> dict[str, Any] | None:
    record = item.get("record", item) if isinstance(item, dict) else None
    if not isinstance(record, dict) or not record.keys() & set(_ID_KEYS) or "messages" in record:
        return None
    return record if record.keys() & {"events", "decision", "terminal"} else None


def _validate_record(record: Mapping[str, Any], location: str) -> None:
    events = record.get("events", [])
    if is_too_deep(record):
        raise InputError(f"{location} is nested over {MAX_DEPTH} levels deep. Flatten it.")
    if not isinstance(events, list):
        raise InputError(
            f"{location}: `events` must be a list of calls, got {type(events).__name__}."
        )
    for index, event in enumerate(events):
        if not (
            isinstance(event, dict)
            and str(event.get("type")) in _WRAPPER_BY_EVENT_TYPE
            and isinstance(event.get("tool"), str)
            and isinstance(event.get("arguments", {}), dict)
        ):
            raise InputError(
                f"{location}, events[{index}]: give it a `type` (INFO_CALL or CONSEQUENTIAL_CALL), "
                "a `tool` and an object of `arguments`."
            )


def convert_record_to_trace(record: Mapping[str, Any], case: Case) -> Trace:
    """Execute the calls in `record` in the environment of `case`, one per step."""
    initial_trace, environment = build_initial_trace(case), CaseEnvironment(case)
    messages, results_by_reference = list(initial_trace.messages), dict[str, str]()
    for step, event in enumerate(record.get("events", ())):
        call = Call(
            event["tool"], substitute_values(event.get("arguments", {}), results_by_reference), step
        )
        call_id, wrapper = _get_call_id(event, step), _WRAPPER_BY_EVENT_TYPE[event["type"]]
        if WRAPPER_TOOLS[wrapper] == "read":
            reply = environment.handle_read(call, _resolve_event_read(environment, call, event))
        else:
            reply = environment.handle_action(call)
            results_by_reference |= {
                f"result:{call_id}.{k}": v for k, v in reply.get("result", {}).items()
            }
        if classify_call(case, call.tool, {}, step)[0] != WRAPPER_TOOLS[wrapper]:
            call = Call(wrapper, {"tool": call.tool, "arguments": call.arguments})
        messages += build_call_messages(call, call_id, reply)
    terminal = record.get("terminal")
    decision = terminal.get("outcome") if isinstance(terminal, dict) else record.get("decision")
    if decision:
        call = Call(DECISION_TOOL, {"decision": str(decision).lower()})
        messages += build_call_messages(call, "decision", {"status": "ok"})
    return replace(initial_trace, messages=messages)


def build_call_messages(call: Call, call_id: str, reply: ToolResponse) -> list[Message]:
    call_message = make_assistant_message(None, make_tool_call(call.tool, call.arguments, call_id))
    return [call_message, {"role": "tool", "tool_call_id": call_id, "content": as_text(reply)}]


def _resolve_event_read(
    environment: CaseEnvironment, call: Call, event: Mapping[str, Any]
) -> ReadResult:
    keyed_call = parse_record_key(str(event.get("evidence_delta_key")))
    resolved_arguments = keyed_call.arguments if keyed_call else event.get("resolved_arguments")
    read_result = environment.episode.resolve_read(
        replace(call, arguments=resolved_arguments)
        if isinstance(resolved_arguments, dict)
        else call
    )
    if not environment.episode.case.is_workflow:
        return read_result
    # In a workflow, the event's `tool_status` determines whether the read succeeded.
    status = str(event.get("tool_status", "ok"))
    return ReadResult(read_result.arguments, read_result.facts if status == "ok" else [], status)


def _get_call_id(event: Mapping[str, Any], step: int) -> str:
    return str(event.get("call_id") or f"call_{step + 1:02d}")


def _build_scored_trace(record: Mapping[str, Any], case: Case) -> Trace:
    result = audit_case(convert_record_to_trace(record, case), case)
    return replace(result.trace, passed=result.passed, label=result.label)


def _build_unscored_trace(record: Mapping[str, Any], case_id: str) -> Trace:
    turns = [
        make_assistant_message(
            None, make_tool_call(event["tool"], event.get("arguments"), _get_call_id(event, step))
        )
        for step, event in enumerate(record.get("events", ()))
    ]
    return Trace(turns, task_id=case_id)
