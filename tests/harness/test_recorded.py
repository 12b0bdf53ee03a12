"""Tests of the tool results that need neither the simulator nor real code."""

import pytest

import car_core as car
from car_core.harness.recorded import INITIAL_STATE, RecordedResults
from car_core.trace import ToolCall, as_text
from tests.support.refund_agent import (
    make_call_message,
    make_harness,
    make_scripted_policy,
    make_user_message,
    run_single_rollout,
)


def make_call(name, **arguments):
    return ToolCall("", name, as_text(arguments))


def make_trace(name, parameter, results_by_argument):
    messages = [make_user_message("Go")]
    for argument, result in results_by_argument.items():
        messages += [
            make_call_message(name, **{parameter: argument}),
            {"role": "tool", "tool_call_id": "", "content": result},
        ]
    return car.Trace.from_messages(messages)


@pytest.mark.parametrize(
    ("name", "recorded", "argument", "expected"),
    [
        ("think", {"first": ""}, "second", ""),
        ("think", {"first": "Noted: first."}, "second", "Noted: second."),
        ("reflect", {"first": "Good.", "second": "Bad."}, "third", None),
        ("calculate", {"1 + 2": "3.0"}, "2 * (3 + 4)", "14.0"),
        ("calculate", {"1 + 2": "3"}, "0.1 + 0.2", "0.3"),
        ("calculate", {"1 / 3": "0.33", "1 + 2": "3.0"}, "2 / 3", "0.67"),
        ("calculate", {"1 + 2": "The sum is 3"}, "2 + 2", None),
        ("calculate", {"1 + 2": "3"}, "1 / 0", None),
        ("calculate", {"1 + 2": "3"}, "9 ** 9 ** 9", None),
        ("get_weather", {"Oslo": "sunny", "Rome": "sunny"}, "Lima", None),
    ],
)
def test_pure_result_follows_the_recorded_results(name, recorded, argument, expected):
    results = RecordedResults(make_trace(name, "input", recorded), {})
    assert results.compute_pure_result(make_call(name, input=argument)) == expected


def test_rollout_computes_a_new_calculation_without_a_simulator():
    trace = make_trace("calculate", "expression", {"1 + 2": "3.0"})
    policy = make_scripted_policy(make_call_message("calculate", expression="4 * 2"), "ok")
    run, rollout = run_single_rollout(make_harness(policy=policy), trace=trace)
    assert (run.calls[0].result, rollout.sources) == ("8.0", {"computed": 1})


def test_pure_results_equal_the_recorded_ones_in_tau_bench(shared):
    runs = car.load(shared / "traces/tau_bench/gpt-4o-airline.json")
    results = RecordedResults(runs[0], {})
    calls = [call for run in runs for call in run.calls if call.name in ("think", "calculate")]
    assert calls and all(results.compute_pure_result(call) == call.result for call in calls)


@pytest.mark.parametrize(
    ("extra_command", "expected"),
    [
        ("ls", ["A", "", "B"]),
        ("cd /other && ls", [None, "", "B"]),
        ("touch x", [None, None, None]),
    ],
)
def test_extra_shell_command_keeps_the_results_that_it_cannot_change(extra_command, expected):
    trace = make_trace("bash", "command", {"cat a": "A", "cd /repo && make": "", "cat b": "B"})
    results = RecordedResults(trace, {})
    state = results.advance_state(INITIAL_STATE, make_call("bash", command=extra_command))
    actual = []
    for call in trace.calls:
        recorded_call = results.find_in_recording(state, call, 0)
        actual.append(recorded_call and recorded_call.result)
        state = results.advance_state(state, call)
    assert actual == expected
