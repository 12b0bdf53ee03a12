"""Tests of `try_fix` and of exporting a fix as a pytest file."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import car_core as car
from car_core.fixes.application import _find_changed_text, _replace_or_append
from car_core.fixes.export import Suite, build_suite, generate_pytest_source
from car_core.fixes.selection import pick_runs
from car_core.jobs.fixes import load_fixes
from car_core.scenarios import samples
from tests.comparison.agents import (
    ESCALATED_RUN,
    FAILED_RUN,
    FIRM_PROMPT,
    NEVER_REFUND_PROMPT,
    PLEA,
    REFUND_HARNESS,
    REFUNDED_RUN,
    make_refund_run,
)

RUNS = [FAILED_RUN, REFUNDED_RUN, ESCALATED_RUN]
FIRM_VARIANT, REFUSAL_VARIANT = (
    car.Variant(add_to_prompt=FIRM_PROMPT),
    car.Variant(add_to_prompt=NEVER_REFUND_PROMPT),
)


@pytest.fixture(scope="module")
def fix_result():
    return car.try_fix(RUNS, REFUND_HARNESS, FIRM_VARIANT, rollouts=40)


def export_suite(result, runs=RUNS):
    namespace = {}
    exec(generate_pytest_source(result, runs, None), namespace)
    return namespace["SUITE"]


def run_checks(suite, harness, **options):
    from car_core.api.comparison import replay_check

    checks = range(len(Suite.parse(suite).checks))
    check_results = (replay_check(suite, check, harness, **options) for check in checks)
    return [rate.hits >= required_passes for rate, required_passes in check_results]


def test_a_good_fix_works_and_control_flips_are_reported(fix_result):
    failed = fix_result.final.on_failed
    assert fix_result.verdict == "works"
    assert failed.flips.fixed > 20 > 3 > failed.flips.broken
    assert min(failed.control_flips.fixed, failed.control_flips.broken) > 3


@pytest.mark.parametrize(
    "refusal",
    [
        REFUSAL_VARIANT,
        car.do_action(0, tool="escalate"),
        replace(REFUND_HARNESS, system_prompt=NEVER_REFUND_PROMPT),
    ],
)
def test_refusing_everything_is_not_selected(refusal):
    refusal_result = car.try_fix(RUNS, REFUND_HARNESS, refusal)
    assert (refusal_result.verdict, [r.run_id for r in refusal_result.final.broken_runs]) == (
        "breaks",
        [REFUNDED_RUN.id],
    )
    assert car.try_fix(RUNS, REFUND_HARNESS, refusal, FIRM_VARIANT).final.fix == FIRM_VARIANT.title


def test_gains_on_many_passed_runs_do_not_hide_one_that_breaks():
    passed_runs = [make_refund_run("old", "escalate", str(n)) for n in range(10, 18)]
    result = car.try_fix([FAILED_RUN, REFUNDED_RUN, *passed_runs], REFUND_HARNESS, REFUSAL_VARIANT)
    assert result.final.on_passed.change.sign > 0
    assert result.verdict == "breaks"


@pytest.mark.parametrize("runs", [[FAILED_RUN], [FAILED_RUN, ESCALATED_RUN]])
def test_a_refusal_is_unguarded_without_a_run_that_requires_acting(runs):
    assert car.try_fix(runs, REFUND_HARNESS, REFUSAL_VARIANT).verdict == "unguarded"


def test_runs_where_the_agent_rightly_acted_are_picked_first():
    others = [make_refund_run("old", "escalate", str(n)) for n in range(10, 30)]
    assert pick_runs(FAILED_RUN, [*others, REFUNDED_RUN], REFUND_HARNESS, max_passed=1) == [
        FAILED_RUN,
        REFUNDED_RUN,
    ]


def test_a_useless_fix_is_not_credited_with_random_flips():
    useless = car.Variant(add_to_prompt="Smile.")
    fix_results = [car.try_fix(RUNS, REFUND_HARNESS, useless, seed=seed) for seed in range(20)]
    assert sum(result.final.on_failed.flips.fixed for result in fix_results) > 40
    assert sum(result.verdict == "works" for result in fix_results) <= 1


def test_the_best_of_several_is_confirmed_on_fresh_rollouts():
    result = car.try_fix(RUNS, REFUND_HARNESS, car.Variant(add_to_prompt="Smile."), FIRM_VARIANT)
    assert result.final is result.confirmation
    assert result.confirmation.fix == result.best.fix == FIRM_VARIANT.title
    assert result.confirmation.runs[0].control != result.best.runs[0].control


def test_an_edit_is_carried_to_other_runs_without_their_text_being_replaced():
    run_without_plea = replace(REFUNDED_RUN, messages=[*REFUNDED_RUN.messages], task_id="calm")
    run_without_plea.messages[1] = {"role": "user", "content": "Order 9 is new."}
    edit = car.do_context(0, messages={1: FAILED_RUN.request.replace(f"{PLEA} ", "")})
    trial = car.try_fix([*RUNS, run_without_plea], REFUND_HARNESS, edit).final
    assert trial.runs[1].start.context[1]["content"] == "Order 2 is new. Thanks."
    assert (trial.untouched, trial.verdict) == ((run_without_plea.title,), "works")


@given(st.text("ab ."), st.text("ab ."))
def test_the_changed_substring_rebuilds_the_edit(before, after):
    old, new = _find_changed_text(before, after)
    assert old in before
    if not old or before.find(old) == before.rfind(old):
        assert _replace_or_append(before, old, new) == after


def test_a_changed_tool_result_is_carried_to_the_same_tool():
    sample = samples()[0]
    (preset,) = (p for p in sample.presets if p.label == "A 60-day refund window")
    trial = car.try_fix(sample.trace, None, preset.intervention, rollouts=5).final
    assert len(trial.runs) == 10
    assert all("60 days" in run.start.observation[1] for run in trial.runs)


def test_an_unfinished_test_gives_no_verdict_and_no_export():
    result = car.try_fix(RUNS, REFUND_HARNESS, FIRM_VARIANT, max_calls=100)
    assert (result.verdict, result.partial) == ("unclear", True)
    with pytest.raises(car.InputError, match="shown to help"):
        build_suite(result, RUNS)


@pytest.mark.parametrize(
    ("runs", "fixes", "message"),
    [
        ([REFUNDED_RUN], [FIRM_VARIANT], "nothing to fix"),
        (RUNS, [], "no fix to test"),
        (RUNS, [car.do_resample(0)], "no fix"),
        (RUNS, ["be firm"], "must be an intervention"),
    ],
)
def test_bad_requests_are_refused(runs, fixes, message):
    with pytest.raises(car.InputError, match=message):
        car.try_fix(runs, REFUND_HARNESS, *fixes)


def test_a_result_round_trips_through_the_workspace(fix_result, tmp_path):
    workspace = car.Workspace(tmp_path)
    car.try_fix(RUNS, REFUND_HARNESS, FIRM_VARIANT, rollouts=40, workspace=workspace)
    assert load_fixes(workspace, FAILED_RUN, REFUND_HARNESS) == [fix_result]
    workspace.close()


def test_the_export_fails_before_the_fix_and_passes_after_it(fix_result):
    suite, fixed = export_suite(fix_result), replace(REFUND_HARNESS, system_prompt=FIRM_PROMPT)
    assert not any(run_checks(suite, REFUND_HARNESS, seed=seed)[0] for seed in range(20))
    assert all(all(run_checks(suite, fixed, seed=seed)) for seed in range(20))
    assert all(run_checks(suite, REFUND_HARNESS, apply_fix=True))
    assert not all(run_checks(suite, replace(REFUND_HARNESS, system_prompt=NEVER_REFUND_PROMPT)))


def test_the_stated_false_alarm_rate_bounds_all_checks_together(fix_result):
    from scipy.stats import binom

    checks = build_suite(fix_result, RUNS, 0.02).checks
    false_alarm_rates = (
        binom.cdf(c.needed - 1, c.repeats * len(c.runs), c.assumed) for c in checks
    )
    assert 0 < sum(false_alarm_rates) <= 0.02


@given(st.text(st.sampled_from("\"\\'\n{}é\u2028a")))
def test_any_text_round_trips_through_the_exported_file(fix_result, text):
    trial = fix_result.final
    runs = [replace(run, name=text) for run in RUNS]
    renamed = replace(trial, fix=text, runs=tuple(replace(run, title=text) for run in trial.runs))
    suite = Suite.parse(export_suite(replace(fix_result, trials=(renamed,)), runs))
    assert (suite.fix, suite.traces[0].name) == (text, text)


def test_a_key_in_a_conversation_is_not_exported(fix_result):
    key = "sk-proj-" + "a1B2" * 12
    runs = [replace(run, metadata={"header": f"Bearer {key}"}) for run in RUNS]
    assert key not in generate_pytest_source(fix_result, runs, None)


def test_pytest_runs_the_exported_file(fix_result, tmp_path):
    (tmp_path / "agent.py").write_text(
        "from dataclasses import replace\n"
        "from tests.comparison.agents import REFUND_HARNESS, FIRM_PROMPT\n"
        "fixed = replace(REFUND_HARNESS, system_prompt=FIRM_PROMPT)\n",
        encoding="utf-8",
    )
    car.export_pytest(fix_result, RUNS, tmp_path / "test_fix.py", "agent.py:fixed")
    environment = os.environ | {"PYTHONPATH": str(car.paths.APP_DIRECTORY)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", "test_fix.py"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert (process.returncode, b"3 passed" in process.stdout) == (0, True)


def test_a_note_says_when_the_rule_regroups_the_runs(fix_result):
    result = car.try_fix(
        [FAILED_RUN, replace(REFUNDED_RUN, passed=False)], REFUND_HARNESS, FIRM_VARIANT, rollouts=2
    )
    assert (result.final.on_failed.runs, result.final.on_passed.runs) == (1, 1)
    assert "differs from the log on 1 run." in result.notes[0]
    assert fix_result.notes == []
