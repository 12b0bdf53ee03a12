"""Each supported log format and its variants import to the expected trace."""

import json

import pytest

from car_core.comparison.sides import get_field_value
from car_core.importers import FORMAT_NAMES, missing_prompt_share, read_bytes
from car_core.trace import Trace, make_assistant_message, make_tool_call, native
from car_core.trace.inferred_schemas import infer_schemas
from tests.importers import logs
from tests.importers.checks import assert_valid_trace
from tests.importers.logs import encode_json, encode_json_lines, make_message
from tests.importers.logs import make_tool_call as call

FILES = logs.make_files_by_format()
NO_SCHEMAS = {"tau_bench", "tau2_bench", "langchain", "claude_code", "codex"}
NO_SCHEMAS |= {"swe_agent", "mini_swe_agent"}


def import_log(value, name="log.json"):
    return read_bytes(value if isinstance(value, bytes) else encode_json(value), name)


def import_single_trace(value, name="log.json"):
    loaded = import_log(value, name)
    assert not loaded.skipped
    (trace,) = loaded.traces
    assert_valid_trace(trace)
    return trace


def assert_expected_run(trace):
    call_step, answer_step = trace.steps
    assert [(c.name, c.arguments, c.result) for c in call_step.calls] == [
        ("track", arguments, result) for _, arguments, result in logs.CALLS
    ]
    assert (trace.request, call_step.replies, answer_step.text) == (
        logs.USER_REQUEST,
        (),
        logs.ANSWER,
    )


def has_note(trace, substring):
    return any(substring in note for note in trace.notes)


def test_every_format_has_a_file_here():
    assert {*FILES, "native", "asv"} == set(FORMAT_NAMES)


@pytest.mark.parametrize("format", sorted(FILES.keys() - {"who_and_when"}))
def test_each_format_gives_the_same_run(format):
    trace = import_single_trace(FILES[format])
    assert trace.format == format
    assert_expected_run(trace)
    assert trace.system_prompt == (None if format == "claude_code" else logs.SYSTEM_PROMPT)
    assert trace.model == (None if format == "tau_bench" else logs.MODEL)
    assert trace.tools_inferred == has_note(trace, "no tool schemas") == (format in NO_SCHEMAS)
    assert [tool["function"]["parameters"] for tool in trace.tools] == [logs.SCHEMA]
    assert logs.API_KEY.encode() not in native.to_json_lines([trace])


def make_legacy_messages():
    turns = [
        message
        for call_id, arguments, result in logs.CALLS
        for message in (
            make_message(
                "assistant", None, tool_calls=None, function_call=call("", arguments)["function"]
            ),
            make_message("function", result, name="track"),
        )
    ]
    return [
        *logs.make_chat_messages()[:2],
        turns[0],
        turns[2],
        turns[1],
        turns[3],
        logs.make_chat_messages()[-1],
    ]


def make_chat_with_arguments(serialize):
    messages = logs.make_chat_messages()
    for call_entry, (_, arguments, _) in zip(messages[2]["tool_calls"], logs.CALLS, strict=True):
        call_entry["function"]["arguments"] = serialize(arguments)
    return messages


def make_streamed_chat_log():
    deltas = [{"content": logs.ANSWER[:4]}, {"content": logs.ANSWER[4:]}]
    reply = (
        logs.encode_event_stream({"choices": [{"delta": delta}]} for delta in deltas)
        + "data: [DONE]"
    )
    fragments = [
        {"index": index, "id": call_id, "function": {"name": name, "arguments": text}}
        for index, (i, arguments, _) in enumerate(logs.CALLS)
        for call_id, name, text in ((i, "track", "{"), (None, None, json.dumps(arguments)[1:]))
    ]
    call_stream = logs.encode_event_stream(
        {"choices": [{"delta": {"tool_calls": [p]}}]} for p in fragments
    )
    return [
        {"request": {"body": json.dumps({"messages": history})}, "response": {"body": body}}
        for (history, _), body in zip(
            logs.split_exchanges(logs.make_chat_messages()), (call_stream, reply), strict=True
        )
    ]


def make_stored_responses_log():
    user_message, *output_items, first, second, answer = logs.make_responses_items()
    completed_stream = logs.encode_event_stream(
        [{"type": "response.completed", "response": {"output": [answer]}}]
    )
    return [
        {"request": {"input": [user_message]}, "response": {"id": "r1", "output": output_items}},
        {
            "request": {"input": [first, second], "previous_response_id": "r1"},
            "response": completed_stream,
        },
    ]


def make_langfuse_sdk_log():
    renamed = {"traceId": "trace_id", "startTime": "start_time"}
    observations = logs.make_langfuse_log()["observations"]
    return {
        "id": "t1",
        "observations": [{renamed.get(k, k): v for k, v in o.items()} for o in observations],
    }


