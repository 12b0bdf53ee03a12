"""Tests of the stored results of playing cases and of evidence experiments."""

from contextlib import closing

import car_core as car
from car_core.evidence import get_embedded_case
from car_core.jobs.case_policy import load_played_harness
from car_core.jobs.cases import EvidenceExperimentJob, PlayCasesJob
from car_core.scenarios.case_agent import SAMPLE_CASES
from car_core.workspace import Workspace

CASE = SAMPLE_CASES / "v1-invoice.json"


def load_results(job_type, directory):
    with closing(Workspace(directory)) as workspace:
        keys = job_type.list_descriptions(workspace)
        return [job_type.load_by_key(workspace, key) for key in keys]


def test_results_survive_a_restart_under_their_own_inputs(tmp_path):
    results = [car.run_cases(CASE, "scripted", repeats=n, workspace=tmp_path) for n in (3, 2)]
    assert [result.summary.to_dict() for result in load_results(PlayCasesJob, tmp_path)] == [
        result.summary.to_dict() for result in reversed(results)
    ]
    study = car.evidence_experiment(CASE, "scripted", workspace=tmp_path)
    [stored_study] = load_results(EvidenceExperimentJob, tmp_path)
    assert stored_study.to_dict() == study.to_dict()
    assert [run.id for run in stored_study.traces] == [run.id for run in study.traces]


def test_a_played_run_keeps_its_model_after_a_restart(tmp_path, serve):
    model = car.Model("openai:m", base_url=serve(lambda _: "I defer.").url)
    [run] = car.run_cases(CASE, model, workspace=tmp_path).traces
    with closing(Workspace(tmp_path)) as workspace:
        harness = load_played_harness(workspace, workspace.load_trace(run.id))
    assert harness.fingerprint == car.case_harness(get_embedded_case(run), model).fingerprint


def test_deleting_a_played_run_deletes_its_result(tmp_path):
    [run] = car.run_cases(CASE, "scripted", workspace=tmp_path).traces
    with closing(Workspace(tmp_path)) as workspace:
        assert load_played_harness(workspace, run).scripted
        workspace.delete([run.id])
    assert load_results(PlayCasesJob, tmp_path) == []
