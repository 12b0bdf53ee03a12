"""Tests of step splitting, chat history conversion and the native trace format."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import car_core as car
from car_core.trace import (
    Usage,
    build_chat_history,
    make_assistant_message,
    make_tool_call,
)
from car_core.trace.history import HistoryEncoder
from car_core.trace.native import from_record, to_json_lines
from tests.support.refund_agent import MESSAGES, TRACE, make_user_message
from tests.support.server import find_history_error

texts = st.text(max_size=12)
ids = st.sampled_from(["", "a", "b", "x" * 70])
calls = st.builds(make_tool_call, st.text(min_size=1, max_size=8), texts | st.just({"n": 1}), ids)
messages = st.lists(
    st.builds(make_user_message, texts)
    | st.builds(
        lambda t, c: make_assistant_message(t, *c), st.none() | texts, st.lists(calls, max_size=3)
    )
    | st.builds(lambda i, t: {"role": "tool", "tool_call_id": i, "content": t}, ids, texts),
    max_size=12,
)


def test_clean_messages_are_kept_as_given():
    assert TRACE.messages == MESSAGES
    assert [[call.name for call in step.calls] for step in TRACE.steps] == [
        ["get_order"],
        ["issue_refund"],
        [],
    ]


def test_parallel_results_pair_by_id_then_by_order():
    turn = make_assistant_message(
        None, *(make_tool_call("f", {"n": n}, i) for n, i in enumerate("aab"))
    )
    tool_messages = [
        {"role": "tool", "tool_call_id": i, "content": text}
        for i, text in [("b", "third"), ("a", "first"), ("a", "second")]
    ]
    trace = car.Trace.from_messages([make_user_message("go"), turn, *tool_messages])
    assert [call.result for call in trace.calls] == ["first", "second", "third"]


def test_opening_messages_hold_no_step():
    trace = car.Trace.from_messages(MESSAGES, opening=4)
    assert [step.start for step in trace.steps] == [4, 6]


def test_a_bad_message_is_named():
    with pytest.raises(car.InputError, match=r"Message 1 .* role"):
        car.Trace.from_messages([make_user_message("hi"), {"content": "no role"}])


@given(messages)
def test_any_conversation_becomes_a_strict_history(messages):
    history = build_chat_history(car.Trace.from_messages(messages).messages)
    assert find_history_error(history) is None
    encoder = HistoryEncoder()
    encoder.encode(messages[1:])
    assert json.loads(encoder.encode(messages)) == json.loads(encoder.encode(messages)) == history
    contents = [m["content"] for m in messages if m.get("content")]
    assert all(any(m["content"] == text for m in history) for text in contents)


@given(messages, st.none() | st.booleans())
def test_the_native_file_keeps_everything(messages, passed):
    trace = car.Trace.from_messages(
        messages, passed=passed, usage=Usage(3, 2, 1, 0.5), notes=("n",), metadata={"k": [1]}
    )
    restored = from_record(json.loads(to_json_lines([trace])))
    assert (restored, restored.id) == (trace, trace.id)


def test_a_newer_trace_format_is_rejected():
    with pytest.raises(car.InputError, match="Upgrade"):
        from_record({"car_trace": 3, "messages": []})