def make_nested_langsmith_log():
    records = logs.make_langsmith_log()
    children = [post | patch for post, patch in zip(records[::2], records[1::2], strict=True)]
    return {"id": "t1", "trace_id": "t1", "run_type": "chain", "child_runs": children}


FORMAT_VARIANTS = {
    "a bare list": logs.make_chat_messages(),
    "one message a line": encode_json_lines(logs.make_chat_messages()),
    "a developer prompt": [
        make_message("developer", logs.SYSTEM_PROMPT),
        *logs.make_chat_messages()[1:],
    ],
    "arguments as objects": make_chat_with_arguments(dict),
    "arguments as a Python repr": make_chat_with_arguments(repr),
    "arguments encoded twice": make_chat_with_arguments(
        lambda argument_values: json.dumps(json.dumps(argument_values))
    ),
    "legacy function calls": make_legacy_messages(),
    "a saved response": {
        "messages": logs.make_chat_messages()[:-1],
        "choices": [{"message": logs.make_chat_messages()[-1]}],
    },
    "under a wrapper key": {"export": {"runs": [{"messages": logs.make_chat_messages()}]}},
    "inputs and outputs": {
        "inputs": {"messages": logs.make_chat_messages()[:-1]},
        "outputs": logs.make_chat_messages()[-1],
    },
    "a streamed chat log": make_streamed_chat_log(),
    "bare Responses items": logs.make_responses_items(),
    "a listing, newest first": {
        "object": "list",
        "data": logs.make_responses_items()[:0:-1] + logs.make_responses_items()[:1],
    },
    "stored responses": make_stored_responses_log(),
    "an Agents SDK state": {
        "$schemaVersion": "1.0",
        "original_input": logs.USER_REQUEST,
        "generated_items": [{"raw_item": item} for item in logs.make_responses_items()[1:]],
    },
    "Anthropic system blocks": {
        "system": [{"type": "text", "text": "Hi"}],
        "messages": logs.make_anthropic_messages(),
    },
    "LangChain constructors": list(
        map(logs.to_langchain_constructor, logs.make_langchain_messages())
    ),
    "LangChain type and data": [
        {"type": m["type"], "data": m} for m in logs.make_langchain_messages()
    ],
    "a LangGraph thread": {"values": {"messages": logs.make_langchain_messages()}},
    "one tau-bench run": logs.make_tau_run(),
    "a role named for its agent": [
        m | {"role": "Clerk"} if "tool_calls" in m else m for m in logs.make_chat_messages()
    ],
    "Langfuse from the SDK": make_langfuse_sdk_log(),
    "Langfuse observations": {"data": logs.make_langfuse_log()["observations"]},
    "LangSmith children": make_nested_langsmith_log(),
    "a LangSmith batch": {
        "post": logs.make_langsmith_log()[::2],
        "patch": logs.make_langsmith_log()[1::2],
    },
}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_format_variants_yield_the_same_run(variant):
    assert_expected_run(import_single_trace(FORMAT_VARIANTS[variant]))


def test_lines_may_mix_shapes_and_a_line_with_no_run_is_reported():
    loaded = import_log(
        encode_json_lines(
            [
                {"metadata": {"by": "x"}},
                logs.make_chat_messages(),
                {"messages": logs.make_anthropic_messages()},
            ]
        )
    )
    assert [trace.format for trace in loaded.traces] == ["openai_chat", "anthropic"]
    assert loaded.format == "mixed"
    assert loaded.skipped == ["log.json, line 1: skipped. It holds no run."]


def test_repeated_ids_and_late_results_pair_with_their_own_calls():
    messages = [make_message("user", "Go")]
    for parcel in ("P1", "P2"):
        messages.append(
            make_message("assistant", None, tool_calls=[call("same", {"parcel": parcel})])
        )
        messages.append(make_message("tool", parcel, tool_call_id="same"))
    messages += [
        make_message("assistant", None, tool_calls=[call("slow", {})]),
        make_message("user", "Well?"),
    ]
    messages += [
        make_message("assistant", "Wait."),
        make_message("tool", "late", tool_call_id="slow"),
    ]
    assert [call_entry.result for call_entry in import_single_trace(messages).calls] == [
        "P1",
        "P2",
        "late",
    ]


def test_what_cannot_be_replayed_is_left_out_with_a_note():
    search_blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "text", "text": "It is "},
        {"type": "text", "text": "late.", "citations": [{}]},
    ]
    image_blocks = [{"type": "image", "source": {"url": "http://example.invalid/a.png"}}]
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    trace = import_single_trace(
        {
            "messages": [
                make_message("user", image_blocks),
                make_message("assistant", search_blocks),
            ],
            "tools": tools,
        }
    )
    assert (trace.request, trace.answer, trace.calls, trace.tools) == (
        "[image]",
        "It is late.",
        (),
        [],
    )
    assert has_note(trace, "provider ran itself")
    assert trace.messages[0]["content_parts"][0]["type"] == "image_url"


