"""Tests of the rule derived from a benchmark's reference actions."""

from dataclasses import replace

import pytest

import car_core as car
from car_core.harness_file.agreement import measure_agreement
from car_core.harness_file.prefill import propose_harness_file
from car_core.trace import make_assistant_message, make_tool_call
from tests.evidence.helpers import build_run

RULES = car.Rules([car.Rule(writes_equal="reference"), car.Rule(says_required_phrases=True)])
REFERENCE = {"old": ["a", "b"], "new": ["x", "y"]}
ALTERNATIVE = {"old": ["a"], "new": ["x"]}


def build_file(*trials):
    """Return linked runs, one for each (task id, arguments of its write, passed)."""
    runs = []
    runs += [
        replace(
            build_run("Swap them.", ("exchange_items", arguments, "ok"), passed=passed),
            task_id=task_id,
            trial=index,
            reference_actions=[{"name": "exchange_items", "arguments": REFERENCE}],
            siblings=lambda: runs,
        )
        for index, (task_id, arguments, passed) in enumerate(trials)
    ]
    return runs


def write_alternative(messages):
    if messages[-1]["role"] == "tool":
        return "Done."
    return make_assistant_message(None, make_tool_call("exchange_items", ALTERNATIVE))


HARNESS = car.Harness(write_alternative, {"exchange_items": car.Tool(result="ok")}, RULES)


def test_a_passing_trial_extends_the_reference_of_its_own_task_only():
    runs = build_file(("1", ALTERNATIVE, True), ("1", ALTERNATIVE, None), ("2", ALTERNATIVE, None))
    assert [RULES(run).passed for run in runs] == [True, True, False]


def test_the_order_of_items_is_ignored_but_not_their_pairing():
    runs = build_file(
        ("1", {"old": ["b", "a"], "new": ["y", "x"]}, None),
        ("1", {"old": ["b", "a"], "new": ["x", "y"]}, None),
    )
    assert [RULES(run).passed for run in runs] == [True, False]


def test_the_rule_is_withheld_where_it_contradicts_the_reward():
    runs = build_file(("1", REFERENCE, False), ("1", {}, False), ("2", REFERENCE, True))
    with pytest.raises(car.InputError, match="withheld for task 1"):
        RULES(runs[1])
    assert RULES(runs[2]).passed
    result = car.replay(runs[1], HARNESS, car.do_resample(0), rollouts=3)
    assert (result.p_fail, result.spend.calls) == (None, 0)
    assert "withheld for task 1" in str(result.provenance.problems)
    with pytest.raises(car.InputError, match="withheld for task 1"):
        car.find_commitment(runs[1], HARNESS)


def test_agreement_is_measured_on_trials_left_out():
    runs = build_file(("1", ALTERNATIVE, True), ("1", REFERENCE, True), ("1", {}, False))
    agreement = measure_agreement(propose_harness_file(runs[0]), runs)
    assert not agreement.disagreements
    assert agreement.sentence.endswith("on 2 of 3 runs, each left out in turn.")


def test_stored_rollouts_are_scored_again_without_a_model_call(tmp_path):
    def replay(*other_trials):
        run = build_file(("1", {}, False), *other_trials)[0]
        return car.replay(run, HARNESS, car.do_resample(0), rollouts=2, workspace=tmp_path)

    assert replay().p_fail == 1
    result = replay(("1", ALTERNATIVE, True))
    assert (result.p_fail, result.spend.calls) == (0, 0)


def test_no_passing_retail_run_fails_the_rule(shared):
    runs = car.load(shared / "traces/retail/gpt-4o-retail.json.gz")
    agreement = measure_agreement(propose_harness_file(runs[0]), runs)
    assert (agreement.pass_count, agreement.disagreements) == (278, [])
    assert (agreement.held_out.rate.hits, agreement.held_out.rate.trials) == (444, 460)
