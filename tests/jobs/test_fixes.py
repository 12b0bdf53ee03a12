"""The fix job: its stored results, and its selection of runs."""

from contextlib import closing
from dataclasses import replace

import pytest

import car_core as car
from car_core.jobs.fixes import FixJob, load_fixes
from car_core.jobs.variants import load_variants, save_variant
from tests.comparison.agents import FAILED_RUN, FIRM_PROMPT, REFUND_HARNESS, make_refund_run
from tests.support import refund_agent

FIRM_VARIANT = car.Variant("fix", add_to_prompt=FIRM_PROMPT)


@pytest.fixture
def workspace(tmp_path):
    with closing(car.Workspace(tmp_path)) as workspace:
        yield workspace


@pytest.fixture
def unscored_runs(tmp_path):
    runs = [
        make_refund_run(age, "issue_refund", f"{n}-{age}")
        for n in range(40)
        for age in ("old", "new")
    ]
    car.save([replace(run, passed=None) for run in runs], tmp_path / "runs.jsonl")
    return car.load(tmp_path / "runs.jsonl")


def test_runs_with_no_recorded_outcome_are_scored_first(unscored_runs):
    result = car.try_fix(unscored_runs[0], REFUND_HARNESS, FIRM_VARIANT, rollouts=10)
    assert (result.final.on_failed.runs, result.final.on_passed.runs) == (4, 6)
    assert result.verdict == "works"


def test_a_judge_scores_only_as_many_runs_as_the_selection_needs(unscored_runs):
    def answer_as_judge(messages):
        verdict = "passed" if "is new" in messages[-1]["content"] else "failed"
        return f'{{"reason": "", "verdict": "{verdict}"}}'

    harness = replace(REFUND_HARNESS, outcome=car.Judge(answer_as_judge, "Was it right?"))
    result = car.try_fix(unscored_runs[0], harness, FIRM_VARIANT, rollouts=1)
    assert (result.final.on_failed.runs, result.final.on_passed.runs) == (4, 6)
    rollout_calls = 10 * 3 * 3  # runs, arms, and two turns plus the judge
    assert result.spend.calls - rollout_calls <= 30


def test_a_reloaded_variant_stores_no_second_result(workspace, serve):
    model = car.Model("openai:m", serve(refund_agent.handle_chat_request).url, temperature=1)
    trace, variant = refund_agent.TRACE, car.Variant("other model", model)
    workspace.add([trace])
    save_variant(workspace, trace, variant)
    harness = refund_agent.make_harness()
    for fix in (variant, load_variants(workspace, trace)["other model"]):
        car.try_fix([trace], harness, fix, rollouts=2, workspace=workspace)
    assert len(workspace.load_results(trace.id, "fix", car.FixResult)) == 1


def test_fixes_with_one_title_keep_separate_results(workspace):
    fixes = [
        FIRM_VARIANT,
        car.Variant("fix", add_to_prompt="Be brief."),
        replace(REFUND_HARNESS, name="fix", system_prompt=FIRM_PROMPT),
        replace(REFUND_HARNESS, name="fix", system_prompt="Be brief."),
    ]
    results = [car.try_fix([FAILED_RUN], REFUND_HARNESS, fix, workspace=workspace) for fix in fixes]
    assert [FixJob([FAILED_RUN], REFUND_HARNESS, [fix]).load(workspace) for fix in fixes] == results
    assert len(load_fixes(workspace, FAILED_RUN)) == 4


def test_a_partial_result_does_not_replace_a_finished_one(workspace):
    arguments = [FAILED_RUN], REFUND_HARNESS, FIRM_VARIANT
    finished = car.try_fix(*arguments, workspace=workspace)
    assert car.try_fix(*arguments, rollouts=40, max_calls=10, workspace=workspace).partial
    assert load_fixes(workspace, FAILED_RUN) == [finished]