def test_reasoning_items_are_preserved():
    turn = import_single_trace(logs.make_responses_items()).steps[0]
    assert turn.reasoning == "Hm."
    assert turn.message["reasoning_items"] == [logs.make_responses_items()[1]]


def test_a_call_that_langchain_could_not_parse_keeps_its_text():
    broken = {"type": "ai", "content": "", "invalid_tool_calls": [{"name": "track", "args": "{P"}]}
    assert (
        import_single_trace([*logs.make_langchain_messages()[:2], broken]).calls[0].raw_arguments
        == "{P"
    )


def test_an_http_log_separates_conversations_and_reports_failed_requests():
    first, second = logs.make_http_log()
    other = {
        "request": {"messages": [make_message("user", "Hi")]},
        "response": make_message("assistant", "Hello"),
    }
    rate_limited = second | {"response": {"status_code": 429, "body": {"error": {}}}}
    loaded = import_log([first, other, rate_limited, second])
    assert [run.answer for run in loaded.runs] == [logs.ANSWER, "Hello"]
    assert_expected_run(loaded.runs[0])
    assert "entry 3" in loaded.skipped[0]


def test_tau_bench_gives_what_a_harness_needs():
    name = "tool-calling-gpt-4o-0.5_range_0--1_user-x.json"
    failed, passed, partial = import_log(
        [logs.make_tau_run(7.0, k, r) for k, r in enumerate((0, 1, 0.5))], name
    ).runs
    assert [run.passed for run in (failed, passed, partial)] == [False, True, False]
    assert (failed.task_id, passed.trial, partial.score) == ("7", 1, 0.5)
    assert (failed.model, failed.settings) == ("gpt-4o", {"temperature": 0.5})
    assert failed.user_brief == "Ask about two parcels."
    assert failed.reference_actions == [{"name": "track", "arguments": {"parcel": "P1"}}]
    assert failed.metadata["required_phrases"] == ["Oslo"]
    assert failed.metadata["step_of_entry"] == [None, None, 0, 0, 0, 1]
    assert [call_entry.is_error for call_entry in failed.calls] == [False, True]
    assert list(failed.siblings()) == [failed, passed, partial]


def test_tau2_hides_the_users_own_calls_and_declines_voice_runs():
    log = logs.make_tau2_log()
    log["simulations"].append({"task_id": "7", "ticks": [{}], "messages": None})
    loaded = import_log(log)
    (trace,) = loaded.runs
    assert "simulation 2" in loaded.skipped[0] and "voice" in loaded.skipped[0]
    assert "check_porch" not in str(trace.messages) + str(trace.reference_actions)
    assert trace.opening_context[1]["content"] == "Hello!"
    assert trace.user_brief == "Reason for call: Two parcels are late."
    assert (trace.passed, trace.usage.cost, trace.first_prompt_tokens) == (True, 0.5, 90)


def test_who_and_when_keeps_its_labels_out_of_the_conversation():
    trace = import_single_trace(logs.make_who_and_when_log())
    assert [step.speaker for step in trace.steps] == ["Planner", "Clerk"]
    labelled = trace.metadata["step_of_entry"][trace.metadata["mistake_step"]]
    assert (trace.passed, trace.steps[labelled].speaker) == (False, "Clerk")
    assert "Bergen" not in str(trace.messages)


@pytest.mark.parametrize(
    ("value", "passed", "score"),
    [("C", True, 1), ("I", False, 0), ("P", None, 0.5), (0.0, None, 0), ({"a": 1}, None, None)],
)
def test_inspect_scores(value, passed, score):
    trace = import_single_trace(logs.make_inspect_log(value))
    assert (trace.passed, trace.score) == (passed, score)
    assert has_note(trace, "1 model call outside the conversation")


def test_an_interrupted_inspect_log_gives_its_finished_samples():
    log = logs.make_inspect_log()
    (sample,) = log.pop("samples")
    members = {
        "_journal/start.json": encode_json(log),
        "samples/7_epoch_1.json": encode_json(sample),
    }
    loaded = import_log(logs.create_zip(members), "log.eval")
    assert_expected_run(*loaded.runs)
    assert "interrupted" in loaded.skipped[0]


