"""Tests of the comparison pages' default selections, persistence and deletion."""

from dataclasses import replace

import pytest
from streamlit.testing.v1 import AppTest

import car_core as car
from car_core.comparison.results import format_usage
from car_core.comparison.tasks import build_task_count_warning
from car_core.harness_file.marking import REPEATED_LABEL
from car_core.jobs.comparison import load_latest_comparison
from car_core.jobs.fixes import load_fixes
from car_core.jobs.variants import load_variants, save_variant
from car_core.paths import APP_DIRECTORY
from car_core.stats.clustered import Difference
from car_core.workspace.harnesses import assign_harness, save_harness
from pages.views.compare.harnesses import list_alternative_harnesses
from tests.comparison.agents import (
    ESCALATED_RUN,
    FAILED_RUN,
    FIRM_PROMPT,
    REFUND_HARNESS,
    REFUNDED_RUN,
    make_runs,
)

FIRM_VARIANT = car.Variant(add_to_prompt=FIRM_PROMPT)


@pytest.fixture
def workspace(home):
    return car.Workspace()


def add_runs(workspace, source, runs):
    workspace.add(runs := [replace(run, source=source) for run in runs])
    return runs


def test_compare_preselects_files_with_shared_tasks(workspace):
    add_runs(workspace, "before.json", [FAILED_RUN, REFUNDED_RUN])
    add_runs(workspace, "after.json", [ESCALATED_RUN, REFUNDED_RUN])
    add_runs(workspace, "other.json", make_runs([True], first_task=9))
    app = AppTest.from_file(str(APP_DIRECTORY / "pages" / "compare.py"), default_timeout=120).run()
    picker = app.multiselect[0]
    assert list(map(picker.format_func, picker.value)) == ["before · 2", "after · 2"]


def test_only_harnesses_of_the_same_agent_are_offered(workspace):
    own_run, _ = add_runs(workspace, "desk.json", [FAILED_RUN, REFUNDED_RUN])
    (other,) = add_runs(workspace, "other.json", make_runs([True], first_task=9))
    policy = '[policy]\nmodel = "ollama:m"\n[outcome]\n'
    rules = {
        "own": 'not_called = "issue_refund"',
        "rival": 'not_called = "issue_refund"',
        "theirs": 'answer_contains = "Done"',
        "orphan": 'not_called = "drop_table"',
        "mark": f'not_called = "issue_refund", label = "{REPEATED_LABEL}"',
    }
    paths = {
        name: save_harness(workspace, name, f"{policy}rules = [{{ {rule} }}]")
        for name, rule in rules.items()
    }
    assign_harness(workspace, own_run, str(paths["own"]))
    assign_harness(workspace, other, str(paths["theirs"]), whole_file=True)
    assert list(list_alternative_harnesses(own_run)) == ["Harness rival"]


def test_variants_are_persisted(workspace):
    model = car.Model("openai:m", "http://127.0.0.1:9/v1", "SHOP_KEY")
    variants = {
        "A": car.Variant("A", model, hide_tools=["escalate"]),
        "B": car.Variant("B", "ollama:m"),
    }
    for variant in variants.values():
        save_variant(workspace, FAILED_RUN, variant)
    assert load_variants(car.Workspace(), FAILED_RUN) == variants


@pytest.mark.parametrize("deleted_run, is_kept", [(REFUNDED_RUN, False), (ESCALATED_RUN, True)])
def test_a_deleted_run_leaves_no_text_in_another_runs_results(workspace, deleted_run, is_kept):
    workspace.add([*(runs := [FAILED_RUN, REFUNDED_RUN]), ESCALATED_RUN])
    car.try_fix(runs, REFUND_HARNESS, FIRM_VARIANT, rollouts=2, workspace=workspace)
    car.compare_harnesses(runs, [REFUND_HARNESS, FIRM_VARIANT], repeats=1, workspace=workspace)
    workspace.delete([deleted_run.id])
    assert (
        bool(load_fixes(workspace, FAILED_RUN))
        == bool(load_latest_comparison(workspace, FAILED_RUN))
        == is_kept
    )
    assert deleted_run.request.encode() not in workspace.dump(
        [run.id for run in workspace.list_runs()]
    )


@pytest.mark.parametrize("alternative_count", [1, 2, 5])
@pytest.mark.parametrize("tasks", [5, 6, 7, 8])
def test_too_few_tasks_warns_only_when_no_result_can_be_significant(tasks, alternative_count):
    sides = [make_runs([number > 0] * tasks) for number in range(alternative_count + 1)]
    is_underpowered = car.compare(*sides).contrasts[0].verdict == "cannot tell yet"
    assert bool(build_task_count_warning(tasks, alternative_count)) == is_underpowered


def test_zero_has_no_sign():
    assert str(Difference(-0.1, (-0.225, 0.0))) == "-10 points (-23 to 0)"
    assert [format_usage("steps", n, "+") for n in (-0.01, 10)] == ["0", "+10.0"]
