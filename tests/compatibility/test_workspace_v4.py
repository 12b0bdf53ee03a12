"""Every later release must open a workspace of format version 4."""

import json
import shutil
from contextlib import closing

import pytest

import car_core as car
from car_core import report
from car_core.jobs.evidence_settings import load_evidence_settings
from car_core.workspace.harnesses import get_assigned_harness
from car_core.workspace.migrations import get_current_version
from tests.compatibility.make_fixtures import (
    DELETED_RUN,
    FAILED_RUN,
    FIXTURES_DIRECTORY,
    HARNESS,
    LONG_RESULT,
    SECOND_RUN,
    THIRD_RUN,
    replay_second_run,
)
from tests.report.analyses import SECTION_KINDS


@pytest.fixture
def workspace(tmp_path):
    directory = shutil.copytree(FIXTURES_DIRECTORY / "workspace_v4", tmp_path / "copy")
    with closing(car.Workspace(directory)) as workspace:
        yield workspace


def test_the_current_version_has_a_fixture():
    assert (FIXTURES_DIRECTORY / f"workspace_v{get_current_version()}").is_dir()


def test_files_settings_and_deletions_are_kept(workspace):
    assert [(file.source, file.run_ids) for file in workspace.list_files()] == [
        ("results.json", [FAILED_RUN.id, SECOND_RUN.id]),
        ("results.json (2)", [SECOND_RUN.id, THIRD_RUN.id]),
    ]
    runs = [run for file in workspace.list_files() for run in workspace.load_file_runs(file.number)]
    assert (runs[0], runs[2].label) == (FAILED_RUN, "shared")
    paths = [get_assigned_harness(workspace, run) for run in runs]
    assert paths == ["first.toml", "first.toml", None, "third.toml"]
    assert load_evidence_settings(workspace, runs[2]).kinds == {"get_order": "read"}
    assert workspace.is_deleted(DELETED_RUN.id)


def test_every_result_is_loaded(workspace):
    findings = report.collect_findings(workspace.load_trace(FAILED_RUN.id), workspace, HARNESS)
    data = json.loads(report.render_report(findings, "json"))
    assert list(dict.fromkeys(section["kind"] for section in data["sections"])) == SECTION_KINDS


def test_stored_rollouts_are_reused(workspace):
    expected = json.loads((workspace.directory / "expected.json").read_bytes())
    rollouts = replay_second_run(workspace, max_calls=0).rollouts
    assert [rollout.passed for rollout in rollouts] == expected["passed"]
    assert rollouts[0].messages[1]["content"] == LONG_RESULT
