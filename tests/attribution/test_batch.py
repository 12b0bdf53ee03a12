"""Attribution of many runs under one budget."""

from contextlib import closing
from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from car_core.api.attribution import attribute_runs
from car_core.attribution import Causes
from car_core.errors import InputError
from car_core.jobs.cause import load_cause
from car_core.workspace import Workspace
from tests.attribution import agents


def make_refund_runs(count):
    return [agents.make_refund_run(task_id=str(task)) for task in range(count)]


def test_runs_are_grouped_by_their_decisive_step():
    misjudged = agents.make_recording("look_up", task_id="passes its rule")
    passed = replace(agents.make_refund_run(task_id="passed"), passed=True)
    causes = attribute_runs([*make_refund_runs(3), misjudged, passed], agents.make_refund_harness())
    assert causes.sentence == (
        "3 of 4 failures were lost at a reply that leads to refund "
        "(all say “you qualify for a refund”)."
    )
    assert causes.groups[1].run_ids == (misjudged.id,) and "passes" in causes.runs[3].problem
    assert sum(run.cause.spend.calls for run in causes.runs[:3]) == causes.spend.calls
    assert TypeAdapter(Causes).validate_json(TypeAdapter(Causes).dump_json(causes)) == causes


def test_calls_are_grouped_by_tool():
    trace, harness = agents.make_mistake_scenario([0, 0.4], bool)
    assert (
        attribute_runs([trace, trace], harness).sentence
        == "1 of 1 failure was lost at a call to slip."
    )


def test_one_budget_covers_all_runs_and_the_job_can_resume(tmp_path):
    runs, harness = make_refund_runs(8), agents.make_refund_harness(version="1")
    first = attribute_runs(runs, harness, max_calls=150, workspace=tmp_path / "w")
    assert first.partial and first.spend.calls <= 150 < first.calls_needed
    assert sum(len(group.run_ids) for group in first.groups) == 8 and first.groups[0].has_step
    second = attribute_runs(runs, harness, workspace=tmp_path / "w")
    assert not second.partial and second.runs[0].decisive.calls == 0
    with closing(Workspace(tmp_path / "w")) as store:
        assert [load_cause(store, run).decisive.step for run in runs] == [1] * 8


@pytest.mark.parametrize(
    "runs", [[], agents.make_refund_run(), [agents.make_refund_run(passed=True)]]
)
def test_nothing_to_attribute(runs):
    with pytest.raises(InputError):
        attribute_runs(runs, agents.make_refund_harness())
