"""Files have identities: namesakes are separate, and a new version replaces the old one."""

import pytest

import car_core as car
from car_core.importers import read_bytes
from car_core.jobs.evidence_settings import (
    EvidenceSettings,
    load_evidence_settings,
    save_evidence_settings,
)
from car_core.jobs.loading import LoadJob
from car_core.jobs.runner import JobRun
from car_core.trace.native import to_json_lines
from car_core.workspace.harnesses import assign_harness, get_assigned_harness
from tests.support.refund_agent import make_user_message


@pytest.fixture
def workspace(home):
    return car.Workspace(home)


def encode_log(requests, **details):
    """Return a native file with one run for each character of `requests`."""
    return to_json_lines(car.Trace([make_user_message(text)], **details) for text in requests)


def upload(requests, **details):
    return read_bytes(encode_log(requests, **details), "results.json").traces


def write_and_load(directory, requests):
    directory.mkdir(exist_ok=True)
    (directory / "results.json").write_bytes(encode_log(requests))
    return car.load(directory / "results.json")


def describe_files(workspace):
    files = workspace.list_runs_by_file()
    return {name: "".join(run.request for run in runs) for name, runs in files.items()}


def test_two_uploads_of_one_name_share_no_settings(workspace):
    workspace.add(first := upload("ab"))
    workspace.add(second := upload("cb"))
    assert describe_files(workspace) == {"results.json": "ab", "results.json (2)": "cb"}
    assign_harness(workspace, first[1], "first.toml", whole_file=True)
    save_evidence_settings(workspace, first[0], settings := EvidenceSettings(kinds={"f": "read"}))
    shared_run = workspace.load_trace(first[1].id, "results.json (2)")
    assert [get_assigned_harness(workspace, run) for run in first] == ["first.toml"] * 2
    assert load_evidence_settings(workspace, first[1]) == settings
    for run in (second[0], shared_run):
        assert get_assigned_harness(workspace, run) is None
        assert load_evidence_settings(workspace, run) == EvidenceSettings()
    assert [run.request for run in shared_run.siblings()] == ["c", "b"]


def test_namesakes_in_one_upload_are_separate(workspace):
    uploads = [("results.json", encode_log(text)) for text in ("ab", "cd")]
    result = JobRun(LoadJob(uploads, workspace)).execute()
    assert describe_files(workspace) == {"results.json": "ab", "results.json (2)": "cd"}
    assert result.file_names == {"results.json", "results.json (2)"}


def test_two_paths_are_separate_even_if_one_contains_the_other(workspace, tmp_path):
    workspace.add(write_and_load(tmp_path / "old", "a") + write_and_load(tmp_path / "new", "ab"))
    assert describe_files(workspace) == {"results.json": "a", "results.json (new)": "ab"}


def test_a_grown_or_moved_file_keeps_its_name_and_harness(workspace, tmp_path):
    workspace.add(upload("x"))
    workspace.add(runs := write_and_load(tmp_path / "logs", "a"))
    assign_harness(workspace, runs[0], "harness.toml", whole_file=True)
    workspace.add(write_and_load(tmp_path / "logs", "ab"))
    workspace.add(moved := car.load((tmp_path / "logs").rename(tmp_path / "moved")))
    assert describe_files(workspace) == {"results.json": "x", "results.json (logs)": "ab"}
    assert get_assigned_harness(workspace, moved[1]) == "harness.toml"


def test_an_edited_file_replaces_its_old_version_and_loses_no_run(workspace, tmp_path):
    for requests in ("ab", "ac"):
        workspace.add(write_and_load(tmp_path, requests))
    assert describe_files(workspace) == {"results.json": "ac", "results.json (replaced runs)": "b"}


@pytest.mark.parametrize("has_path", [False, True])
def test_adding_runs_one_at_a_time_makes_one_file(workspace, tmp_path, has_path):
    runs = write_and_load(tmp_path, "abc") if has_path else upload("abc")
    for index in (2, 0, 2):
        workspace.add([runs[index]])
    assert describe_files(workspace) == {"results.json": "ca"}
    workspace.add(runs)
    assert describe_files(workspace) == {"results.json": "abc"}


def test_adding_a_stored_run_again_changes_no_file(workspace):
    for requests in ("ab", "cb"):
        workspace.add(upload(requests))
    files = workspace.list_files()
    workspace.add([workspace.load_trace(run_id, f.source) for f in files for run_id in f.run_ids])
    assert describe_files(workspace) == {"results.json": "ab", "results.json (2)": "cb"}


def test_a_shared_run_is_deleted_from_the_chosen_file_only(workspace):
    workspace.add(upload("ab", label="first"))
    workspace.add(upload("cb", label="second"))
    run_id = upload("b")[0].id
    workspace.put("rollout", b"1", run_id)
    assert workspace.list_runs_by_file()["results.json (2)"][1].label == "second"

    assert workspace.remove_from_files([("results.json", run_id)]) == set()
    assert describe_files(workspace) == {"results.json": "a", "results.json (2)": "cb"}
    assert (workspace.load_trace(run_id).label, workspace.get("rollout")) == ("second", b"1")
    assert workspace.remove_from_files([("results.json (2)", run_id)]) == {run_id}
    assert workspace.get("rollout") is None


def test_a_whole_file_assignment_replaces_earlier_ones_except_marks(workspace):
    workspace.add(runs := upload("abc"))
    assign_harness(workspace, runs[0], "earlier.toml")
    assign_harness(workspace, runs[1], "marked-1234.toml")
    assign_harness(workspace, runs[2], "all.toml", whole_file=True)
    paths = [get_assigned_harness(workspace, run) for run in runs]
    assert paths == ["all.toml", "marked-1234.toml", "all.toml"]


def test_the_siblings_in_a_long_file_include_every_trial_of_the_task(workspace):
    workspace.add(
        runs := [
            car.Trace([], task_id=str(index % 200), trial=index // 200, source="long.json")
            for index in range(800)
        ]
    )
    siblings = workspace.load_trace(runs[0].id).siblings()
    for run in siblings[:2]:
        assert [t.trial for t in run.siblings() if t.task_id == run.task_id] == [0, 1, 2, 3]
