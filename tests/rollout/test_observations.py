"""Tests of tool results, user replies and outcomes in a rollout."""

import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest

import car_core as car
from car_core.models import InfrastructureError
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from car_core.trace import make_assistant_message, make_tool_call
from tests.support.refund_agent import (
    TRACE,
    make_call_message,
    make_harness,
    make_model,
    make_scripted_policy,
    make_tool_message,
    make_user_message,
    run_single_rollout,
)

READ, REFUND = (
    make_call_message("get_order", order="A17"),
    make_call_message("issue_refund", order="A17"),
)
OTHER = make_call_message("get_order", order="B22")

CHAT = car.Trace.from_messages(
    [
        make_user_message("Hi"),
        make_assistant_message("Name?"),
        make_user_message("Order 7"),
        make_assistant_message("Sent."),
        make_user_message("Bye ###STOP###"),
    ],
    user_brief="You want order 7.",
)


def collect_tool_results(*turns, trace=TRACE, **overrides):
    run, rollout = run_single_rollout(
        make_harness(policy=make_scripted_policy(*turns, "ok"), **overrides), trace=trace
    )
    return [c.result for c in run.calls] if rollout.status == "completed" else rollout.problem


def test_a_recorded_read_is_reused_only_if_the_preceding_writes_match():
    assert collect_tool_results(READ, READ, REFUND) == ["A17 is 90 days old"] * 2 + ["refunded"]
    assert "Nothing can answer this call to get_order" in collect_tool_results(REFUND, READ)


def test_an_unknown_tool_counts_as_a_write_unless_the_harness_says_otherwise():
    unknown_call = make_call_message("frobnicate")
    assert "get_order" in collect_tool_results(
        unknown_call, READ, tools={"frobnicate": car.Tool(result="x")}
    )
    as_read = {"frobnicate": car.Tool(result="x", kind="read")}
    assert collect_tool_results(unknown_call, READ, tools=as_read) == ["x", "A17 is 90 days old"]


def test_sources_are_tried_in_order():
    def with_siblings(*tool_results):
        others = [
            car.Trace.from_messages([*TRACE.messages[:2], OTHER, make_tool_message(a)])
            for a in tool_results
        ]
        return replace(TRACE, siblings=lambda: others)

    agreeing, simulated = with_siblings("new", "new"), {"simulator": lambda messages: "made up"}
    fixed = {"get_order": car.Tool(result="fixed")}
    assert collect_tool_results(READ, OTHER, trace=agreeing, tools=fixed) == [
        "A17 is 90 days old",
        "fixed",
    ]
    assert collect_tool_results(OTHER, trace=agreeing, **simulated) == ["new"]
    assert collect_tool_results(OTHER, trace=with_siblings("new", "old"), **simulated) == [
        "made up"
    ]


def test_polling_gets_its_recorded_answers_in_turn():
    polls = [
        make_user_message("go"),
        READ,
        make_tool_message("pending"),
        READ,
        make_tool_message("done"),
        make_assistant_message("ok"),
    ]
    trace = car.Trace.from_messages(polls)
    assert collect_tool_results(READ, READ, READ, trace=trace) == ["pending", "done", "done"]


def test_live_tools_never_run_for_prefix_steps():
    refunded_orders = []
    tools = {"issue_refund": lambda order: refunded_orders.append(order)}
    car.replay(TRACE, make_harness(tools=tools), car.do_resample(2))
    assert refunded_orders == []


def test_the_agents_own_mistakes_are_scored_and_a_crash_is_not():
    def get_order(order):
        if order == "down":
            raise RuntimeError("database is down")
        return {"A17": {"days": 90}}[order]

    tools = {"get_order": get_order}
    malformed_call = make_assistant_message(None, make_tool_call("get_order", "{oops", "c"))
    tool_results = collect_tool_results(
        READ,
        OTHER,
        make_call_message("get_order", x=1),
        malformed_call,
        make_call_message("fly"),
        tools=tools,
    )
    assert tool_results[0] == '{"days": 90}'
    assert all(answer.startswith("Error") for answer in tool_results[1:])
    assert "database is down" in collect_tool_results(
        make_call_message("get_order", order="down"), tools=tools
    )


def test_looping_until_the_step_limit_is_an_outcome():
    _, rollout = run_single_rollout(make_harness(policy=lambda messages: READ, max_steps=5))
    assert (rollout.hit_step_limit, rollout.length, rollout.passed) == (True, 5, True)


def test_each_rollout_replays_the_prefix_in_a_new_environment():
    class Shop:
        refunds = 0

        def issue_refund(self, order):
            self.refunds += 1
            return self.refunds

    agent = make_harness(
        policy=make_scripted_policy(READ, REFUND, REFUND, "ok"),
        environment=Shop,
        outcome=lambda run, environment: (f"{environment.refunds} refunds", False),
    )
    assert list(car.replay(TRACE, agent, car.do_resample(2)).distribution) == ["2 refunds"]


def test_the_recorded_user_answers_until_the_reply_changes(serve):
    server = serve(lambda body: "Seven ###STOP###")
    simulated = car.SimulatedUser(make_model(server))
    run, _ = run_single_rollout(
        make_harness(policy=make_scripted_policy("Name?", "Sent."), user=simulated), trace=CHAT
    )
    assert (run.messages, server.requests) == (CHAT.messages, [])

    run, rollout = run_single_rollout(
        make_harness(policy=make_scripted_policy("Which one?"), user=simulated), trace=CHAT
    )
    assert run.messages[-1] == make_user_message("Seven ###STOP###")
    assert rollout.sources == {"simulated user": 1}
    prompt = str(server.requests[0]["messages"])
    assert all(text in prompt for text in ("You want order 7.", "Order 7", "Which one?"))