def test_an_asv_trajectory_has_a_step_for_each_action():
    steps = [{"action": {"type": "track", "parcel": "P1"}, "observation": "In Oslo"}]
    record = {"trajectory_id": "t", "task": {"question": "Where?"}, "steps": steps}
    trace = import_single_trace(record | {"success": False})
    assert [(c.name, c.arguments, c.result) for c in trace.calls] == [("track", *logs.CALLS[0][1:])]
    assert (trace.passed, trace.metadata["asv"]["steps"]) == (False, steps)


def test_toolbench_counts_a_run_with_no_training_messages():
    trace = import_single_trace(
        {"win": False, "answer_generation": {"valid_data": False, "query": "Go"}}
    )
    assert (trace.passed, trace.request, trace.steps) == (False, "Go", ())


def test_commands_written_as_text_become_calls_and_the_demonstration_is_context():
    history = [
        make_message("system", logs.SYSTEM_PROMPT),
        make_message("user", "Example", is_demo=True),
        make_message("assistant", "Shown", action="pwd", is_demo=True),
        make_message("user", "Fix it"),
        make_message("assistant", "Look.\n```\nls\n```", action="ls\n"),
        make_message("user", "a.py"),
        make_message("assistant", "Done.", action="submit"),
    ]
    steps = [{"action": "submit", "observation": "diff"}]
    trace = import_single_trace(
        {"history": history, "trajectory": steps, "info": {}}, "repo__bug-1.traj"
    )
    assert [(c.arguments["command"], c.result) for c in trace.calls] == [
        ("ls", "a.py"),
        ("submit", "diff"),
    ]
    assert (trace.task_id, trace.request, trace.passed) == ("repo__bug-1", "Fix it", None)


def test_oldest_mini_swe_agent_format_is_distinguished_from_chat():
    turn = [
        make_message("assistant", "```bash\nls\n```"),
        make_message("user", "<returncode>0</returncode>"),
    ]
    trace = import_single_trace([*logs.make_chat_messages()[:2], *turn])
    assert (trace.format, trace.calls[0].arguments) == ("mini_swe_agent", {"command": "ls"})


def test_schemas_are_inferred_from_all_calls():
    argument_values = [{"id": 1, "tags": [{"k": "a"}], "note": None}, {"id": 2.5, "rush": True}]
    runs = [
        Trace([make_assistant_message(None, make_tool_call("ship", arguments))])
        for arguments in argument_values
    ]
    (tool,) = infer_schemas(runs)
    tags = {"type": "object", "properties": {"k": {"type": "string"}}, "required": ["k"]}
    assert tool["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "id": {"type": "number"},
            "tags": {"type": "array", "items": tags},
            "note": {},
            "rush": {"type": "boolean"},
        },
        "required": ["id"],
    }


def test_token_counts_show_a_prompt_that_the_log_lacks():
    incomplete_trace, complete_trace = (
        import_single_trace(FILES["claude_code"]),
        import_single_trace(FILES["tau2_bench"]),
    )
    assert missing_prompt_share(incomplete_trace) > 0.9 and has_note(
        incomplete_trace, "20,005 tokens"
    )
    assert missing_prompt_share(complete_trace) == 0 and not has_note(
        complete_trace, "first prompt"
    )
    assert missing_prompt_share(import_single_trace(logs.make_chat_messages())) is None


USER_FIELDS = {"ticket": {"id": 7}, "gold": "mine"}
CREDENTIAL_FIELDS = {
    "user_api_key": "a1",
    "headers": {"x": "b2"},
    "auth": "c3",
    "note": f"sk-{'d4' * 20}",
}


def make_labelled_logs():
    fields, tags = USER_FIELDS | CREDENTIAL_FIELDS, ["new"]
    langfuse, langsmith, inspect = (
        logs.make_langfuse_log(),
        logs.make_langsmith_log(),
        logs.make_inspect_log(),
    )
    langfuse["trace"] |= {"metadata": json.dumps(fields), "tags": tags}
    for record in langsmith:
        record |= {"tags": tags, "extra": record.get("extra", {}) | {"metadata": fields}}
    inspect["eval"]["tags"], inspect["samples"][0]["metadata"] = tags, fields
    chat = {
        "messages": logs.make_chat_messages(),
        "metadata": fields,
        "tags": tags,
        "api_key": "e5",
    }
    return {"chat": chat, "langfuse": langfuse, "langsmith": langsmith, "inspect": inspect}


@pytest.mark.parametrize("format", make_labelled_logs())
def test_user_fields_and_tags_are_imported_without_credentials(format):
    [run] = read_bytes(encode_json(make_labelled_logs()[format]), "log.json").runs
    assert run.metadata["logged"] == USER_FIELDS | {"tags": ["new"]} and "gold" not in run.metadata
    assert (get_field_value(run, "ticket.id"), get_field_value(run, "tag")) == ("7", "new")
