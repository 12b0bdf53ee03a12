"""Importing span exports: envelopes, attribute conventions and sub-agents."""

import json

import pytest

from car_core.errors import InputError
from tests.importers import logs
from tests.importers.logs import (
    make_message,
    make_model_span,
    make_span,
    make_tool_call,
    make_tool_span,
)
from tests.importers.test_formats import (
    assert_expected_run,
    has_note,
    import_log,
    import_single_trace,
)

AGENT_ATTRIBUTES = {"gen_ai.operation.name": "invoke_agent"}


def make_jaeger_export():
    spans = [
        {
            "traceID": "t1",
            "spanID": entry["span_id"],
            "startTime": 1_700_000_000_000_000 + entry["start_time"] * 10**6,
            "tags": [{"key": key, "value": value} for key, value in entry["attributes"].items()],
        }
        for entry in logs.make_genai_spans()
    ]
    return {"data": [{"traceID": "t1", "spans": spans}]}


def make_dataframe_rows():
    return [
        {
            "context.span_id": f"m{index}",
            "context.trace_id": "t1",
            "span_kind": "LLM",
            "start_time": f"2026-01-01T00:00:0{index}Z",
            "attributes.llm.input_messages": [logs.flatten_keys(m, "message") for m in inputs],
            "attributes.llm.output_messages": [logs.flatten_keys(output, "message")],
        }
        for index, (inputs, output) in enumerate(logs.split_exchanges(logs.make_chat_messages()))
    ]


def make_span_per_call(make_fields):
    pairs = logs.split_exchanges(logs.make_chat_messages())
    return [
        make_span(f"m{index}", index, **make_fields(*pair)) for index, pair in enumerate(pairs, 1)
    ]


def make_indexed_fields(inputs, output):
    return {"attributes": logs.flatten_keys({"prompt": inputs, "completion": [output]}, "gen_ai")}


def make_event_fields(inputs, output):
    events = [{"name": f"gen_ai.{m['role']}.message", "attributes": m} for m in inputs]
    events.append({"name": "gen_ai.choice", "attributes": {"message": json.dumps(output)}})
    return {"attributes": {"gen_ai.operation.name": "chat"}, "events": events}


def make_vercel_fields(inputs, output):
    calls = [
        {"toolCallId": entry["id"], "toolName": "track", "input": entry["function"]["arguments"]}
        for entry in output.get("tool_calls", ())
    ]
    response = {"text": output.get("content"), "toolCalls": json.dumps(calls)}
    ai = {"prompt": {"messages": json.dumps(inputs)}, "response": response}
    return {"attributes": {"gen_ai.request.model": logs.MODEL, **logs.flatten_keys(ai, "ai")}}


def make_incremental_spans():
    system, user_message, turn, results, answer = logs.make_genai_messages()
    return [
        make_model_span("a", 1, [system, user_message], turn),
        make_model_span("b", 2, [results], answer),
    ]


def make_doubly_instrumented_spans():
    inner = [
        entry | {"parent_span_id": "outer-" + entry["span_id"]} for entry in logs.make_genai_spans()
    ]
    return inner + [
        entry | {"span_id": "outer-" + entry["span_id"]} for entry in logs.make_genai_spans()
    ]


FORMAT_VARIANTS = {
    "flat": logs.make_genai_spans(),
    "under spans": {"spans": logs.make_genai_spans()},
    "OTLP under a wrapper": {"result": logs.make_otlp_export(logs.make_genai_spans())},
    "OTLP batches": [logs.make_otlp_export([entry]) for entry in logs.make_openinference_spans()],
    "Tempo": logs.make_otlp_export(
        logs.make_genai_spans(), "batches", "instrumentationLibrarySpans"
    ),
    "Jaeger": make_jaeger_export(),
    "dataframe rows": make_dataframe_rows(),
    "dataframe columns": {
        name: {str(index): row[name] for index, row in enumerate(make_dataframe_rows())}
        for name in make_dataframe_rows()[0]
    },
    "indexed attributes": make_span_per_call(make_indexed_fields),
    "events": make_span_per_call(make_event_fields),
    "Vercel AI SDK": make_span_per_call(make_vercel_fields),
    "new messages only": make_incremental_spans(),
    "instrumented twice": make_doubly_instrumented_spans(),
    "exported twice": logs.make_genai_spans() * 2,
    "a cycle of parents": [entry | {"parent_span_id": "c1"} for entry in logs.make_genai_spans()],
    "the agent's span only": [
        make_span(
            "a", 1, AGENT_ATTRIBUTES | {"output.value": json.dumps(logs.make_chat_messages())}
        )
    ],
}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_envelopes_and_conventions_give_the_same_run(variant):
    assert_expected_run(import_single_trace(FORMAT_VARIANTS[variant]))


def test_a_last_call_gets_its_result_and_its_failure_from_the_tool_span():
    _, succeeded, failed, request_span = logs.make_genai_spans()
    trace = import_single_trace([request_span, failed | {"status": {"code": 2}}, succeeded])
    assert [(entry.result, entry.is_error) for entry in trace.calls] == [
        ("In Oslo", False),
        ("Error: no such parcel", True),
    ]