def test_the_brief_never_reaches_the_agent(serve):
    server = serve(lambda body: "Name?" if len(body["messages"]) == 1 else "Sent.")
    run_single_rollout(make_harness(policy=make_model(server)), trace=CHAT)
    assert len(server.requests) == 2 and "You want" not in str(server.requests)


def test_with_no_model_the_recorded_turns_are_used_and_labelled():
    experiment = car.replay(
        CHAT,
        make_harness(policy=make_scripted_policy("Eh?", "Fine.")),
        car.do_resample(0),
        rollouts=2,
    )
    assert "recorded user turns after a changed reply in 2 of 2" in experiment.provenance.labels


def test_single_turn_rollouts_need_no_tool_results():
    _, rollout = run_single_rollout(
        make_harness(policy=lambda messages: OTHER, turns=1), car.do_resample(1)
    )
    assert (rollout.status, rollout.calls, rollout.messages) == ("completed", 1, [OTHER])


@pytest.mark.parametrize(
    ("rule", "passes"),
    [
        ({"called": "issue_refund", "arguments": {"order": "A17"}}, True),
        ({"called": "issue_refund", "arguments": {"order": "B22"}}, False),
        ({"not_called": "get_order", "from_step": 1}, True),
        ({"answer_contains": "DONE"}, True),
        ({"answer_lacks": "done"}, False),
        ({"answer_matches": r"^D\w+\.$"}, True),
        ({"never_says": "done"}, False),
        ({"writes_equal": [{"name": "issue_refund", "arguments": {"order": "A17"}}]}, True),
        ({"writes_equal": []}, False),
    ],
)
def test_rules(rule, passes):
    assert car.Rules([car.Rule(**rule)])(TRACE).passed is passes


@pytest.mark.parametrize(("threshold", "p_fail"), [(0.5, 0), (0.8, 1)])
def test_scores_pass_at_the_pass_score_threshold(threshold, p_fail):
    agent = make_harness(outcome=lambda run: 0.7, pass_score=threshold)
    assert car.replay(TRACE, agent, car.do_resample(2)).p_fail == p_fail


def test_an_outcome_function_that_returns_nothing_is_an_error():
    with pytest.raises(car.InputError, match="returned None"):
        run_single_rollout(make_harness(outcome=lambda run: None))


def test_a_judge_returns_labels_and_a_missing_verdict_is_inconclusive(serve):
    def grade_run(body):
        refunded = "issue_refund" in body["messages"][1]["content"]
        return '```json\n{"reason": "r", "verdict": "Paid"}\n```' if refunded else "Hmm."

    judge = car.Judge(make_model(serve(grade_run)), "No refund.", {"paid": False, "kept": True})
    experiment = car.replay(TRACE, make_harness(outcome=judge), car.do_resample(1))
    assert experiment.p_fail == 1 and list(experiment.distribution) == ["paid"]
    assert experiment.inconclusive > 5 and experiment.interval[0] < 0.6
    assert "LLM judge" in experiment.provenance.labels


def test_key_error_on_a_recorded_success_is_inconclusive_but_value_error_is_a_tool_error():
    def reject_order(order):
        raise ValueError("not eligible")

    assert "KeyError" in collect_tool_results(READ, tools={"get_order": lambda order: {}["DB_URL"]})
    assert collect_tool_results(READ, tools={"get_order": reject_order}) == ["Error: not eligible"]


def test_parallel_calls_are_answered_in_any_order():
    one, two = (make_tool_call("weather", {"city": city}, city) for city in "ab")
    tool_results = [
        {"role": "tool", "tool_call_id": city, "content": city.upper()} for city in "ab"
    ]
    trace = car.Trace.from_messages(
        [make_user_message("go"), make_assistant_message(None, one, two), *tool_results]
    )
    assert collect_tool_results(make_assistant_message(None, two, one), trace=trace) == ["B", "A"]


@pytest.mark.parametrize("first_query_call", [1, 5])
def test_a_slow_tool_with_a_database_runs_once_for_each_call(first_query_call):
    database, calls = sqlite3.connect(":memory:"), []

    def get_order():
        calls.append(threading.get_ident())
        time.sleep(0.006)
        if len(calls) >= first_query_call:
            database.execute("SELECT 1")

    async def call_tool(session):
        callback, errors = session.get_callback(get_order), []
        for _ in range(8):
            try:
                await callback()
            except InfrastructureError as error:
                errors.append(str(error))
        return errors

    with closing(database):
        errors = run_blocking(Session(), call_tool)
    assert len(calls) == 8 and calls[-1] == threading.get_ident()
    assert ["concurrency=1" in error for error in errors] == [True] * (first_query_call > 1)


def test_a_slow_tool_keeps_the_thread_of_its_database():
    database = sqlite3.connect(":memory:")

    def get_order(order):
        time.sleep(0.006)
        return database.execute("SELECT 1").fetchone()

    experiment = car.replay(TRACE, make_harness(tools={"get_order": get_order}), car.do_resample(0))
    assert experiment.inconclusive == 0
