"""The decisive step leads the verdict in every interface."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

import car_core as car
from benchmarks.attribution_agents import Agent, create_conjunctive_scenario
from car_core.api.debate import check_claim
from car_core.charts.attribution import build_rescue_figure
from car_core.charts.redraws import build_redraw_rows
from car_core.jobs.cause import CauseJob, load_cause
from car_core.jobs.manager import JobManager
from car_core.jobs.runner import JobRun
from car_core.scenarios import samples
from tests.support.fault_injection import write_replay_files
from tests.support.server import RawResponse

FAILED_SAMPLE, PASSED_SAMPLE = (sample for sample in samples() if sample.scenario == "recovery")
TRACE, HARNESS = FAILED_SAMPLE.trace, FAILED_SAMPLE.harness


@pytest.fixture
def workspace(tmp_path):
    with closing(car.Workspace(tmp_path / "workspace")) as store:
        store.add([TRACE, PASSED_SAMPLE.trace])
        yield store


@pytest.fixture(scope="module")
def cause():
    return JobRun(CauseJob(TRACE, HARNESS, shapley_method=None)).execute()


def test_the_verdict_names_the_mistake_and_the_chart_marks_the_commitment_too(cause):
    assert cause.sentence.startswith("Step 1 lost this run") and cause.commitment_step >= 5
    assert f"until about step {cause.commitment_step}." in cause.sentence
    labels = {label.text: label.x for label in build_rescue_figure(cause).layout.annotations}
    assert labels == {"◆ decisive": 1, "▽ commitment": cause.commitment_step}


def test_the_sentence_the_steps_and_the_redraws_give_the_same_counts(cause):
    rate, rows = cause.verdict.rescue[1], build_redraw_rows(cause)
    assert f"{rate.hits} of {rate.trials} times from step 1" in cause.sentence
    assert sum(row.passes.trials for row in rows) == rate.trials
    assert [row.label for row in rows] == [
        "open_export(q3-final)",
        "As recorded: open_export(q3-draft)",
    ]


def test_the_commitment_takes_calls_only_on_request():
    harness = replace(HARNESS, scripted=False)
    job = CauseJob(TRACE, harness, shapley_method=None)
    derived = JobRun(job).execute()
    assert derived.commitment.calls == 0 and not derived.partial
    refined = JobRun(replace(job, commitment_method="search")).execute()
    assert refined.commitment.calls > 0 and refined.step == derived.step == 1


def test_the_verdict_is_stored_before_the_shapley_values_and_survives_a_stop(workspace):
    agent, stored_causes = Agent(create_conjunctive_scenario(0.4), 6, forks=[2]), []
    trace = agent.build_trace()
    workspace.add([trace])

    def stop_once_stored(messages, seed):
        if stored := load_cause(workspace, trace):
            stored_causes.append(stored)
            run.stop()
        return agent.sample_action(messages, seed)

    harness = agent.build_harness(policy=stop_once_stored, version="1")
    run = JobRun(CauseJob(trace, harness), workspace=workspace)
    result = run.execute()
    assert (stored_causes[0].step, stored_causes[0].blame) == (2, None)
    assert result.partial and not result.verdict.partial
    assert load_cause(workspace, trace).step == 2


def test_a_stored_commitment_gives_the_verdict_until_there_is_a_decisive_step(workspace):
    commitment = car.find_commitment(TRACE, HARNESS, workspace=workspace)
    assert load_cause(workspace, TRACE, HARNESS).sentence == commitment.sentence
    car.find_decisive_step(TRACE, HARNESS, workspace=workspace)
    assert load_cause(workspace, TRACE, HARNESS).step == 1


def test_a_passed_run_has_an_error_and_no_result(workspace):
    run = JobManager(workspace).start(CauseJob(PASSED_SAMPLE.trace, HARNESS))
    assert run.wait(60) and "passes the recorded run" in run.error and run.result is None


def test_the_command_leads_with_the_decisive_step(cli):
    report = cli("attribute", FAILED_SAMPLE.path, "--no-shapley", "--json").json
    decisive = report["decisive"]
    assert (decisive["status"], decisive["step"], decisive["candidates"]) == ("decisive", 1, [1])
    assert decisive["interval"][0] < decisive["drop"] < decisive["interval"][1]
    assert (report["status"], report["step"]) == ("committed", 1)
    assert report["commitment"]["step"] >= 5


def test_a_small_budget_gives_the_candidates_and_the_calls_needed(cli):
    result = cli("attribute", FAILED_SAMPLE.path, "--max-calls", 40, "--json")
    assert result.code == 4 and result.json["decisive"]["status"] == "unsettled"
    assert 1 in result.json["candidates"] and result.json["calls_needed"] > 40


def test_a_run_that_the_provider_refuses_is_not_advised_more_calls(cli, serve, tmp_path):
    error = {"code": "context_length_exceeded", "message": "maximum context length is 8 tokens"}
    server = serve(lambda body: RawResponse(400, {"error": error}))
    result = cli("attribute", *write_replay_files(tmp_path, server.url))
    assert result.code and "inconclusive" in result.err
    assert "--max-calls" not in result.err and "more calls." not in result.out


def test_many_runs_are_grouped_by_the_decisive_step():
    assert car.attribute_runs([TRACE]).sentence == (
        "1 of 1 failure was lost at a call to open_export."
    )


def test_why_here_starts_from_the_decisive_step(workspace):
    drivers = car.why_here(TRACE, HARNESS, workspace=workspace)
    assert drivers.step == load_cause(workspace, TRACE, HARNESS).step == 1


@pytest.mark.parametrize(
    ("step", "verdicts"),
    [(0, {"refuted", "cannot tell"}), (1, {"confirmed"}), (6, {"refuted"}), (8, {"refuted"})],
)
def test_a_claim_is_checked_against_the_decisive_step(step, verdicts):
    assert check_claim(TRACE, HARNESS, step).verdict in verdicts


def test_the_report_leads_with_the_decisive_step(cause, tmp_path):
    car.write_report(TRACE, tmp_path / "report.json", cause)
    report = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))
    assert report["verdict"][0] == cause.sentence and report["cause"]["step"] == 1
    assert report["cause"]["commitment_step"] == cause.commitment_step