def test_indexed_messages_sort_as_numbers_and_earlier_turns_are_context():
    earlier = [
        make_message(role, f"{role} {index}")
        for index in range(6)
        for role in ("user", "assistant")
    ]
    history = [*earlier, make_message("user", "Now"), make_message("assistant", "Done")]
    trace = import_single_trace(logs.make_openinference_spans(history)[1:])
    assert [message["content"] for message in trace.messages] == [m["content"] for m in history]
    assert len(trace.steps) == 1 and has_note(trace, "mid-conversation")


def test_a_sub_agent_is_a_run_of_its_own_after_the_main_runs():
    user_message = make_message("user", "Look it up")
    subagent = [
        make_span("helper", 2.1, AGENT_ATTRIBUTES | {"gen_ai.agent.name": "clerk"}, parent="c1"),
        make_model_span(
            "h1", 2.2, [user_message], make_message("assistant", "Oslo"), parent="helper", end=9
        ),
    ]
    other = [
        entry | {"trace_id": "t2", "start_time": entry["start_time"] + 10}
        for entry in logs.make_genai_spans()
    ]
    loaded = import_log([*logs.make_genai_spans(), *subagent, *other])
    first, second, clerk = loaded.traces
    assert loaded.runs == [first, second]
    assert_expected_run(first)
    assert (clerk.parent, clerk.title, clerk.answer) == (first.id, "clerk: Look it up", "Oslo")


def test_agent_keeps_its_system_prompt_after_handoff():
    user_message, turn = (
        make_message("user", "Help"),
        make_message("assistant", None, tool_calls=[make_tool_call("h", {}, "to_desk")]),
    )
    history = [
        make_message("system", "Desk"),
        user_message,
        turn,
        make_message("tool", "ok", tool_call_id="h"),
    ]
    loaded = import_log(
        [
            make_span("triage", 1, AGENT_ATTRIBUTES),
            make_model_span(
                "m1", 1, [make_message("system", "Triage"), user_message], turn, parent="triage"
            ),
            make_span("desk", 2, AGENT_ATTRIBUTES),
            make_model_span(
                "m2", 2, history, make_message("assistant", "Hi"), parent="desk", end=5
            ),
        ]
    )
    (trace,) = loaded.traces
    requests = map(trace.get_request, range(2))
    assert [request.messages[0]["content"] for request in requests] == ["Triage", "Desk"]


def test_a_code_agents_tool_spans_are_its_calls():
    code = make_model_span(
        "m", 1, [make_message("user", "Go")], make_message("assistant", "track('P1')")
    )
    (step,) = import_single_trace(
        [code, make_tool_span("t", 2, {"args": [], "kwargs": {"parcel": "P1"}}, "Oslo")]
    ).steps
    assert [(c.arguments, c.result) for c in step.calls] == [({"parcel": "P1"}, "Oslo")]


def test_with_no_model_spans_each_agent_keeps_its_own_tool_spans():
    def make_agent_span(name, start, end, parent=None):
        io_attributes = {"input.value": f"Ask {name}", "output.value": f"{name} is done"}
        return make_span(name, start, AGENT_ATTRIBUTES | io_attributes, parent, end=end)

    spans = [
        make_agent_span("main", 1, 9),
        make_tool_span("t1", 2, {}, "ok", "main", "delegate", end=5),
    ]
    spans += [make_agent_span("helper", 3, 5, "t1"), make_tool_span("t2", 4, {}, "Oslo", "helper")]
    main, subagent = import_log(
        [*spans, make_tool_span("t3", 6, {}, "sent", "main", "send")]
    ).traces
    assert [[c.name for c in step.calls] for step in main.steps] == [["delegate"], ["send"], []]
    assert (main.answer, subagent.parent, subagent.calls[0].result) == (
        "main is done",
        main.id,
        "Oslo",
    )


def test_gemini_schemas_are_read_from_the_agent_span():
    schema = logs.SCHEMA | {"type": "OBJECT", "properties": {"parcel": {"type": "STRING"}}}
    declared = [{"function_declarations": [logs.FUNCTION | {"parameters": schema}]}]
    spans = [entry | {"parent_span_id": "a"} for entry in make_span_per_call(make_indexed_fields)]
    agent = make_span("a", 0, AGENT_ATTRIBUTES | {"gen_ai.tool.definitions": json.dumps(declared)})
    assert import_single_trace([agent, *spans]).tools == logs.TOOLS


def test_tool_spans_alone_say_how_to_capture_the_rest():
    trace = import_single_trace([make_tool_span("t", 2, {"parcel": "P1"}, "Oslo")])
    assert trace.calls[0].result == "Oslo"
    assert has_note(trace, "tool spans only") and has_note(trace, "CAPTURE_MESSAGE_CONTENT")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"gen_ai.request.model": "m"}, "captured without content.*CAPTURE_MESSAGE_CONTENT"),
        ({"http.method": "GET"}, "no model calls.*Instrument"),
    ],
)
def test_a_trace_with_no_content_says_how_to_export_one(attributes, message):
    empty = make_span("s", 1, attributes, trace="bare")
    with pytest.raises(InputError, match=message):
        import_log([empty])
    loaded = import_log([empty, *logs.make_genai_spans()])
    assert len(loaded.runs) == 1 and "trace bare" in loaded.skipped[0]
