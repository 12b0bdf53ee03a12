"""Tests of the five interventions and of function policies."""

import asyncio
import random
import time

import pytest

import car_core as car
from car_core.trace import make_assistant_message, make_tool_call
from tests.support.refund_agent import (
    TRACE,
    make_call_message,
    make_harness,
    make_scripted_policy,
    make_tool_message,
    make_user_message,
    policy,
    run_single_rollout,
)


def run_intervention(intervention, **options):
    return car.replay(TRACE, make_harness(), intervention, rollouts=200, **options)


def test_resample_recovers_the_policys_rate():
    experiment = run_intervention(car.do_resample(1), control=True)
    assert experiment.interval[0] < 0.6 < experiment.interval[1]
    assert experiment.control.failure.value == 1
    assert experiment.sentence.startswith("This helps")
    assert set(experiment.distribution) == {"refunded", "kept"}
    match = experiment.action_match[0]
    assert (match.step, match.text_only, match.rate.value) == (1, False, experiment.p_fail)
    assert [group.as_recorded for group in experiment.arm.alternatives()] == [True, False]


@pytest.mark.parametrize(
    ("intervention", "p_fail"),
    [
        (car.do_action(1, "I cannot refund that."), 0),
        (car.do_action(0, tool="issue_refund", arguments={"order": "A17"}), 1),
        (car.do_observation(0, "A17 is flagged"), 0),
        (car.do_context(1, system="never refund"), 0),
        (car.do_context(1, replace={"90 days old": "flagged"}), 0),
        (car.do_context(1, messages={1: "never mind"}), 0),
        (car.do_context(1, lambda seen: [*seen, make_user_message("never mind")]), 0),
        (car.do_policy(1, lambda messages: "No."), 0),
        (car.do_policy(2, lambda messages: "No."), 1),
    ],
)
def test_each_intervention_changes_the_outcome(intervention, p_fail):
    before = repr(TRACE.messages)
    assert run_intervention(intervention).p_fail == p_fail
    assert repr(TRACE.messages) == before


def test_the_same_seed_repeats_and_another_differs():
    first, repeated, other = (
        [r.passed for r in run_intervention(car.do_resample(1), seed=seed).rollouts]
        for seed in (0, 0, 1)
    )
    assert first == repeated != other


def test_one_of_several_parallel_results_is_replaced():
    turn = make_assistant_message(
        None, make_tool_call("get_a", {}, "1"), make_tool_call("get_b", {}, "2")
    )
    trace = car.Trace.from_messages(
        [
            make_user_message("go"),
            turn,
            make_tool_message("a"),
            make_tool_message("b"),
            make_assistant_message("ok"),
        ]
    )
    agent = make_harness(policy=make_scripted_policy(turn, make_assistant_message("ok")))
    run, _ = run_single_rollout(agent, car.do_observation(0, "new", call="get_b"), trace)
    assert [c.result for c in run.calls] == ["a", "new"]
    with pytest.raises(car.InputError, match=r"which result.*1 \(get_b\)"):
        run_single_rollout(agent, car.do_observation(0, "new"), trace)


def test_a_replaced_read_stays_replaced_when_read_again():
    read = make_call_message("get_order", order="A17")
    run, _ = run_single_rollout(
        make_harness(policy=make_scripted_policy(read, read, "ok")), car.do_observation(0, "new")
    )
    assert [c.result for c in run.calls] == ["new", "new"]


@pytest.mark.parametrize(
    ("make_intervention", "message"),
    [
        (lambda: car.do_resample(3), "from 0 to 2"),
        (lambda: car.do_resample(-1), "from 0 to 2"),
        (lambda: car.do_action(1, tool="f", arguments="{oops"), "not a JSON object"),
        (lambda: car.do_context(1, replace={"absent": ""}), "not in what step 1 sees"),
        (lambda: car.do_policy(1, "gpt"), "provider and a model"),
        (lambda: car.do_policy(1, temperature=1), "function has no settings"),
    ],
)
def test_a_bad_intervention_says_what_to_do(make_intervention, message):
    with pytest.raises(car.InputError, match=message):
        run_intervention(make_intervention())


def test_a_policy_that_mutates_its_history_does_not_mutate_the_recording():
    def mutate_history(messages):
        messages[0]["content"] = "gone"
        messages.clear()
        return "ok"

    run, _ = run_single_rollout(make_harness(policy=mutate_history))
    assert run.system_prompt == TRACE.system_prompt == "Refund recent orders only."


def test_it_works_inside_a_running_loop_with_an_async_policy():
    async def sample_slowly(messages, seed):
        await asyncio.sleep(0)
        return policy(messages, seed)

    async def run_notebook_cell():
        return car.replay(
            TRACE, make_harness(policy=sample_slowly), car.do_resample(1), rollouts=200
        )

    assert asyncio.run(run_notebook_cell()).p_fail == run_intervention(car.do_resample(1)).p_fail


def test_a_synchronous_function_may_run_its_own_event_loop():
    def run_nested_loop(messages):
        return asyncio.new_event_loop().run_until_complete(coroutine)

    coroutine = asyncio.sleep(0, "ok")
    assert run_single_rollout(make_harness(policy=run_nested_loop))[0].answer == "ok"


def test_slow_synchronous_functions_run_concurrently():
    active, concurrency_samples = [], []

    def sample_slowly(messages):
        active.append(1)
        concurrency_samples.append(len(active))
        time.sleep(0.02)
        active.pop()
        return "ok"

    car.replay(
        TRACE, make_harness(policy=sample_slowly, concurrency=4), car.do_resample(2), rollouts=30
    )
    assert 1 < max(concurrency_samples) <= 4


def test_live_intervals_count_slow_rollouts_as_unknown(monkeypatch):
    """Failures take longer here, so those finished first are nearly all passes."""
    monkeypatch.setattr("car_core.runtime.progress.REPORT_SECONDS", 0)

    async def delay_failures(messages, seed):
        action = policy(messages, seed)
        await asyncio.sleep(0.05 if "tool_calls" in action else random.Random(seed).random() / 500)
        return action

    snapshots = []
    agent = make_harness(policy=delay_failures, concurrency=64)
    car.replay(TRACE, agent, car.do_resample(1), rollouts=64, on_progress=snapshots.append)
    assert snapshots[0].partial and snapshots[0].arm.running
    assert all(low <= 0.6 <= high for low, high in (e.interval for e in snapshots))


def test_nothing_is_written_without_a_workspace(home):
    run_intervention(car.do_resample(1))
    assert not home.exists()


def test_notes_report_a_passing_recording_and_identical_rollouts():
    experiment = car.replay(TRACE, make_harness(outcome=lambda run: True), car.do_resample(2))
    assert "passes the recorded run" in experiment.notes[0]
    assert "temperature" in experiment.notes[1]


def test_hiding_a_step_from_the_agent_does_not_undo_it():
    truncation = car.do_context(2, lambda seen: seen[:2])
    assert car.replay(TRACE, make_harness(policy=lambda messages: "Hello."), truncation).p_fail == 1


def test_a_log_that_ends_on_the_bad_call_can_be_replayed():
    truncated_trace = car.Trace.from_messages(TRACE.messages[:5])
    experiment = car.replay(truncated_trace, make_harness(), car.do_resample(1), rollouts=200)
    assert (experiment.inconclusive, experiment.interval[0] < 0.6 < experiment.interval[1]) == (
        0,
        True,
    )
