"""Killed processes, concurrent access, a full disk and a corrupted database cause no data loss."""

import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from playwright.sync_api import expect

import car_core as car
from car_core.jobs.replay import load_experiments
from car_core.paths import SAMPLES_DIRECTORY
from tests.support import fault_injection, refund_agent


def test_a_killed_replay_resumes_to_the_same_result(tmp_path):
    runner = fault_injection.KillRestartRunner(tmp_path, seed=1)
    options = ["--step", 1, "--rollouts", 100, "--no-control"]
    resumed = runner.run_with_kills("replay", options, kill_count=2, max_requests_before_kill=40)

    uninterrupted_result = car.replay(
        refund_agent.TRACE, refund_agent.make_harness(), car.do_resample(1), rollouts=100
    )
    assert (resumed["p_fail"], resumed["rollouts"]) == (uninterrupted_result.p_fail, 100)
    assert max(runner.resent_counts) <= runner.CONCURRENCY and not runner.duplicate_request_count
    assert (
        len(
            {
                request
                for process_requests in runner.requests_by_process
                for request in process_requests
            }
        )
        == uninterrupted_result.calls
    )


def test_a_killed_attribution_resumes(tmp_path):
    runner = fault_injection.KillRestartRunner(tmp_path, seed=2)
    resumed = runner.run_with_kills("attribute", [], kill_count=2, max_requests_before_kill=40)
    assert (resumed["status"], resumed["step"]) == ("committed", 1)
    assert max(runner.resent_counts) <= runner.CONCURRENCY and not runner.duplicate_request_count


def test_the_command_line_and_the_dashboard_share_a_workspace(home, dashboard, page):
    page.goto(dashboard())
    expect(page.get_by_role("button", name="Find the cause")).to_be_visible()
    with fault_injection.start_cli(
        home, "attribute", SAMPLES_DIRECTORY / "two_mistakes.jsonl", "--json"
    ) as other:
        with fault_injection.start_cli(
            home, "replay", SAMPLES_DIRECTORY / "refund.jsonl", "--rollouts", 300
        ) as same:
            page.get_by_role("button", name="Find the cause").click()
            expect(page.get_by_text("Step 3 committed this run")).to_be_visible()
            assert (same.communicate()[1].count("Error"), same.returncode) == (0, 0)
        sentence = json.loads(other.communicate()[0])["sentence"]

    run = car.load(SAMPLES_DIRECTORY / "two_mistakes.jsonl")[0]
    page.goto(f"{page.url.partition('?')[0]}?run={run.id}")
    headline = page.get_by_role("heading", name="committed this run")
    expect(headline).to_be_visible()
    assert sentence.startswith(headline.inner_text())


def test_threads_can_create_one_workspace_concurrently(tmp_path):
    def write_entry(directory, barrier, number):
        barrier.wait()
        with closing(car.Workspace(directory)) as workspace:
            workspace.put(f"key {number}", b"1", "")

    for attempt in range(15):
        directory, barrier = tmp_path / str(attempt), threading.Barrier(4)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write_entry, [directory] * 4, [barrier] * 4, range(4)))
        with closing(car.Workspace(directory)) as workspace:
            assert all(workspace.get(f"key {number}") for number in range(4))


def test_a_full_disk_ends_the_job_and_keeps_what_was_stored(home, tmp_path, serve, cli):
    resource = pytest.importorskip("resource", reason="needs a limit on the size of files")
    server = serve(refund_agent.handle_chat_request)
    arguments = [
        "replay",
        *fault_injection.write_replay_files(tmp_path, server.url),
        "--step",
        1,
        "--no-control",
    ]
    assert cli(*arguments, "--rollouts", 10, "--seed", 7).code == 0

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    with fault_injection.start_cli(
        home, *arguments, "--rollouts", 150, preexec_fn=limit_file_size
    ) as process:
        _, stderr = process.communicate()
    assert (
        process.returncode == 3 and "Free some disk space" in stderr and "Traceback" not in stderr
    )
    assert len(server.requests) < 150

    assert cli(*arguments, "--rollouts", 150).code == 0
    request_keys = list(map(fault_injection.get_request_key, server.requests))
    assert len(request_keys) - len(set(request_keys)) <= 4
    with closing(car.Workspace(home)) as workspace:
        saved_experiments = load_experiments(workspace, refund_agent.TRACE)
        assert sorted(len(saved.value.rollouts) for saved in saved_experiments) == [10, 150]


def _read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def _execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


def _corrupt_inner_pages(path):
    content = path.read_bytes()
    path.write_bytes(content[:-8192] + b"\xa5" * 8192)


CORRUPTIONS = {
    "not a database": (lambda path: path.write_bytes(b"Dear diary,\n" * 500), "damaged"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "damaged"),
    "inner pages": (_corrupt_inner_pages, "damaged"),
    "newer": (lambda path: _execute_sql(path, "PRAGMA user_version = 99"), "format version 99"),
    "foreign": (lambda path: _execute_sql(path, "PRAGMA application_id = 7"), "another program"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_workspace_that_cannot_be_used_is_left_untouched(home, cli, corruption):
    trace = car.load(SAMPLES_DIRECTORY / "refund.jsonl")[0]
    car.replay(trace, None, car.do_resample(3), workspace=home)
    corrupt_file, message = CORRUPTIONS[corruption]
    corrupt_file(home / "workspace.sqlite")
    before = _read_files(home)

    result = cli("replay", SAMPLES_DIRECTORY / "two_mistakes.jsonl")
    assert result.code == 3 and message in result.err
    assert _read_files(home) == before


@pytest.mark.parametrize("entry", ["x'7b7b'", "x'5b5d'"])
def test_a_damaged_entry_gives_a_plain_error(home, entry):
    harness = refund_agent.make_harness(version="1")
    car.replay(refund_agent.TRACE, harness, car.do_resample(1), workspace=home)
    _execute_sql(home / "workspace.sqlite", f"UPDATE work SET value = {entry}")
    with pytest.raises(car.WorkspaceError, match="damaged"):
        car.replay(refund_agent.TRACE, harness, car.do_resample(1), workspace=home)
