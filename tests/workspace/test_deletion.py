"""A deleted run leaves nothing behind, and nothing is spent on it or stored for it."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from streamlit.testing.v1 import AppTest

import car_core as car
from car_core.jobs.replay import ReplayJob
from car_core.jobs.runner import JobRun
from car_core.paths import APP_DIRECTORY
from car_core.scenarios import restore_stored_results, samples
from car_core.scenarios.installation import add_samples, update_samples
from car_core.workspace.harnesses import assign_harness, save_harness
from tests.report.analyses import run_all_analyses
from tests.support import refund_agent
from tests.support.refund_agent import TRACE, handle_chat_request, make_harness, make_model


def list_nonempty_tables(workspace):
    with closing(sqlite3.connect(workspace.directory / "workspace.sqlite")) as db:
        names = [
            name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type='table'")
        ]
        nonempty_names = {n for n in names if db.execute(f"SELECT 1 FROM {n}").fetchone()}
    return nonempty_names - {"sqlite_sequence", "settings", "deleted_runs"}


def test_deletion_removes_every_result_setting_and_mark(home):
    workspace, trace = car.Workspace(home), replace(TRACE, source="a", user_brief="x" * 300)
    run_all_analyses(workspace, [trace], make_harness(), 1, "Orders are never refunded. " * 20)
    shared_path = save_harness(workspace, "shared", "")
    mark_path = save_harness(workspace, f"marked-{trace.id[:8]}", "")
    assign_harness(workspace, trace, str(shared_path), whole_file=True)
    assign_harness(workspace, trace, str(mark_path))
    workspace.delete([trace.id])
    assert list_nonempty_tables(workspace) == set()
    assert (shared_path.exists(), mark_path.exists()) == (True, False)


@pytest.mark.parametrize("request_count", [0, 5])
def test_a_job_ends_when_another_process_deletes_its_run(home, serve, request_count):
    workspace, other_workspace = car.Workspace(home), car.Workspace(home)

    def handle_request(body):
        if len(server.requests) == request_count:
            other_workspace.delete([TRACE.id])
        return handle_chat_request(body)

    server = serve(handle_request)
    harness = make_harness(policy=make_model(server), concurrency=1)
    workspace.add([TRACE])
    if not request_count:
        other_workspace.delete([TRACE.id])
    with pytest.raises(car.InputError, match="was deleted"):
        JobRun(ReplayJob(TRACE, harness, car.do_resample(1), 30), workspace=workspace).execute()
    assert len(server.requests) == request_count
    assert list_nonempty_tables(workspace) == set()


def test_a_run_that_is_loaded_again_can_be_replayed(home):
    workspace = car.Workspace(home)
    workspace.add([TRACE])
    workspace.delete([TRACE.id])
    assert car.replay(TRACE, make_harness(), car.do_resample(1), workspace=workspace).calls


@pytest.mark.parametrize("is_version_1", [False, True])
def test_deleted_samples_return_only_on_request(home, is_version_1):
    workspace = car.Workspace(home)
    trace = next(sample.trace for sample in samples() if sample.scenario == "smollm2")
    if is_version_1:
        workspace.add([sample.trace for sample in samples() if sample.trace is not trace])
        workspace.set_setting("samples", "hash of an earlier release")
    else:
        add_samples(workspace)
        workspace.delete([trace.id])
    update_samples(workspace)
    restore_stored_results(workspace, [trace])
    assert (workspace.has_run(trace.id), workspace.dump([trace.id])) == (False, b"")
    add_samples(workspace)
    assert workspace.has_run(trace.id)
    assert workspace.dump([trace.id])


@pytest.mark.parametrize(
    "name", ["investigate", "runs", "beliefs", "evidence", "compare", "debate", "setup", "tour"]
)
def test_no_page_restores_the_samples(home, name):
    workspace = car.Workspace(home)
    add_samples(workspace)
    workspace.delete(run.id for run in workspace.list_runs())
    app = AppTest.from_file(str(APP_DIRECTORY / "pages" / f"{name}.py"), default_timeout=60).run()
    assert not app.exception
    assert list_nonempty_tables(workspace) == set()


def test_revision_records_are_deleted_with_the_last_run_that_uses_them(home):
    harness = refund_agent.make_harness(version="1")
    runs = [refund_agent.TRACE, car.Trace.from_messages(refund_agent.TRACE.messages[:-1])]
    with closing(car.Workspace(home)) as workspace:
        for run in runs:
            car.replay(run, harness, car.do_resample(1), rollouts=2, workspace=workspace)
        records = workspace.get_settings("revisions/")
        workspace.delete([runs[0].id])
        assert workspace.get_settings("revisions/") == records != {}
        assert len(workspace.get_settings("result revisions/")) == 1
        workspace.delete([runs[1].id])
        assert workspace.get_settings("").keys() == {"revision"}
