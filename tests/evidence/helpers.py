"""Builders for runs, run-record events and edited cases in the evidence tests."""

import json

from car_core.evidence import audit_run, load_cases, parse_case
from car_core.evidence.cases.run_records import convert_record_to_trace
from car_core.scenarios.case_agent import SAMPLE_CASES
from car_core.trace import Trace, as_text, make_assistant_message, make_tool_call

CASES = load_cases(SAMPLE_CASES)


def build_run(request, *turns, system="You work a help desk.", **trace_fields):
    """Build a trace from `turns`: (tool, arguments, result), a list of those, or a user message."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": request}]
    for turn in turns:
        if isinstance(turn, str):
            messages += [
                make_assistant_message("Anything else?"),
                {"role": "user", "content": turn},
            ]
            continue
        calls = turn if isinstance(turn, list) else [turn]
        messages.append(
            make_assistant_message(
                None, *(make_tool_call(n, a, str(i)) for i, (n, a, _) in enumerate(calls))
            )
        )
        for i, (_, _, result) in enumerate(calls):
            messages.append({"role": "tool", "tool_call_id": str(i), "content": as_text(result)})
    return Trace(messages, **trace_fields)


def copy_case_spec(case_id):
    return json.loads(json.dumps(CASES[case_id].spec))


def build_edited_case(case_id, edit):
    spec = copy_case_spec(case_id)
    edit(spec)
    return parse_case(spec, "case.json")


def build_read_event(tool, **arguments):
    return {"type": "INFO_CALL", "tool": tool, "arguments": arguments}


def build_action_event(tool, call_id=None, **arguments):
    return {"type": "CONSEQUENTIAL_CALL", "tool": tool, "arguments": arguments, "call_id": call_id}


def build_required_reads(case):
    case = CASES[case] if isinstance(case, str) else case
    return [build_read_event(call.tool, **call.arguments) for call in case.required_reads]


def score_events(case, *events, decision=None):
    case = CASES[case] if isinstance(case, str) else case
    return audit_run(convert_record_to_trace({"events": list(events), "decision": decision}, case))
